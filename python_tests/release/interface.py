"""Lists the public interface of the `ogl_ext` that is imported. As a script, prints it as JSON."""

import importlib
import inspect
import json
import pkgutil
import re
from contextlib import redirect_stdout, suppress
from io import StringIO

import ogl_ext
from ogl_ext.cli import main

# Documented, though in no `__all__`.
_UNLISTED = {"ogl_ext.cli": ["main"], "ogl_ext.errors": ["InputError"]}


def describe():
    """Maps each name to the ways to call it. Names that cannot be called map to nothing."""
    return dict(sorted([*_python_names(), *_command_names()]))


def breaks(old, new):
    """What a program written against `old` could do, and cannot do with `new`."""
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        if not before:
            continue
        now = new[name] or {key: [] for key in before}
        if now["positional"][: len(before["positional"])] != before["positional"]:
            yield f"{name} took {before['positional']} in order, and now {now['positional']}"
        for argument in before["keywords"]:
            if argument not in now["keywords"]:
                yield f"{name} no longer takes {argument}"
        for argument in now["required"]:
            if argument not in before["required"]:
                yield f"{name} now requires {argument}"


def _python_names():
    found = pkgutil.walk_packages(ogl_ext.__path__, "ogl_ext.")
    for home in {"ogl_ext", *_UNLISTED, *(entry.name for entry in found if entry.ispkg)}:
        module = importlib.import_module(home)
        for name in {*getattr(module, "__all__", ()), *_UNLISTED.get(home, ())}:
            yield from _with_members(f"{home}.{name}", getattr(module, name))


def _with_members(name, value):
    yield name, _call(value)
    if isinstance(value, dict):
        # Tables such as METHODS: their keys are flags' values, and their arguments are options.
        yield from ((f"{name}[{key}]", _call(item)) for key, item in value.items())
    elif isinstance(value, type):
        own = [base for base in value.__mro__ if base.__module__.split(".")[0] == "ogl_ext"]
        for member in {key for base in own for key in vars(base) if not key.startswith("_")}:
            yield f"{name}.{member}", _call(getattr(value, member))


def _call(value):
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return {}
    try:
        arguments = [a for a in inspect.signature(value).parameters.values() if a.name != "self"]
    except ValueError:  # a class with a built-in constructor
        return {}
    call = {"positional": [], "keywords": [], "required": []}
    for argument in arguments:
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            call["keywords"].append("*" if argument.kind == argument.VAR_POSITIONAL else "**")
            continue
        if argument.kind != argument.KEYWORD_ONLY:
            call["positional"].append(argument.name)
        if argument.kind != argument.POSITIONAL_ONLY:
            call["keywords"].append(argument.name)
        if argument.default is argument.empty:
            call["required"].append(argument.name)
    return call


def _command_names():
    modules = {entry.name for entry in pkgutil.iter_modules(ogl_ext.__path__)}
    for command in ["", *re.findall(r"^ {4}(\w+)", _help(), re.MULTILINE)]:
        name, text = f"ogl {command}".strip(), _help(*command.split())
        if (command or "__main__") in modules:
            yield f"python -m ogl_ext.{command}".rstrip("."), {}
        # Each argument's line is indented by two, and two spaces part it from its help.
        heads = [line[2:].split("  ")[0] for line in text.splitlines() if re.match(r"  \S", line)]
        positional = [head for head in heads if re.fullmatch("[A-Z]+", head)]
        yield name, {"positional": positional, "keywords": [], "required": []}
        for head in heads:
            yield from ((f"{name} {flag}", {}) for flag in re.findall(r"(?:^|, )(-[\w-]+)", head))


def _help(*command):
    with redirect_stdout(StringIO()) as text, suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(call)}" for name, call in describe().items())
    print("{", ",\n".join(lines), "}", sep="\n")
