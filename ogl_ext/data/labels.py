"""From labels as people store them to class indices and names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ogl_ext.data.wording import listed
from ogl_ext.errors import InputError

_INTEGER = re.compile(r"-?\d{1,18}", re.ASCII)
_ONE_CLASS = "Give exactly one class per image; multi-label and soft targets are not supported."

Numbering = dict[int, str]  # the class that each stored number stands for


class Labels(NamedTuple):
    indices: np.ndarray  # into `classes`
    classes: tuple[str, ...]
    numbering: Numbering | None = None


def class_name(value: object) -> str:
    """One spelling for a name: macOS stores accents decomposed, and old archives are not UTF-8."""
    raw = value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")
    return unicodedata.normalize("NFC", raw.decode(errors="replace")).strip()


def are_integers(names: Iterable[str]) -> bool:
    return all(_INTEGER.fullmatch(name) for name in names)


def index_names(names: Sequence[str]) -> Labels:
    """Indices into the sorted distinct names. Names that are all integers sort by value."""
    classes = sorted(set(names))
    if are_integers(classes):
        classes.sort(key=int)
    return index_among(names, classes)


def index_among(names: Sequence[str], classes: Sequence[str]) -> Labels:
    index = {name: position for position, name in enumerate(classes)}
    return Labels(np.array([index[name] for name in names], np.int64), tuple(classes))


def read_labels(
    labels: np.ndarray,
    names: Sequence[object] | None,
    count: int,
    origin: str,
    training: Numbering | None = None,
) -> Labels:
    """The classes of `count` images. Numbers mean what they do in `training`, if names agree."""
    labels = one_per_image(labels, count, origin)
    known = None if names is None else tuple(class_name(name) for name in names)
    if known is not None and len(set(known)) < len(known):
        raise InputError(f"{origin}: two classes have the same name. Rename one.")
    if labels.dtype.kind in "US":
        texts = [class_name(label) for label in labels.tolist()]
        if "" in texts:
            raise InputError(f"{origin}: label {texts.index('')} is empty. Label every image.")
        if known is not None and set(texts) <= set(known):
            return index_among(texts, known)
        return index_names(texts)
    values, indices = np.unique(labels, return_inverse=True)
    numbers = [int(value) for value in values]
    if known is None:
        return Labels(indices, tuple(map(str, numbers)))
    if len(numbers) == len(known):
        meant = numbers
    elif training and tuple(training.values()) == known:
        meant = list(training)
    else:
        meant = list(range(len(known)))
    position = {number: index for index, number in enumerate(meant)}
    positions = np.array([position.get(number, -1) for number in numbers], np.int64)[indices]
    if positions.min() < 0:
        first = int(positions.argmin())
        raise InputError(
            f"{origin}: label {first} is {numbers[indices[first]]}, but the {len(known)} class "
            f"names stand for {listed(meant)}. Number the labels of every split from 0, in the "
            "order of the names."
        )
    return Labels(positions, known, dict(zip(meant, known, strict=True)))


def one_per_image(labels: np.ndarray, count: int, origin: str) -> np.ndarray:
    """A whole number or a name for each image."""
    if labels.dtype.kind not in "buifUS":
        raise InputError(f"{origin}: labels have type {labels.dtype}. Use numbers or names.")
    if labels.size == count and count in labels.shape:
        return _whole(labels.reshape(count), origin)
    if labels.ndim == 0 or len(labels) != count:
        raise InputError(
            f"{origin}: {count:,} images, but the labels have shape {labels.shape}. Give one "
            "label per image, with images along the first axis."
        )
    if labels.ndim != 2 or labels.dtype.kind not in "buif":
        raise InputError(f"{origin}: the labels have shape {labels.shape}. {_ONE_CLASS}")
    one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels == 0) | (labels == 1)).all(axis=1)
    if not one_hot.all():
        first = int(one_hot.argmin())
        row = np.array2string(labels[first], threshold=10)
        raise InputError(f"{origin}: label {first} is {row}, which is not one-hot. {_ONE_CLASS}")
    return labels.argmax(axis=1)


def _whole(labels: np.ndarray, origin: str) -> np.ndarray:
    if labels.dtype.kind == "f":
        whole = np.isfinite(labels) & (labels == np.round(labels))
        if not whole.all():
            first = int(np.argmin(whole))
            raise InputError(
                f"{origin}: label {first} is {labels[first]}, which is not a class. Use whole "
                "numbers or names."
            )
    return labels
