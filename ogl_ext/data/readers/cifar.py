"""The folders that CIFAR-10's and CIFAR-100's archives unpack to, Python or binary version."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ogl_ext.data.images import Part, Request, Source
from ogl_ext.data.limits import check_array_bytes
from ogl_ext.data.readers.common import array_part, first_folder, read_parts
from ogl_ext.data.readers.plain_pickle import load_plain
from ogl_ext.errors import InputError

_VALUES = 3 * 32 * 32


class _Edition(NamedTuple):
    folder: str
    train: str  # a glob pattern
    test: str
    names: str
    label_bytes: int  # before each binary record, the last being the class; 0 for pickles


_EDITIONS = (
    _Edition("cifar-10-batches-py", "data_batch_[1-5]", "test_batch", "batches.meta", 0),
    _Edition(
        "cifar-10-batches-bin", "data_batch_[1-5].bin", "test_batch.bin", "batches.meta.txt", 1
    ),
    _Edition("cifar-100-python", "train", "test", "meta", 0),
    _Edition("cifar-100-binary", "train.bin", "test.bin", "fine_label_names.txt", 2),
)


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if path.is_file())


def read(root: Path, request: Request) -> Source | None:
    """None if the folder is not one of CIFAR's, nor the parent of one."""
    found = [(edition, folder) for edition in _EDITIONS if (folder := _locate(root, edition))]
    if not found:
        return None
    if len({edition.folder.split("-")[1] for edition, _ in found}) > 1:
        raise InputError(f"{root}: holds both CIFAR-10 and CIFAR-100. Give the folder of one.")
    edition, folder = found[0]
    names = _read_names(folder / edition.names, edition)

    def read_files(files: list[Path], request: Request) -> Part:
        rows, labels = zip(*(_read_batch(path, edition) for path in files), strict=True)
        images = np.concatenate(rows).reshape(-1, 3, 32, 32)
        return array_part(str(folder), images, np.concatenate(labels), names, request)

    places = {"train": _files(folder, edition.train), "test": _files(folder, edition.test)}
    present = {split: files for split, files in places.items() if files}
    return Source(read_parts(present, read_files, request), flip=True)


def _locate(root: Path, edition: _Edition) -> Path | None:
    return first_folder(root, [edition.folder], lambda place: bool(_files(place, edition.train)))


def _read_bytes(path: Path) -> bytes:
    check_array_bytes(path, path.stat().st_size)
    return path.read_bytes()


def _entry(content: Any, keys: tuple[str, ...], path: Path) -> Any:
    for key in keys:
        if isinstance(content, dict) and isinstance(content.get(key), list | np.ndarray):
            return content[key]
    raise InputError(f"{path}: not a CIFAR file (it has no {keys[0]!r}). Unpack the archive again.")


def _read_names(path: Path, edition: _Edition) -> list[object] | None:
    if not path.is_file():
        return None
    content = _read_bytes(path)
    if edition.label_bytes:
        return [line for line in content.removeprefix(BOM_UTF8).splitlines() if line.strip()]
    return list(_entry(load_plain(content, path), ("label_names", "fine_label_names"), path))


def _read_batch(path: Path, edition: _Edition) -> tuple[np.ndarray, np.ndarray]:
    content = _read_bytes(path)
    if edition.label_bytes:
        length = edition.label_bytes + _VALUES
        if content and len(content) % length == 0:
            records = np.frombuffer(content, np.uint8).reshape(-1, length)
            return records[:, edition.label_bytes :], records[:, edition.label_bytes - 1]
    else:
        batch = load_plain(content, path)
        rows = _entry(batch, ("data",), path)
        labels = _entry(batch, ("labels", "fine_labels"), path)
        whole = isinstance(rows, np.ndarray) and rows.shape == (len(labels), _VALUES)
        if whole and all(isinstance(label, int | np.integer) for label in labels):
            return rows, np.array(labels)
    raise InputError(f"{path}: not a whole CIFAR batch. Unpack the archive again.")
