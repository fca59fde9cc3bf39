"""What the readers share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from ogl_ext.data.images import ArrayImages, Part
from ogl_ext.data.labels import read_labels
from ogl_ext.data.pixels import Range
from ogl_ext.data.workers import Progress

Place = TypeVar("Place")

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}


@dataclass(frozen=True)
class Request:
    progress: Progress | None = None
    training_range: Range | None = None  # the scale of the training pixels, if already known
    test_only: bool = False


def visible_entries(folder: Path) -> list[Path]:
    """The folder's entries in order, less hidden ones and what operating systems leave behind."""
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    return [e for e in entries if e.name[0] != "." and e.name.casefold() not in _SYSTEM_NAMES]


def first_folder(root: Path, inner: Iterable[str], holds: Callable[[Path], bool]) -> Path | None:
    """`root`, or else the first of the folders in it that a download unpacks to."""
    folders = (root, *(root / name for name in inner))
    return next((folder for folder in folders if folder.is_dir() and holds(folder)), None)


def read_parts(
    places: Mapping[str, Place], read: Callable[[Place, Range | None], Part], request: Request
) -> dict[str, Part]:
    """Read the splits that are wanted, training first, since it sets the scale of the pixels."""
    names = [name for name in ("train", "valid", "test") if name in places]
    parts, scale = {}, request.training_range
    for name in names[-1:] if request.test_only else names:
        parts[name] = read(places[name], scale)
        scale = scale or parts[name].images.value_range
    return parts


def array_part(
    origin: str,
    images: np.ndarray,
    labels: np.ndarray,
    names: Sequence[object] | None,
    scale: Range | None,
) -> Part:
    collection = ArrayImages(images, origin, scale)
    return Part(origin, collection, *read_labels(labels, names, len(images), origin))
