"""Reads numbers and truth values as people write them."""

import math
import os
import re
import warnings
from numbers import Integral, Real
from typing import Any

from ogl_ext.errors import InputError

_MAX_COUNT = 2**62
_MAYBE_THOUSANDS = re.compile(r"([+-]?[1-9]\d{0,2})([.,])(\d{3})")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse_value(label: str, kind: type, value: Any) -> Any:
    """`value`, which may be text, as a `kind`."""
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind is bool and str(value).lower() in BOOLEANS:
        return BOOLEANS[str(value).lower()]
    if kind in (int, float) and isinstance(value, str | Real) and not isinstance(value, bool):
        text = _for_float(label, kind, value.strip()) if isinstance(value, str) else value
        try:
            number = float(text)
        except ValueError, OverflowError:
            number = math.nan
        if kind is float and math.isfinite(number):
            return number
        if kind is int and number.is_integer() and abs(number) < _MAX_COUNT:
            return int(value) if isinstance(value, Integral) else int(number)
    wanted = {
        str: "text",
        bool: "true or false",
        int: "a whole number without separators, such as 400000",
        float: "a finite number, such as 0.025 or 400000",
    }
    shown = repr(value) if isinstance(value, str | Real | None) else f"a {type(value).__name__}"
    raise InputError(f"{label} is {shown}, but must be {wanted[kind]}.")


def _for_float(label: str, kind: type, text: str) -> str:
    """`text` as `float` reads it. A comma is a decimal mark, unless it could group thousands."""
    if kind is int:
        return "" if text.endswith(".000") else text
    if match := _MAYBE_THOUSANDS.fullmatch(text):
        whole, mark, rest = match.groups()
        if mark == ",":
            raise InputError(
                f"{label} is {text!r}, which can be read in two ways. "
                f"Write {whole}{rest} or {whole}.{rest.rstrip('0') or 0}."
            )
        if rest == "000":
            warnings.warn(
                f"{label} {text} is read as {whole}. For thousands, write {whole}000.", stacklevel=2
            )
    return text.replace(",", ".")
