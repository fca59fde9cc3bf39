"""From labels as people store them to class indices and names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from ogl_ext.errors import InputError

_INTEGER = re.compile(r"-?\d{1,18}", re.ASCII)


def class_name(value: object) -> str:
    """One spelling for a name: macOS stores accents decomposed, and old archives are not UTF-8."""
    raw = value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")
    return unicodedata.normalize("NFC", raw.decode(errors="replace")).strip()


def are_integers(names: Iterable[str]) -> bool:
    return all(_INTEGER.fullmatch(name) for name in names)


def index_names(names: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Indices into the sorted distinct names. Names that are all integers sort by value."""
    classes = sorted(set(names))
    if are_integers(classes):
        classes.sort(key=int)
    index = {name: position for position, name in enumerate(classes)}
    return np.array([index[name] for name in names], np.int64), tuple(classes)


def read_labels(
    labels: np.ndarray, names: Sequence[object] | None, count: int, origin: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Class indices for `count` images, and the class names that they index."""
    labels = _one_per_image(labels, count, origin)
    known = None if names is None else tuple(class_name(name) for name in names)
    if known is not None and len(set(known)) < len(known):
        raise InputError(f"{origin}: two classes have the same name. Rename one.")
    if labels.dtype.kind in "US":
        texts = [class_name(label) for label in labels.tolist()]
        if "" in texts:
            raise InputError(f"{origin}: label {texts.index('')} is empty. Label every image.")
        if known is not None and set(texts) <= set(known):
            index = {name: position for position, name in enumerate(known)}
            return np.array([index[text] for text in texts], np.int64), known
        return index_names(texts)
    if labels.dtype.kind == "f":
        whole = np.isfinite(labels) & (labels == np.round(labels))
        if not whole.all():
            first = int(np.argmin(whole))
            raise InputError(
                f"{origin}: label {first} is {labels[first]}, which is not a class. Use whole "
                "numbers or names."
            )
    values, indices = np.unique(labels, return_inverse=True)
    numbers = [int(value) for value in values]
    if known is None:
        return indices, tuple(map(str, numbers))
    if numbers[0] >= 0 and numbers[-1] < len(known):
        return labels.astype(np.int64), known
    if len(numbers) == len(known):
        return indices, known
    raise InputError(
        f"{origin}: labels run from {numbers[0]} to {numbers[-1]}, but there are {len(known)} "
        "class names. Number the labels from 0, in the order of the names."
    )


def _one_per_image(labels: np.ndarray, count: int, origin: str) -> np.ndarray:
    if labels.dtype.kind not in "buifUS":
        raise InputError(f"{origin}: labels have type {labels.dtype}. Use numbers or names.")
    if labels.size == count and count in labels.shape:
        return labels.reshape(count)
    if labels.ndim == 0 or len(labels) != count:
        raise InputError(
            f"{origin}: {count:,} images, but the labels have shape {labels.shape}. Give one "
            "label per image, with images along the first axis."
        )
    if labels.ndim == 2 and labels.dtype.kind in "buif":
        one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels == 0) | (labels == 1)).all(axis=1)
        if one_hot.all():
            return labels.argmax(axis=1)
    raise InputError(
        f"{origin}: the labels have shape {labels.shape} and are not one-hot. Give exactly one "
        "class per image; multi-label and soft targets are not supported."
    )
