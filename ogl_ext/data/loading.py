"""`load_data`: from any source to three splits and everything a network needs to know of them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ogl_ext.data import limits
from ogl_ext.data.augmentation import Augmentation
from ogl_ext.data.holdout import complete_splits
from ogl_ext.data.images import Part, SampleNames, Skipped
from ogl_ext.data.labels import Numbering, are_integers
from ogl_ext.data.pixels import BYTE_RANGE, UNIT_RANGE, WORD_RANGE
from ogl_ext.data.preprocessing import Preprocessing
from ogl_ext.data.readers import DataSource, Request, read_source, source_name
from ogl_ext.data.split import Pool, Split
from ogl_ext.data.versions import DEFAULT_LONGEST_SIDE, FIRST, NEWEST
from ogl_ext.data.wording import ONLY_2D, listed
from ogl_ext.data.workers import Progress, in_order
from ogl_ext.errors import InputError

MAX_HELD_BYTES = 2 * 2**30
_IMAGENET_SIDE, _IMAGENET_CENTRE_CROP = 224, 0.875
_STATISTICS_IMAGES = 5_000
_STARVED_RATIO = 16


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
    class_level: int | None = None,
    reader_version: int = NEWEST,
) -> Data:
    """Read a named data set, a path or a torch `Dataset`; docs/data.md has the formats.

    `image_size` is a side, or a height and a width. `flip` overrides the default, which is to
    mirror only data known to allow it. `resized_crops` selects ImageNet's preprocessing.
    `like` is an existing model's preprocessing, which then holds in place of the data's own.
    `class_level` is the level of folders that names the classes, from 1. `reader_version` 1 reads
    as release 0.1 did; `like` brings its own.
    """
    size = _requested_size(image_size, resized_crops)
    version = like.reader_version if like else reader_version
    request = Request(progress, like.value_range if like else None, False, version, class_level)
    found = read_source(source, request)
    notes = list(found.notes)
    name, parts, skipped = source_name(source), dict(found.parts), list(found.skipped)
    if "train" not in parts:
        if len(parts) > 1:
            raise InputError(
                f"{name}: has validation and test images but none for training. Add a train split."
            )
        parts = {"train": parts.popitem()[1]}
    if test_source is not None:
        extra = read_source(test_source, replace(request.after(parts["train"]), test_only=True))
        parts["test"] = next(extra.parts[n] for n in ("test", "valid", "train") if n in extra.parts)
        skipped += extra.skipped
        notes += extra.notes

    classes = _training_classes(parts["train"])
    labels = np.concatenate(
        [_labels(part, parts["train"], classes, notes, version) for part in parts.values()]
    )
    preprocessing = like or _preprocessing(parts, size, resized_crops, version)
    sample = SampleNames(parts.values())
    pool = Pool([part.images for part in parts.values()], labels, preprocessing, sample)
    ends = np.cumsum([len(part.labels) for part in parts.values()])
    given = dict(zip(parts, np.split(np.arange(len(labels)), ends[:-1]), strict=True))
    positions, split_notes = complete_splits(
        given, labels, pool.keys, classes, name, sample, version
    )
    train, valid, test = (Split(pool, positions[n]).spread() for n in ("train", "valid", "test"))

    values = len(labels) * preprocessing.height * preprocessing.width * preprocessing.channels
    if values <= MAX_HELD_BYTES and not resized_crops:
        pool.hold_in_memory(progress)
    histograms = _histograms(train)
    mean, std = _statistics(histograms)
    if version > FIRST:
        notes += [note for part in parts.values() for note in part.images.notes]
        notes += [*_numbering_notes(parts), *_scale_notes(parts, histograms)]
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
        notes=tuple(dict.fromkeys(notes)),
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


def _labels(
    part: Part, train: Part, classes: Sequence[str], notes: list[str], version: int
) -> np.ndarray:
    """The part's labels as indices into `classes`, matched by name."""
    index = {name: position for position, name in enumerate(classes)}
    names = part.classes
    # Bare numbers beside named training classes mean what they do in training, or else count
    # through its names.
    if are_integers(names) and not any(are_integers([name]) for name in train.classes):
        stored = train.numbering if version > FIRST else None
        for numbering in (stored or {}, dict(enumerate(train.classes))):
            if all(int(name) in numbering for name in names):
                names = tuple(numbering[int(name)] for name in names)
                notes.append(
                    f"The labels in {part.origin} are numbers, taken to follow the training "
                    f"classes' order: {_first_numbers(numbering)}."
                )
                break
    labels = np.array([index.get(name, -1) for name in names], np.int64)[part.labels]
    if labels.min() < 0:
        first = int(labels.argmin())
        problem = (
            f"{part.sample(first)}: its class {names[part.labels[first]]!r} has no training "
            "images. Spell it as in the training data, add training images for it, or remove it."
        )
        raise InputError(" ".join([problem, *notes]))  # a note may hold the cause
    return labels


