"""What stays fixed as data grows: each image's split, each class's index, and the input scale."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from ogl_ext.config.flags import Values
from ogl_ext.data import Data, Preprocessing, Split
from ogl_ext.data.wording import listed
from ogl_ext.deploy.model_file import Classifier
from ogl_ext.errors import InputError
from ogl_ext.runs import load_tensors, save_tensors

_SPLITS = {"train": "training", "valid": "validation", "test": "test"}
_KIND = "splits"
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Ledger:
    """Every image ever seen, by its content's hash: its split, and the class it last had."""

    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # ascending
    splits: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    classes: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors, metadata = load_tensors(path, _KIND)
        keys, splits, labels = (tensors[name].numpy() for name in ("keys", "splits", "labels"))
        return cls(keys.view(np.uint64), splits, labels, tuple(metadata["classes"]))

    def save(self, path: Path) -> None:
        arrays = {"keys": self.keys.view(np.int64), "splits": self.splits, "labels": self.labels}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        save_tensors(path, tensors, _KIND, {"classes": list(self.classes)})

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A mask of the known keys, and the entries of those."""
        known = np.isin(keys, self.keys)
        return known, np.searchsorted(self.keys, keys[known])

    def including(self, data: Data) -> Ledger:
        """With the images of `data`, which has been through `continue_from`."""
        everything, splits = _joined(data)
        classes = tuple(dict.fromkeys((*self.classes, *data.classes)))
        labels = _indices(data.classes, classes)[everything.labels.numpy()]
        keys, first = np.unique(np.concatenate([everything.keys, self.keys]), return_index=True)
        return Ledger(
            keys,
            np.concatenate([splits, self.splits])[first],
            np.concatenate([labels, self.labels])[first],
            classes,
        )


def continue_from(data: Data, ledger: Ledger, model: Classifier | None) -> Data:
    """`data` with known images in their old splits, and in the terms of the current model.

    Its fingerprint leaves out the test images, which take no part in any decision.
    """
    everything, splits = _joined(data)
    keys, classes = everything.keys, data.classes
    if model is not None:
        _check_classes(data, ledger, model.classes)
        classes = tuple(dict.fromkeys((*model.classes, *classes)))
        mean, std = (tuple(scale.flatten().tolist()) for scale in (model.mean, model.std))
        data = replace(data, mean=mean, std=std)
    pool = copy.copy(everything.pool)
    pool.labels = _indices(data.classes, classes)[pool.labels]

    # A class of nothing but copies is the one case of a picture in two splits, and must stay so.
    pairs = np.unique(np.stack([keys, splits.astype(np.uint64)]), axis=1)[0]
    divided = np.isin(keys, pairs[1:][pairs[1:] == pairs[:-1]])
    known, entries = ledger.find(keys)
    splits[known] = np.where(divided[known], splits[known], ledger.splits[entries])
    train, valid, test = (Split(pool, everything.positions[splits == n]).spread() for n in range(3))
    notes = [note for note in data.notes if not (known.any() and note.startswith("Images held"))]
    data = replace(data, train=train, valid=valid, test=test, classes=classes, notes=tuple(notes))
    _check_splits(data)
    return with_fingerprint(data)


def check_same_input(asked: Values, like: Preprocessing) -> None:
    if asked.get("reader_version", like.reader_version) != like.reader_version:
        raise InputError(
            f"The first call fixed --reader-version at {like.reader_version}. Leave it out, or "
            "start afresh with another --out."
        )
    size, crops = asked.get("image_size"), like.centre_crop is not None
    resized = size is not None and (size, size) != (like.height, like.width)
    if resized or asked.get("resized_crops", crops) != crops:
        raise InputError(
            f"The first call fixed the input at {like.height}×{like.width}, "
            f"{'with' if crops else 'without'} resized crops. Leave out --image-size and "
            "--resized-crops, or start afresh with another --out."
        )


def with_fingerprint(data: Data) -> Data:
    """`data`, with a fingerprint of its classes and of its training and validation images."""
    digest = hashlib.sha256(json.dumps([data.classes, len(data.train)]).encode())
    for split in (data.train, data.valid):
        digest.update(split.keys.astype("<u8").tobytes())
        digest.update(split.labels.numpy().astype("<i8").tobytes())
    return replace(data, fingerprint=digest.hexdigest()[:32])


def _joined(data: Data) -> tuple[Split, np.ndarray]:
    sizes = [len(getattr(data, name)) for name in _SPLITS]
    return data.train + data.valid + data.test, np.repeat(np.arange(len(sizes)), sizes)


def _indices(names: Sequence[str], among: Sequence[str]) -> np.ndarray:
    index = {name: position for position, name in enumerate(among)}
    return np.array([index[name] for name in names], np.int64)


def _check_classes(data: Data, ledger: Ledger, needed: Sequence[str]) -> None:
    present = set(data.classes)
    missing = [name for name in needed if name not in present]
    if not missing:
        return
    everything, _ = _joined(data)
    known, entries = ledger.find(everything.keys)
    old_labels, new_labels = ledger.labels[entries], everything.labels.numpy()[known]
    renamed = []
    for name in missing[:_NAMES_SHOWN]:
        now = new_labels[old_labels == ledger.classes.index(name)]
        if len(now):
            new_name = data.classes[np.bincount(now).argmax()]
            renamed.append(f" The images of {name!r} are now under {new_name!r}.")
    raise InputError(
        f"{data.name}: the model's classes {listed(missing)} are missing.{''.join(renamed)} "
        "Classes can be added, but not removed or renamed, and --data must hold all the data so "
        "far. Restore them, or start afresh with another --out. The model is unchanged."
    )


def _check_splits(data: Data) -> None:
    trained = set(data.train.labels.unique().tolist())
    untrained = [name for label, name in enumerate(data.classes) if label not in trained]
    lacks = [f"{word} images" for name, word in _SPLITS.items() if not len(getattr(data, name))]
    if untrained or lacks:
        what = lacks[0] if lacks else f"training images of {listed(untrained)}"
        raise InputError(
            f"{data.name}: has no {what}, since an image stays in the split that it first had. "
            "Add images, give the earlier --test-data again, or start afresh with another --out."
        )
