"""Reading an architecture from text, a file or a run folder, without running any of it."""

import ast
import json
import os
import warnings
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from ogl_ext.errors import InputError
from ogl_ext.runs import read_text
from ogl_ext.spaces.base import Architecture, Space
from ogl_ext.spaces.genotypes import KINDS, MAX_NODES
from ogl_ext.spaces.mobilenet import LISTS
from ogl_ext.spaces.published import PUBLISHED
from ogl_ext.spaces.table import SPACES, get_space

FORMAT_VERSION = 1
MAX_LENGTH = 100_000
FIELDS = ("normal", "normal_concat", "reduce", "reduce_concat")
FORMS = (
    "Give a run folder, a file, Genotype(...) text, JSON, a NAS-Bench-201 string,"
    f" or one of {', '.join(PUBLISHED)}."
)


def architecture_file(source: str) -> Path | None:
    """The file that `source` names, directly or as a run folder."""
    # Unlike Path's methods, these accept text that is too long to be a file name.
    if os.path.isdir(source):  # noqa: PTH112
        return Path(source, "architecture.json")
    return Path(source) if os.path.exists(source) else None  # noqa: PTH110


def read_architecture(source: str, space: Space | None = None) -> tuple[Space, Architecture]:
    """The architecture in a run folder, in a file, or in `source` itself, and its space."""
    path = architecture_file(source)
    if path is None:
        if source in PUBLISHED or any(mark in source for mark in "|~({["):
            return parse_architecture(source, space)
        raise InputError(f"{source[:200]!r} is not a file, a folder or an architecture. {FORMS}")
    text = read_text(path)
    try:
        return parse_architecture(text, space)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_architecture(text: str, space: Space | None = None) -> tuple[Space, Architecture]:
    """The architecture that `text` spells. Without `space`, its form tells the space."""
    value, named = _plain_value(text.lstrip("\ufeff").strip()), None
    if isinstance(value, dict):
        version = value.get("format_version", FORMAT_VERSION)
        if type(version) is not int or version > FORMAT_VERSION:
            raise InputError(
                f"The architecture has format_version {brief(version)}, and this release reads up"
                f" to {FORMAT_VERSION}. Upgrade ogl_ext."
            )
        if "architecture" in value:
            named, value = value.get("space"), value["architecture"]
    space = space or _infer_space(value, named)
    return space, space.from_json(value)


def _infer_space(value: Any, named: Any) -> Space:
    if named is None:
        if isinstance(value, dict) and any(name in value for name in LISTS):
            return get_space("mobilenet")
        if isinstance(value, dict) and not any(kind in value for kind in KINDS):
            raise InputError(
                "The architecture has no 'normal' or 'reduce' cell. If it belongs to a space of"
                " your own, name that with --space module:factory."
            )
        return get_space("nb201" if isinstance(value, str) else "darts")
    if not isinstance(named, str) or named not in SPACES:
        # Importing a module runs its code, so only the user may ask for that, never a file.
        raise InputError(
            f"The architecture belongs to the space {str(named)[:200]!r}, which is not built in."
            " If you trust that code, name it with --space."
        )
    return get_space(named)


def _plain_value(text: str) -> Any:
    if text in PUBLISHED:
        return PUBLISHED[text]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    if "~" in text and "|" in text and "Genotype" not in text and "{" not in text:
        return text[text.index("|") : text.rindex("|") + 1]
    if (start := text.rfind("Genotype(")) >= 0:
        # Of a log or a source file, read the last genotype.
        text = _up_to_closing_bracket(text[start : start + MAX_LENGTH + 1])
    if len(text) > MAX_LENGTH:
        raise InputError(f"Over {MAX_LENGTH} characters are too many for an architecture. {FORMS}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _literal(ast.parse(text, mode="eval").body)
    except InputError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else "it is malformed"
        raise InputError(f"Cannot read {brief(text)} ({cause}). {FORMS}") from None


def _up_to_closing_bracket(text: str) -> str:
    depth = 0
    for index, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if character == ")" and depth == 0:
            return text[: index + 1]
    return text


def _literal(node: ast.expr | None) -> Any:
    """The data that a syntax tree spells. The only calls it knows are Genotype, range and list."""
    match node:
        case ast.Constant(value) if not isinstance(value, int) or value < 2**63:
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float()) as number):
            return -_literal(number)
        case ast.List(items) | ast.Tuple(items):
            return [_literal(item) for item in items]
        case ast.Dict(keys, values):
            return {str(_literal(k)): _literal(v) for k, v in zip(keys, values, strict=True)}
        case ast.Call(ast.Name("Genotype"), arguments, keywords):
            fields = dict(zip(FIELDS, map(_literal, arguments), strict=False))
            return fields | {str(keyword.arg): _literal(keyword.value) for keyword in keywords}
        case ast.Call(ast.Name("list" | "tuple"), [argument], []):
            return _literal(argument)
        case ast.Call(ast.Name("range"), [first, last], []):
            start, stop = _literal(first), _literal(last)
            if type(start) is type(stop) is int and stop - start <= MAX_NODES:
                return list(range(start, stop))
    spelled = "**" if node is None else ast.unparse(node)
    raise InputError(f"{brief(spelled)} is not plain data of an architecture. {FORMS}")
