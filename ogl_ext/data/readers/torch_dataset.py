"""Any torch `Dataset` whose items are (image, label) pairs, or dicts with those two keys."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from ogl_ext.data.decoding import Decoded, picture_pixels
from ogl_ext.data.images import LazyImages, Part, Source, survey
from ogl_ext.data.labels import read_labels
from ogl_ext.data.limits import check_array_bytes
from ogl_ext.data.pixels import channels_last
from ogl_ext.data.readers.common import Request
from ogl_ext.errors import InputError


def read(dataset: Any, request: Request) -> Source:
    origin = type(dataset).__name__
    if isinstance(dataset, IterableDataset):
        items = _collect(dataset, origin)
    elif hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        items = dataset
    else:
        raise InputError(f"A {origin} is not data. Give a name, a path or a torch Dataset.")
    if not len(items):
        raise InputError(f"{origin}: the data set is empty. Add images.")
    surveys, labels = [], []
    for index in range(len(items)):
        decoded, label = _unpack(items[index], f"{origin}[{index}]")
        surveys.append(survey(decoded, f"{origin}[{index}]"))
        labels.append(label)
        if request.progress and (index % 256 == 0 or index + 1 == len(items)):
            request.progress(f"Checking {origin}", index + 1, len(items))
    if len({label.shape for label in labels}) > 1:
        raise InputError(f"{origin}: labels differ in shape. Give each image one class.")
    lock = threading.Lock()  # a Dataset may hold a file or a connection that threads cannot share

    def fetch(index: int, least_side: int) -> Decoded:
        with lock:
            item = items[index]
        return _unpack(item, f"{origin}[{index}]")[0]

    images = LazyImages(fetch, surveys, request.training_range)
    indices, classes = read_labels(np.stack(labels), _class_names(dataset), len(labels), origin)
    return Source({"train": Part(origin, images, indices, classes)})


def _collect(dataset: IterableDataset, origin: str) -> list[tuple[np.ndarray, np.ndarray]]:
    items, size = [], 0
    for item in dataset:
        decoded, label = _unpack(item, origin)
        items.append((decoded.pixels.copy(), label.copy()))
        size += decoded.pixels.nbytes
        check_array_bytes(origin, size)
    return items


def _class_names(dataset: Any) -> list[object] | None:
    if isinstance(dataset, torch.utils.data.Subset):
        return _class_names(dataset.dataset)
    names = getattr(dataset, "classes", None)
    return list(names) if isinstance(names, list | tuple | np.ndarray) else None


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _unpack(item: Any, origin: str) -> tuple[Decoded, np.ndarray]:
    if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
        item = item["image"], item["label"]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"{origin}: is a {type(item).__name__}. Return (image, label) pairs.")
    if isinstance(item[0], Image.Image):
        pixels = picture_pixels(item[0])
    else:
        pixels = channels_last(_array(item[0])[None], origin)[0]
    return Decoded(pixels, (pixels.shape[0], pixels.shape[1]), True), _array(item[1])