def _first_numbers(numbering: Numbering) -> str:
    return ", ".join(f"{number} is {name!r}" for number, name in list(numbering.items())[:2])


def _numbering_notes(parts: dict[str, Part]) -> list[str]:
    """Labels that do not start at 0 could be paired with the names in another way."""
    train = parts["train"]
    return [
        f"The labels in {part.origin} do not start at 0, and are read so that "
        f"{_first_numbers(part.numbering)}. If that is wrong, number them from 0, in the order "
        "of the names."
        for part in parts.values()
        if part.numbering
        and list(part.numbering)[part.labels.min()] != 0
        and (part is train or part.numbering != train.numbering)
    ]


def _preprocessing(
    parts: dict[str, Part], size: tuple[int, int] | None, resized_crops: bool, version: int
) -> Preprocessing:
    train = parts["train"]
    channels = train.images.channels
    for part in parts.values():
        if part.images.channels != channels and {part.images.channels, channels} != {1, 3}:
            raise InputError(
                f"{part.origin}: images have {part.images.channels} channels, but the training "
                f"images have {channels}. Store them alike."
            )
    height, width = size or _default_size(train, version)
    centre_crop = _IMAGENET_CENTRE_CROP if resized_crops else None
    return Preprocessing(channels, height, width, centre_crop, train.images.value_range, version)


def _default_size(train: Part, version: int) -> tuple[int, int]:
    height, width = np.quantile(train.images.sizes, 0.5, axis=0, method="lower").tolist()
    if min(height, width) < limits.MIN_SIDE:
        raise InputError(
            f"{train.origin}: the images are {height}×{width}, and the least side is "
            f"{limits.MIN_SIDE}. {ONLY_2D}. Check their shape, or enlarge them with --image-size."
        )
    scale = min(1, DEFAULT_LONGEST_SIDE[version] / max(height, width))
    return max(limits.MIN_SIDE, round(height * scale)), max(limits.MIN_SIDE, round(width * scale))


def _histograms(train: Split) -> np.ndarray:
    """Each channel's count of each level. They are integers, so no thread count changes them."""

    def histogram(positions: np.ndarray) -> np.ndarray:
        planes = np.moveaxis(train.pool.read(positions), 3, 0)
        return np.stack([np.bincount(plane.ravel(), minlength=256) for plane in planes])

    sample = train.positions[:_STATISTICS_IMAGES]
    return np.sum(list(in_order(histogram, np.array_split(sample, len(sample) // 64 + 1))), 0)


def _statistics(counts: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    shares, levels = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean = (shares * levels).sum(axis=1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
    return tuple(mean.tolist()), tuple(np.where(std > 0, std, 1.0).tolist())


def _scale_notes(parts: dict[str, Part], histograms: np.ndarray) -> list[str]:
    """Where one scale for all splits and channels serves some of them badly."""
    if parts["train"].images.value_range is None:
        return [
            f"{part.origin} has pixel values up to {found[1]:g}, but the training images are "
            "8-bit, so the two may be on different scales. Store them alike."
            for part in parts.values()
            if (found := part.images.value_range)
            and found not in (UNIT_RANGE, BYTE_RANGE, WORD_RANGE)
        ]
    levels = np.count_nonzero(histograms, axis=1)
    starved = np.flatnonzero(levels * _STARVED_RATIO < levels.max()) + 1
    if not len(starved):
        return []
    return [
        f"All channels share one scale, on which few levels are left of channel "
        f"{listed(starved.tolist())}. If those have other units, scale each channel yourself."
    ]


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
