"""Turns the names in the settings into samplers, methods, selectors and a cost function."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ogl_ext.config.values import parse_value
from ogl_ext.errors import InputError
from ogl_ext.spaces.user_code import import_function, users_code


def option_defaults(make: Callable[..., Any]) -> dict[str, Any]:
    """The options of a sampler or method are its keyword-only arguments."""
    parameters = inspect.signature(make).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def split_options(options: str) -> dict[str, str]:
    """'name=value ...' as a dictionary of text."""
    # A comma separates options only before a name, so that 0,3 stays one number.
    parts = re.split(r",?\s+|;|,(?=[a-z])", re.sub(r"\s*=\s*", "=", options))
    pairs = (part.partition("=") for part in parts if part)
    return {key.replace("-", "_"): text for key, _, text in pairs}


def configured[T](
    kind: str, table: Mapping[str, Callable[..., T]], name: str, options: str = ""
) -> Callable[..., T]:
    """The table's entry for `--KIND NAME`, with `--KIND-options` bound to it."""
    if name not in table:
        raise InputError(f"--{kind} {name!r} is unknown. Use one of: {', '.join(table)}.")
    defaults, values = option_defaults(table[name]), {}
    for key, text in split_options(options).items():
        if key not in defaults:
            known = " ".join(f"{known}={value}" for known, value in defaults.items())
            remedy = f"Its options and their defaults: {known}" if known else "It has none."
            raise InputError(f"--{kind}-options: {name} has no option {key!r}. {remedy}")
        wanted = float if defaults[key] is None else type(defaults[key])
        values[key] = parse_value(f"--{kind}-options {key}", wanted, text)
    return partial(table[name], **values)


def import_cost(name: str) -> Callable[..., Any]:
    """The function that `--cost` names. A failure in it is reported as bad input."""
    reporting = users_code(f"--cost {name}", "calling it with (network, image)")
    return reporting(import_function("--cost", name))
