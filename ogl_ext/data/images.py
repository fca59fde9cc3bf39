"""Collections of images at their own sizes: held in an array, or decoded when asked for."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Protocol

import numpy as np

from ogl_ext.data import pixels, scale
from ogl_ext.data.labels import Numbering
from ogl_ext.data.pixels import BYTE_RANGE, WORD_RANGE, Decoded, Range, shared_range
from ogl_ext.data.versions import FIRST, NEWEST
from ogl_ext.data.wording import ONLY_2D
from ogl_ext.data.workers import Progress
from ogl_ext.errors import InputError

Skipped = dict[str, str]  # "file" and "reason"
Fetch = Callable[[int, int], Decoded]  # an image by its index, reduced down to a least side
_CHUNK_VALUES = 2**22


class Images(Protocol):
    keys: np.ndarray  # uint64, one per image: see `content_key`
    sizes: np.ndarray  # N×2: height and width
    channels: int
    value_range: Range | None  # None when every image holds bytes
    notes: list[str]

    def read(self, index: int, least_side: int) -> np.ndarray:
        """H×W×C pixels for `Preprocessing.to_bytes`, possibly reduced down to `least_side`."""


@dataclass(frozen=True)
class Part:
    """The images of one split, as the source has them."""

    origin: str
    images: Images
    labels: np.ndarray  # indices into `classes`
    classes: tuple[str, ...]
    numbering: Numbering | None = None  # if the source stores named classes as numbers
    samples: Sequence[object] = ()  # what to call each image, if not by its position

    def sample(self, index: int) -> str:
        return SampleNames([self])(index)


class SampleNames:
    """What to call each image of some parts, by its position among all. It keeps no pixels."""

    def __init__(self, parts: Collection[Part]) -> None:
        self._parts = [(part.origin, part.samples) for part in parts]
        self._starts = [0, *accumulate(len(part.labels) for part in parts)]

    def __call__(self, position: int) -> str:
        part = bisect_right(self._starts, position) - 1
        (origin, samples), index = self._parts[part], position - self._starts[part]
        return str(samples[index]) if samples else f"image {index} of {origin}"


@dataclass(frozen=True)
class Request:
    """How a reader is to read."""

    progress: Progress | None = None
    training_range: Range | None = None  # the scale of the training pixels, if already known
    test_only: bool = False
    version: int = NEWEST
    class_level: int | None = None
    training_numbering: Numbering | None = None
    model_version: int | None = None  # an older model's, for the pixels but not the layout

    def __post_init__(self) -> None:
        if self.version not in range(FIRST, NEWEST + 1):
            raise InputError(f"--reader-version is {self.version!r}. Use {FIRST} to {NEWEST}.")
        if self.class_level is not None and self.class_level < 1:
            raise InputError(f"--class-level is {self.class_level}, but must be at least 1.")

    @property
    def pixel_version(self) -> int:
        return self.model_version or self.version

    def after(self, train: Part) -> Request:
        """For further splits, which take the scale and the numbering of the training images."""
        numbering = train.numbering if self.version > FIRST else None
        return replace(self, training_range=train.images.value_range, training_numbering=numbering)


@dataclass(frozen=True)
class Source:
    """What a reader found: parts under "train", "valid" and "test"."""

    parts: dict[str, Part]
    flip: bool = False
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class ArrayImages:
    def __init__(self, array: np.ndarray, origin: str, request: Request) -> None:
        stored_shape, array = array.shape, pixels.channels_last(array, origin)
        self.notes = _shape_notes(stored_shape, array.shape, origin)
        self.value_range: Range | None = None
        if array.dtype != np.uint8:
            pixels.extremes(array, origin)
            spreads = np.array([scale.spread(one, (one.min(), one.max())) for one in array])
            own = scale.choose(spreads, request.pixel_version)
            self.value_range = shared_range(own, request.training_range)
            self.notes += scale.clipping_notes(spreads, self.value_range, origin)
            converted = np.empty(array.shape, np.uint8)
            step = max(1, _CHUNK_VALUES // array[0].size)
            for start in range(0, len(array), step):
                chunk = slice(start, start + step)
                converted[chunk] = pixels.to_bytes(array[chunk], self.value_range)
            array = converted
        if array.shape[3] in (2, 4) and array[..., -1].min() == 255:
            array = array[..., :-1]  # an alpha channel that hides nothing
        self.array = array
        self.channels: int = array.shape[3]
        self.keys = np.array([pixels.content_key(image) for image in array], np.uint64)
        self.sizes = np.broadcast_to(array.shape[1:3], (len(array), 2))

    def read(self, index: int, least_side: int) -> np.ndarray:
        return self.array[index]


def _shape_notes(stored: tuple[int, ...], read: tuple[int, ...], origin: str) -> list[str]:
    """For shapes that signals and volumes have too."""
    _, height, width, channels = read
    if len(stored) == 2:
        return [f"{origin}: each row is read as a gray image of {height}×{width}. {ONLY_2D}."]
    if channels > 4:
        return [f"{origin}: the axis of length {channels} is read as channels. {ONLY_2D}."]
    return []


@dataclass(frozen=True, slots=True)
class Survey:
    """What one look at an image found."""

    sample: object  # what to call it
    key: int
    size: tuple[int, int]
    channels: int  # 1 if it looks gray
    stored_channels: int
    spread: scale.Spread | None  # None for bytes
    nominal: Range | None
    remarks: tuple[str, ...]


def survey(decoded: Decoded, sample: object) -> Survey:
    image, spread, nominal = decoded.pixels, None, None
    if image.dtype != np.uint8:
        extremes = pixels.extremes(image, sample)
        spread = scale.spread(image, extremes)
        nominal = pixels.nominal_range(*extremes) if image.dtype.kind == "f" else WORD_RANGE
        # A wider copy of an 8-bit picture is the same picture.
        narrow = pixels.to_bytes(image, nominal)
        exact = np.allclose(narrow * (nominal[1] / 255), image, rtol=1e-6, atol=0)
        image = narrow if exact else image.astype(np.float64)
    channels = 1 if image.shape[2] == 3 and pixels.is_gray(image) else image.shape[2]
    stored = image.shape[2] if decoded.stored_in_colour else channels
    key = pixels.content_key(image)
    return Survey(sample, key, decoded.size, channels, stored, spread, nominal, decoded.remarks)


class LazyImages:
    """Images that `fetch` decodes anew each time."""

    def __init__(self, fetch: Fetch, surveys: list[Survey], origin: str, request: Request) -> None:
        self._fetch = fetch
        self.keys = np.array([one.key for one in surveys], np.uint64)
        self.sizes = np.array([one.size for one in surveys])
        # Gray pictures in RGB files count as colour only if every file is stored that way.
        self.channels = max(
            max(one.channels for one in surveys), min(one.stored_channels for one in surveys)
        )
        _check_channels(surveys)
        self.notes = _remark_notes(surveys)
        self.value_range: Range | None = None
        if wide := [one.spread for one in surveys if one.spread]:
            spreads = np.array(wide)
            own = scale.choose(spreads, request.version)
            # Among 8-bit files a dark 16-bit one is just dark; alone, such files are 12-bit data.
            if len(wide) < len(surveys) and any(one.nominal == WORD_RANGE for one in surveys):
                own = WORD_RANGE
            self.value_range = shared_range(own, request.training_range)
            self.notes += scale.clipping_notes(spreads, self.value_range, origin)

    def read(self, index: int, least_side: int) -> np.ndarray:
        return pixels.to_bytes(
            self._fetch(index, least_side).pixels, self.value_range or BYTE_RANGE
        )


class FileImages(LazyImages):
    """Files are left for the `Preprocessing` to scale one by one, exactly as `predict` does."""

    def read(self, index: int, least_side: int) -> np.ndarray:
        return self._fetch(index, least_side).pixels


def _check_channels(surveys: Sequence[Survey]) -> None:
    examples = {one.channels: one.sample for one in surveys}
    if len(examples) > 1 and examples.keys() != {1, 3}:
        fewest, most = min(examples), max(examples)
        raise InputError(
            f"{examples[most]} has {most} channels, but {examples[fewest]} has {fewest}. Store "
            "all images with the same channels."
        )


def _remark_notes(surveys: Sequence[Survey]) -> list[str]:
    remarked: dict[str, list[object]] = {}
    for one in surveys:
        for remark in one.remarks:
            remarked.setdefault(remark, []).append(one.sample)
    return [
        f"Some images ({len(some):,}, such as {some[0]}) {remark}."
        for remark, some in remarked.items()
    ]
