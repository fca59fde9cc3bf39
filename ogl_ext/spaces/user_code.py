"""Importing and calling functions that the user names on the command line."""

import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ogl_ext.errors import InputError

# Where code that is not the user's lives: this package, torch and the standard library.
_HOMES = Path(__file__).parents[1], Path(torch.__file__).parent, Path(os.__file__).parent
_OURS = ("<", *(f"{home}{os.sep}" for home in _HOMES))


@contextmanager
def users_code(setting: str, doing: str) -> Iterator[None]:
    """Report a failure in the user's code as bad input, with the line where it happened."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at {f.filename}:{f.lineno}" for f in frames if not f.filename.startswith(_OURS)]
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{setting}: {doing} failed{''.join(lines[-1:])}. {cause}") from error


def import_function(flag: str, name: str) -> Callable[..., Any]:
    """The function named by `module:function` or `file.py:function`. This runs the module."""
    module, _, attribute = name.rpartition(":")
    if not (module and attribute.isidentifier()):
        raise InputError(f"{flag} {name!r} is not of the form file.py:function or module:function.")
    is_file = module.endswith(".py")
    file = Path(os.path.expanduser(module))  # noqa: PTH111 (Path's raises for an unknown user)
    if is_file and not os.path.isfile(file):  # noqa: PTH113
        raise InputError(f"{flag} {name}: there is no file {module}. Check the path.")
    # `python -m` has the current folder on the path, and the `ogl` script does not.
    folder = str(file.resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    with users_code(f"{flag} {name}", f"importing {module}"):
        importlib.invalidate_caches()
        if is_file:
            function = runpy.run_path(str(file)).get(attribute)
        else:
            function = getattr(importlib.import_module(module), attribute, None)
    if not callable(function):
        raise InputError(f"{flag} {name}: {module} has no function {attribute!r}. Check the name.")
    return function
