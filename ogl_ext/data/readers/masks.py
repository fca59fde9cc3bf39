"""Segmentation masks among photographs. A name alone proves nothing: "mask" may be a class."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ogl_ext.data.readers.common import words_in

_WORDS = {
    *("mask", "masks", "msk", "seg", "segs", "segmentation", "segmentations", "segmap", "gt"),
    *("groundtruth", "truth", "label", "labels", "anno", "annotation", "annotations"),
    *("trimap", "trimaps"),
}
_IMAGE_WORDS = {"image", "img"}
_SAMPLED_SIDE, _MOST_COLOURS = 32, 24
_JPEG_NOISE = 48


class Picture(NamedTuple):
    folder: Path  # of its class
    path: Path
    size: tuple[int, int]
    flat: bool


def named_as_mask(name: str) -> bool:
    return not _WORDS.isdisjoint(words_in(name))


def is_flat(image: np.ndarray) -> bool:
    """Whether it has a few colours only, or is black and white but for a JPEG's noise."""
    down, across = (max(1, side // _SAMPLED_SIDE) for side in image.shape[:2])
    sample = image[::down, ::across]
    if max(len(np.unique(plane)) for plane in np.moveaxis(sample, 2, 0)) <= min(
        _MOST_COLOURS, max(2, sample[..., 0].size // 8)
    ):
        return True
    if image.dtype != np.uint8:
        return False
    dark, light = sample.max(axis=2) <= _JPEG_NOISE, sample.min(axis=2) >= 255 - _JPEG_NOISE
    return bool((dark | light).mean() >= 0.95 and dark.any() and light.any())


def find(pictures: Sequence[Picture]) -> tuple[list[Path], list[Path]]:
    """The masks, and the files that only may be masks."""
    by_stem: dict[tuple[str, ...], list[Picture]] = defaultdict(list)
    by_class: dict[Path, list[Picture]] = defaultdict(list)
    for picture in pictures:
        by_class[picture.folder].append(picture)
        if not picture.flat:
            by_stem[_stem(picture)].append(picture)
    masks: list[Picture] = []
    doubtful: list[Picture] = []
    for folder, members in by_class.items():
        if named_as_mask(folder.name) and _most([one.flat for one in members]):
            others = [[p.folder != folder for p in by_stem.get(_stem(m), ())[:2]] for m in members]
            if _most([any(partners) for partners in others]):
                masks += members
            elif by_stem:
                doubtful += members
        else:
            sure, unsure = _within_class(folder, members)
            masks += sure
            doubtful += unsure
    return [one.path for one in masks], [one.path for one in doubtful]


def _within_class(folder: Path, members: list[Picture]) -> tuple[list[Picture], list[Picture]]:
    named: list[Picture] = []
    plain: list[Picture] = []
    for one in members:
        inner = one.path.parts[len(folder.parts) :]
        (named if any(map(named_as_mask, inner)) else plain).append(one)
    stems = {_stem(one) for one in plain}
    paired = {one.path for one in named if not stems.isdisjoint(_shortened(_stem(one)))}
    among_photos = _most([not one.flat for one in plain])
    # Where most of the named files are flat, the rest are masks with soft edges.
    soft_too = _most([one.flat for one in named])
    masks, doubtful = [], []
    for one in named:
        if (one.flat and among_photos) or (one.path in paired and (one.flat or soft_too)):
            masks.append(one)
        elif one.path in paired:
            doubtful.append(one)
    # Without a telling name, most photographs must have a flat twin, as 7.jpg has in 7.png.
    photos = {(_stem(one), one.size) for one in plain if not one.flat}
    twins = [
        one
        for one in plain
        if one.flat and any((stem, one.size) in photos for stem in _shortened(_stem(one)))
    ]
    return masks + (twins if len(twins) > len(photos) / 2 else []), doubtful


def _stem(picture: Picture) -> tuple[str, ...]:
    words = words_in(picture.path.stem)
    return tuple(word for word in words if word not in _WORDS and word not in _IMAGE_WORDS)


def _shortened(stem: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The stem, and what is left without a prefix or a suffix."""
    yield stem
    if len(stem) > 1:
        yield from (stem[:-1], stem[1:])


def _most(facts: Sequence[bool]) -> bool:
    return sum(facts) > len(facts) / 2
