"""What the readers share."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ogl_ext.data.images import ArrayImages, Part, Request
from ogl_ext.data.labels import Numbering, read_labels
from ogl_ext.data.versions import FIRST
from ogl_ext.errors import InputError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}


def split_in_name(name: str) -> str | None:
    """The split in a name such as `seg_train`, `Test Set`, `val2017` or `trainset`."""
    words = re.findall(r"[a-z]+?(?=(?:set|data|images)?(?![a-z]))", name.casefold())
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


def words_in(name: str) -> list[str]:
    """The words and numbers of a name, in lower case: `trainLabels_2` has three."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def visible_entries(folder: Path) -> list[Path]:
    """The folder's entries in order, less hidden ones and what operating systems leave behind."""
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    return [e for e in entries if e.name[0] != "." and e.name.casefold() not in _SYSTEM_NAMES]


def first_folder(root: Path, inner: Iterable[str], holds: Callable[[Path], bool]) -> Path | None:
    """`root`, or else the first of the folders in it that a download unpacks to."""
    folders = (root, *(root / name for name in inner))
    return next((folder for folder in folders if folder.is_dir() and holds(folder)), None)


def wanted_splits(places: Collection[str], request: Request) -> list[str]:
    """Training comes first, since it sets the scale of the pixels and the numbering."""
    names = [name for name in ("train", "valid", "test") if name in places]
    return names[-1:] if request.test_only else names


def read_parts[Place](
    places: Mapping[str, Place], read: Callable[[Place, Request], Part], request: Request
) -> dict[str, Part]:
    parts = {}
    for name in wanted_splits(places, request):
        parts[name] = read(places[name], request)
        _check_numbering(parts[name], request.training_numbering, request.test_only)
        if name == "train" or request.version == FIRST:
            further = request.after(parts[name])
            scale = request.training_range or further.training_range
            request = replace(further, training_range=scale)
    return parts


def _check_numbering(part: Part, training: Numbering | None, separate: bool) -> None:
    """The splits of one source share one numbering."""
    if training and part.numbering and not separate:
        for number, name in part.numbering.items():
            if number not in training:
                first = part.labels.tolist().index(part.classes.index(name))
                raise InputError(
                    f"{part.origin}: label {first} is {number}, which is no class in training. "
                    "Number the labels of every split alike."
                )


def array_part(
    origin: str,
    images: np.ndarray,
    labels: np.ndarray,
    names: Sequence[object] | None,
    request: Request,
) -> Part:
    collection = ArrayImages(images, origin, request)
    found = read_labels(labels, names, len(images), origin, request.training_numbering)
    return Part(origin, collection, *found)
