"""`load_data`: from any source to three splits and everything a network needs to know of them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ogl_ext.data import limits
from ogl_ext.data.augmentation import Augmentation
from ogl_ext.data.holdout import complete_splits
from ogl_ext.data.images import Part, Skipped
from ogl_ext.data.labels import are_integers
from ogl_ext.data.pixels import BYTE_RANGE, UNIT_RANGE
from ogl_ext.data.preprocessing import Preprocessing
from ogl_ext.data.readers import DataSource, Request, read_source, source_name
from ogl_ext.data.split import Pool, Split
from ogl_ext.data.workers import Progress, in_order
from ogl_ext.errors import InputError

DEFAULT_LONGEST_SIDE = 128
MAX_HELD_BYTES = 2 * 2**30
_IMAGENET_SIDE, _IMAGENET_CENTRE_CROP = 224, 0.875
_STATISTICS_IMAGES = 5_000


@dataclass(frozen=True, eq=False)
class Data:
    name: str
    train: Split
    valid: Split
    test: Split
    classes: tuple[str, ...]  # in label order
    preprocessing: Preprocessing
    mean: tuple[float, ...]  # per channel, of training images in [0, 1]
    std: tuple[float, ...]
    flip: bool  # whether a mirror image has the same class
    samples: int  # images read, in all splits
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]  # what was decided for the user, to print before training
    fingerprint: str  # of pictures, labels, splits and preprocessing

    @property
    def channels(self) -> int:
        return self.preprocessing.channels

    @property
    def height(self) -> int:
        return self.preprocessing.height

    @property
    def width(self) -> int:
        return self.preprocessing.width

    def augmentation(self) -> Augmentation:
        """DARTS's recipe for CIFAR, scaled to the image, or with `resized_crops` for ImageNet."""
        if self.preprocessing.centre_crop is not None:
            return Augmentation(flip=self.flip, resized_crop=True, jitter=0.4)
        return Augmentation(shift=1 / 8, flip=self.flip, fill=self.mean)


def load_data(
    source: DataSource,
    test_source: DataSource | None = None,
    image_size: int | tuple[int, int] | None = None,
    *,
    flip: bool | None = None,
    resized_crops: bool = False,
    progress: Progress | None = None,
    like: Preprocessing | None = None,
) -> Data:
    """Read a named data set, a path or a torch `Dataset`; docs/data.md has the formats.

    `image_size` is a side, or a height and a width. `flip` overrides the default, which is to
    mirror only data known to allow it. `resized_crops` selects ImageNet's preprocessing.
    `like` is an existing model's preprocessing, which then holds in place of the data's own.
    """
    size = _requested_size(image_size, resized_crops)
    found = read_source(source, Request(progress, like.value_range if like else None))
    name, parts, skipped = source_name(source), dict(found.parts), list(found.skipped)
    if "train" not in parts:
        if len(parts) > 1:
            raise InputError(
                f"{name}: has validation and test images but none for training. Add a train split."
            )
        parts = {"train": parts.popitem()[1]}
    if test_source is not None:
        extra = read_source(test_source, Request(progress, parts["train"].images.value_range, True))
        parts["test"] = next(extra.parts[n] for n in ("test", "valid", "train") if n in extra.parts)
        skipped += extra.skipped

    classes = _training_classes(parts["train"])
    notes: list[str] = []
    labels = np.concatenate([_labels(p, parts["train"], classes, notes) for p in parts.values()])
    preprocessing = like or _preprocessing(parts, size, resized_crops)
    pool = Pool([part.images for part in parts.values()], labels, preprocessing)
    ends = np.cumsum([len(part.labels) for part in parts.values()])
    given = dict(zip(parts, np.split(np.arange(len(labels)), ends[:-1]), strict=True))
    positions, split_notes = complete_splits(given, labels, pool.keys, classes, name)
    train, valid, test = (Split(pool, positions[n]).spread() for n in ("train", "valid", "test"))

    values = len(labels) * preprocessing.height * preprocessing.width * preprocessing.channels
    if values <= MAX_HELD_BYTES and not resized_crops:
        pool.hold_in_memory(progress)
    mean, std = _statistics(train)
    notes += [*_pixel_notes(pool), *split_notes]
    if flip is None and not found.flip and preprocessing.channels == 3:
        notes.append("Images are not mirrored. If a mirror image keeps its class, add --flip.")
    return Data(
        name=name,
        train=train,
        valid=valid,
        test=test,
        classes=classes,
        preprocessing=preprocessing,
        mean=mean,
        std=std,
        flip=found.flip if flip is None else flip,
        samples=len(labels),
        skipped=tuple(skipped),
        notes=tuple(notes),
        fingerprint=_fingerprint((train, valid, test), classes),
    )


def _requested_size(
    image_size: int | tuple[int, int] | None, resized_crops: bool
) -> tuple[int, int] | None:
    if image_size is None:
        return (_IMAGENET_SIDE, _IMAGENET_SIDE) if resized_crops else None
    height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
    if min(height, width) < limits.MIN_SIDE or max(height, width) > limits.MAX_SIDE:
        raise InputError(
            f"--image-size {image_size} is out of range. Choose sides from {limits.MIN_SIDE} to "
            f"{limits.MAX_SIDE}."
        )
    return height, width


