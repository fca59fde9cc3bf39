"""Any torch `Dataset` whose items are (image, label) pairs, or dicts with those two keys."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from ogl_ext.data.decoding import picture_pixels
from ogl_ext.data.images import LazyImages, Part, Request, Source, Survey, survey
from ogl_ext.data.labels import one_per_image, read_labels
from ogl_ext.data.limits import check_array_bytes
from ogl_ext.data.pixels import BYTE_RANGE, UNIT_RANGE, Decoded, channels_last
from ogl_ext.data.readers import normalisation
from ogl_ext.data.readers.dataset_parts import declared_names, path_to, true_names
from ogl_ext.data.versions import FIRST
from ogl_ext.errors import InputError

_READ_TWICE = 64


def read(dataset: Any, request: Request) -> Source:
    items = _Items(dataset, request)
    origin, notes = items.origin, list[str]()
    surveys, labels = items.survey_all()
    names = declared_names(dataset)
    if request.version > FIRST:
        if scaling := items.levels.scaling(origin, _reads_photos(dataset)):
            items.inferred = [scaling]
            surveys, labels = items.survey_all()
        labels = one_per_image(labels, len(labels), origin)
        labels, names, notes = true_names(dataset, labels, origin)
        notes += items.notes(surveys)
    samples = [one.sample for one in surveys]
    images = LazyImages(lambda index, _: items[index][0], surveys, origin, request)
    usual = images.value_range in (None, UNIT_RANGE, BYTE_RANGE, (-1, 1))
    if request.version > FIRST and items.levels.lowest < 0 and not usual and not items.inferred:
        notes.append(
            f"{origin} has negative pixel values. If it normalises 8-bit pictures, leave that "
            "out, or the model will not fit their files."
        )
    found = read_labels(labels, names, len(labels), origin, request.training_numbering)
    return Source({"train": Part(origin, images, *found, samples=samples)}, notes=notes)


class _Items:
    """A data set's images and labels by index, less any normalisation of its own."""

    def __init__(self, dataset: Any, request: Request) -> None:
        self.origin = origin = type(dataset).__name__
        self.levels = normalisation.Levels()
        self.inferred: list[normalisation.Scaling] = []
        self._dataset, self._request, self._undone = dataset, request, False
        self._lock = threading.Lock()  # it may hold a file or a connection
        if isinstance(dataset, IterableDataset):
            self._items: Any = _collect(dataset, origin, request.version)
        elif hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
            self._items = dataset
        else:
            raise InputError(f"A {origin} is not data. Give a name, a path or a torch Dataset.")
        if not len(self._items):
            raise InputError(f"{origin}: the data set is empty. Add images.")

    def __getitem__(self, index: int) -> tuple[Decoded, np.ndarray]:
        with self._lock:
            item = self._items[index]
        decoded, label = _unpack(item, f"{self.origin}[{index}]", self._request.version)
        if self._request.version == FIRST:
            return decoded, label
        image = decoded.pixels
        for scaling in (*normalisation.declared(self._dataset, index), *self.inferred):
            image = scaling.undo(image)
        self._undone |= image is not decoded.pixels
        return replace(decoded, pixels=image), label

    def survey_all(self) -> tuple[list[Survey], np.ndarray]:
        surveys, labels, count = [], [], len(self._items)
        for index in range(count):
            decoded, label = self[index]
            surveys.append(survey(decoded, f"{self.origin}[{index}]"))
            self.levels.add(decoded.pixels)
            labels.append(label)
            if label.dtype.kind == "O" or label.shape != labels[0].shape:
                raise InputError(
                    f"{self.origin}[{index}]: its label is {label.tolist()!r:.60}. Give each image "
                    "one class, as a number or a name, in labels of one shape."
                )
            if self._request.progress and (index % 256 == 0 or index + 1 == count):
                self._request.progress(f"Checking {self.origin}", index + 1, count)
        return surveys, np.stack(labels)

    def notes(self, surveys: list[Survey]) -> list[str]:
        notes = []
        if self._undone:
            notes.append(
                f"{self.origin} normalises its images. That is undone, so the model takes plain "
                "pixels, as files hold them, and normalises them itself."
            )
        again = np.unique(np.linspace(0, len(surveys) - 1, _READ_TWICE, dtype=int)).tolist()
        if any(survey(self[i][0], self.origin).key != surveys[i].key for i in again):
            notes.append(
                f"{self.origin} gives other pixels on each read, so it has random transforms. "
                "Held-out images are then augmented too, and the run cannot be repeated or "
                "resumed. Leave them out; training adds its own."
            )
        return notes


def _collect(
    dataset: IterableDataset, origin: str, version: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    items: list[tuple[np.ndarray, np.ndarray]] = []
    size = 0
    for item in dataset:
        decoded, label = _unpack(item, f"{origin}[{len(items)}]", version)
        items.append((decoded.pixels.copy(), label.copy()))
        size += decoded.pixels.nbytes
        check_array_bytes(origin, size)
    return items


def _reads_photos(dataset: Any) -> bool:
    """Whether it is an `ImageFolder` of files that cannot hold negative values."""
    files = getattr(path_to(dataset, 0)[-1][0], "imgs", None)
    first = files[0] if isinstance(files, list) and files else None
    return isinstance(first, tuple) and not str(first[0]).lower().endswith((".tif", ".tiff"))


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _unpack(item: Any, origin: str, version: int) -> tuple[Decoded, np.ndarray]:
    if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
        item = item["image"], item["label"]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"{origin}: is a {type(item).__name__}. Return (image, label) pairs.")
    remarks: tuple[str, ...] = ()
    if isinstance(item[0], Image.Image):
        pixels, remarks = picture_pixels(item[0], version)
    else:
        pixels = channels_last(_array(item[0])[None], origin)[0]
    return Decoded(pixels, (pixels.shape[0], pixels.shape[1]), True, remarks), _array(item[1])
