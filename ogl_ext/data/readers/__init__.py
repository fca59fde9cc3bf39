"""One reader per kind of source, and the choice between them."""

import os
from pathlib import Path

from torch.utils.data import Dataset

from ogl_ext.data.images import Request, Source
from ogl_ext.data.readers import cifar, class_folders, idx, named, npz, tables, torch_dataset
from ogl_ext.data.versions import FIRST
from ogl_ext.errors import InputError

__all__ = ["DataSource", "Request", "read_source", "source_name"]

DataSource = str | os.PathLike[str] | Dataset


def source_name(source: DataSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__


def read_source(source: DataSource, request: Request) -> Source:
    name = source_name(source)
    if not isinstance(source, str | os.PathLike):
        return torch_dataset.read(source, _without_folders(name, request))
    try:
        if isinstance(source, str) and source in named.NAMES:
            return named.read(source, _without_folders(name, request))
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on unknown users)
        if path.is_file():
            is_table = request.version > FIRST and tables.is_table(path)
            return (tables.read if is_table else npz.read)(path, _without_folders(name, request))
        if name and path.is_dir():
            found = idx.read(path, request) or cifar.read(path, request)
            if found:
                _without_folders(name, request)
            return found or class_folders.read(path, request)
    except OSError as error:
        raise InputError(
            f"{error.filename or name}: cannot be read ({error.strerror or error}). Check the "
            "path and its permissions."
        ) from error
    except MemoryError as error:
        raise InputError(
            f"{name}: does not fit in memory. Save the images in class folders, which are streamed."
        ) from error
    raise InputError(
        f"{'--test-data' if request.test_only else '--data'} {name!r}: no such file or folder. "
        "Give class folders, a table of labels, an IDX or CIFAR folder, an .npz, or one of "
        f"{', '.join(named.NAMES)}."
    )


def _without_folders(name: str, request: Request) -> Request:
    if request.class_level and not request.test_only:
        raise InputError(f"--class-level is for class folders, and {name} has none. Leave it out.")
    return request