def _training_classes(train: Part) -> tuple[str, ...]:
    classes = tuple(train.classes[label] for label in np.unique(train.labels))
    if len(classes) < 2:
        raise InputError(
            f"{train.origin}: only one class, {classes[0]!r}. A classifier needs at least two "
            "classes; add images of another."
        )
    if len(classes) > limits.MAX_CLASSES:
        raise InputError(
            f"{train.origin}: {len(classes):,} classes, and the limit is {limits.MAX_CLASSES:,}. "
            "Check that the labels are classes and not identifiers."
        )
    return classes


def _labels(part: Part, train: Part, classes: Sequence[str], notes: list[str]) -> np.ndarray:
    """The part's labels as indices into `classes`, matched by name."""
    index = {name: position for position, name in enumerate(classes)}
    names = part.classes
    # Bare numbers beside named training classes count through the training data's names.
    numbered = are_integers(names) and not any(are_integers([name]) for name in train.classes)
    if numbered and all(0 <= int(name) < len(train.classes) for name in names):
        names = tuple(train.classes[int(name)] for name in names)
        notes.append(
            f"The labels in {part.origin} are numbers, taken to follow the training classes' "
            f"order: 0 is {train.classes[0]!r}, 1 is {train.classes[1]!r}."
        )
    labels = np.array([index.get(name, -1) for name in names], np.int64)[part.labels]
    if labels.min() < 0:
        unknown = names[part.labels[labels.argmin()]]
        raise InputError(
            f"{part.origin}: class {unknown!r} has no training images. Spell it as in the "
            "training data, add training images for it, or remove it."
        )
    return labels


def _preprocessing(
    parts: dict[str, Part], size: tuple[int, int] | None, resized_crops: bool
) -> Preprocessing:
    train = parts["train"]
    channels = train.images.channels
    for part in parts.values():
        if part.images.channels != channels and {part.images.channels, channels} != {1, 3}:
            raise InputError(
                f"{part.origin}: images have {part.images.channels} channels, but the training "
                f"images have {channels}. Store them alike."
            )
    height, width = size or _default_size(train)
    centre_crop = _IMAGENET_CENTRE_CROP if resized_crops else None
    return Preprocessing(channels, height, width, centre_crop, train.images.value_range)


def _default_size(train: Part) -> tuple[int, int]:
    height, width = np.quantile(train.images.sizes, 0.5, axis=0, method="lower").tolist()
    if min(height, width) < limits.MIN_SIDE:
        raise InputError(
            f"{train.origin}: the images are {height}×{width}, and the least side is "
            f"{limits.MIN_SIDE}. Check their shape, or enlarge them with --image-size."
        )
    scale = min(1, DEFAULT_LONGEST_SIDE / max(height, width))
    return max(limits.MIN_SIDE, round(height * scale)), max(limits.MIN_SIDE, round(width * scale))


def _statistics(train: Split) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Mean and deviation from integer histograms, so that no thread count can change them."""

    def histogram(positions: np.ndarray) -> np.ndarray:
        planes = np.moveaxis(train.pool.read(positions), 3, 0)
        return np.stack([np.bincount(plane.ravel(), minlength=256) for plane in planes])

    sample = train.positions[:_STATISTICS_IMAGES]
    counts = np.sum(list(in_order(histogram, np.array_split(sample, len(sample) // 64 + 1))), 0)
    shares, levels = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean = (shares * levels).sum(axis=1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
    return tuple(mean.tolist()), tuple(np.where(std > 0, std, 1.0).tolist())


def _pixel_notes(pool: Pool) -> list[str]:
    target, notes = pool.preprocessing, []
    if (pool.sizes != (target.height, target.width)).any():
        ends = pool.sizes[np.argsort(pool.sizes.prod(axis=1))[[0, -1]]].tolist()
        span = " to ".join(dict.fromkeys(f"{height}×{width}" for height, width in ends))
        notes.append(
            f"Images of {span} (height×width) are resized to {target.height}×{target.width}; "
            "--image-size changes that."
        )
    if target.value_range and target.value_range not in (UNIT_RANGE, BYTE_RANGE):
        low, high = target.value_range
        notes.append(f"Pixel values from {low:g} to {high:g} are mapped to the model's 0 to 1.")
    if pool.streamed:
        notes.append("Images are streamed from their source during training.")
    return notes


def _fingerprint(splits: Sequence[Split], classes: Sequence[str]) -> str:
    preprocessing = splits[0].pool.preprocessing
    shape = [preprocessing.channels, preprocessing.height, preprocessing.width]
    summary = [classes, shape, preprocessing.centre_crop, [len(split) for split in splits]]
    digest = hashlib.sha256(json.dumps(summary).encode())
    for split in splits:
        digest.update(split.keys.astype("<u8").tobytes())
        digest.update(split.labels.numpy().astype("<i8").tobytes())
    return digest.hexdigest()[:32]
