"""Pickles of plain data, read without importing or calling anything that they name.

CIFAR's batches and NumPy's arrays of Python strings are pickles. The few names they use resolve
to inert stand-ins here; NumPy never sees a pickle's state, only checked types and bytes.
"""

import io
import pickle
import re
from collections import Counter
from typing import Any

import numpy as np

from ogl_ext.errors import InputError


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


class _Dtype:
    def __init__(self, code: Any, *flags: Any) -> None:
        self.code, self.byte_order = _text(code), "|"

    def __setstate__(self, state: Any) -> None:
        self.byte_order = _text(state[1])

    def build(self) -> np.dtype:
        code = self.byte_order + self.code
        if not re.fullmatch(r"[<>|=][buifUS]\d{1,4}", code):
            raise pickle.UnpicklingError(f"it holds an array of type {code[:20]}")
        return np.dtype(code)


class _Array:
    def __init__(self, *placeholder: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def build(self) -> np.ndarray:
        shape, dtype, fortran, content = self.state[-4:]
        if not isinstance(content, list):
            flat = np.frombuffer(content, dtype.build())
            return flat.reshape(shape, order="F" if fortran else "C")
        texts = all(isinstance(item, str | bytes) and len(item) <= 1000 for item in content)
        if not texts and not all(isinstance(item, int | float) for item in content):
            usual = Counter(map(type, content)).most_common(1)[0][0]
            odd = next((n for n, item in enumerate(content) if type(item) is not usual), 0)
            raise pickle.UnpicklingError(
                f"its items are not all names or all numbers: item {odd} is {content[odd]!r:.40}"
            )
        return np.array(content).reshape(shape)


def _from_buffer(content: Any, dtype: Any, shape: Any, order: Any) -> _Array:
    array = _Array()
    array.state = (shape, dtype, order == "F", content)
    return array


def _scalar(dtype: Any, content: Any) -> Any:
    return np.frombuffer(content, dtype.build()).item()


def _latin_bytes(text: Any, encoding: Any) -> bytes:
    return str.encode(text, "latin-1")


_STAND_INS = {
    "_reconstruct": _Array,
    "ndarray": _Array,
    "dtype": _Dtype,
    "_frombuffer": _from_buffer,
    "scalar": _scalar,
}


# The Python unpickler, because the C one sizes a table from a number in the file.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _STAND_INS:
            return _STAND_INS[name]
        if (module, name) == ("_codecs", "encode"):
            return _latin_bytes
        raise pickle.UnpicklingError(f"it refers to {module[:40]}.{name[:40]}")


def load_plain(content: bytes, origin: object) -> Any:
    """An array, or a dict with text keys whose values are arrays or built-in values."""

    def built(value: Any) -> Any:
        return value.build() if isinstance(value, _Array) else value

    try:
        value = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        if isinstance(value, dict):
            return {_text(key): built(item) for key, item in value.items()}
        return built(value)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{origin}: damaged, or pickled with more than plain data, which is never loaded "
            f"({error}). Save plain arrays of numbers or strings; images of mixed sizes go in "
            "class folders."
        ) from error
