"""Finds the binary, and refuses one that was built from other sources."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from os.path import isfile
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

# Torch must be loaded first, so that the binary shares its OpenMP runtime.
import torch  # noqa: F401

from ogl_ext.kernels.sources import RECORD_NAME, UNBUILT_NAME, source_hash

_CHECKOUT = Path(__file__).resolve().parents[2]
_REBUILD = "run `pip install .`, or `python setup.py build_ext --inplace`, in the source folder"


class Binary(NamedTuple):
    """The native module, or else why there is none."""

    module: ModuleType | None
    problem: str | None


def _expected_hash() -> str | None:
    here = Path(__file__).resolve().parent
    if (here / RECORD_NAME).is_file():
        return (here / RECORD_NAME).read_text()
    return source_hash(_CHECKOUT) if (_CHECKOUT / "CMakeLists.txt").is_file() else None


def _why_unloadable(error: ImportError) -> str:
    # An editable install leaves its note in the checkout, which is not on the path.
    notes = (Path(folder, UNBUILT_NAME) for folder in (*sys.path, str(_CHECKOUT)))
    if isinstance(error, ModuleNotFoundError) and (found := [*filter(isfile, notes)]):
        reason = found[0].read_text(encoding="utf-8")
        return f"the native kernels were not built, as {reason}; mend that and install again"
    return f"the native kernels could not be loaded ({error}); {_REBUILD}"


@functools.cache
def load() -> Binary:
    try:
        module = importlib.import_module("_ogl_native")
    except ImportError as error:
        return Binary(None, _why_unloadable(error))
    if _expected_hash() not in (None, module.source_hash):
        return Binary(None, f"{module.__file__} was built from other sources; {_REBUILD}")
    return Binary(module, None)


def native() -> ModuleType:
    """The native module. Raises RuntimeError, with the remedy, when there is none."""
    module, problem = load()
    if module is None:
        raise RuntimeError(problem)
    return module


@contextlib.contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Run the CPU kernels with one of `native().supported_isas()` instead of the fastest."""
    previous = native().current_isa()
    native().set_isa(name)
    try:
        yield
    finally:
        native().set_isa(previous)
