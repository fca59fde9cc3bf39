"""Plain data from text that Python printed. Nothing in the text is run."""

import ast
import re
import warnings
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

from ogl_ext.errors import InputError

_FIELDS = ("normal", "normal_concat", "reduce", "reduce_concat")
_LONGEST_RANGE, _KEYS_SHOWN = 32, 3
# NumPy and torch print a value inside its type: np.int64(1), array([2, 3]), tensor(0.2).
_WRAPPER = re.compile(
    r"((np|numpy|torch)\.)?(list|tuple|array|tensor|str_|(u?int|float)\d+|u?(intc|longlong))"
)
_GRADIENT_FUNCTION = re.compile(r",\s*grad_fn=<\w+>")


def sketch(value: Any) -> str:
    """A few words on `value` for a message, where its content would be a page of brackets."""
    if isinstance(value, Mapping) and value:
        more = f" and {len(value) - _KEYS_SHOWN:,} more" if len(value) > _KEYS_SHOWN else ""
        return f"an object with the keys {', '.join(map(brief, list(value)[:_KEYS_SHOWN]))}{more}"
    if isinstance(value, list | tuple):
        return f"a list of {len(value):,}"
    return brief(value)


def read_literal(text: str) -> Any:
    """Lists, dictionaries, text and numbers. `Genotype(...)` gives a dictionary of its fields."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _literal(ast.parse(_GRADIENT_FUNCTION.sub("", text), mode="eval").body)
    except InputError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else "it is malformed"
        raise InputError(f"Cannot read {brief(text)} ({cause}).") from None


def _literal(node: ast.expr | None) -> Any:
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
            fields = dict(zip(_FIELDS, map(_literal, arguments), strict=False))
            return fields | {str(keyword.arg): _literal(keyword.value) for keyword in keywords}
        case ast.Call(ast.Name("range"), [first, last], []):
            start, stop = _literal(first), _literal(last)
            if type(start) is type(stop) is int and stop - start <= _LONGEST_RANGE:
                return list(range(start, stop))
        # Their keywords, such as dtype and device, say nothing of the value.
        case ast.Call(function, [argument]) if _WRAPPER.fullmatch(ast.unparse(function)):
            return _literal(argument)
    spelled = "**" if node is None else ast.unparse(node)
    raise InputError(f"{brief(spelled)} is not plain data of an architecture.")
