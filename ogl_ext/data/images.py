"""Collections of images at their own sizes: held in an array, or decoded when asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ogl_ext.data import pixels
from ogl_ext.data.decoding import Decoded
from ogl_ext.data.pixels import BYTE_RANGE, WORD_RANGE, Range

Skipped = dict[str, str]  # "file" and "reason"
_CHUNK_VALUES = 2**22


class Images(Protocol):
    keys: np.ndarray  # uint64, one per image: see `content_key`
    sizes: np.ndarray  # N×2: height and width
    channels: int
    value_range: Range | None  # None when every image holds bytes

    def read(self, index: int, least_side: int) -> np.ndarray:
        """H×W×C bytes, possibly reduced but not below `least_side`."""


@dataclass(frozen=True)
class Part:
    """The images of one split, as the source has them."""

    origin: str
    images: Images
    labels: np.ndarray  # indices into `classes`
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Source:
    """What a reader found: parts under "train", "valid" and "test"."""

    parts: dict[str, Part]
    flip: bool = False
    skipped: list[Skipped] = field(default_factory=list)


def shared_range(own: Range, training: Range | None) -> Range:
    """Further splits take the training images' scale, unless both are on a usual one."""
    usual = (pixels.UNIT_RANGE, BYTE_RANGE)
    return own if training is None or (own in usual and training in usual) else training


class ArrayImages:
    def __init__(self, array: np.ndarray, origin: str, training_range: Range | None = None) -> None:
        array = pixels.channels_last(array, origin)
        self.value_range: Range | None = None
        if array.dtype != np.uint8:
            own = pixels.nominal_range(*pixels.extremes(array, origin))
            self.value_range = shared_range(own, training_range)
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


@dataclass(frozen=True, slots=True)
class Survey:
    """What one look at an image found."""

    key: int
    size: tuple[int, int]
    channels: int  # 1 if it looks gray
    stored_channels: int
    extremes: Range | None  # None for bytes
    nominal: Range | None


def survey(decoded: Decoded, origin: object) -> Survey:
    image, extremes, nominal = decoded.pixels, None, None
    if image.dtype != np.uint8:
        extremes = pixels.extremes(image, origin)
        nominal = pixels.nominal_range(*extremes) if image.dtype.kind == "f" else WORD_RANGE
        # A wider copy of an 8-bit picture is the same picture.
        narrow = pixels.to_bytes(image, nominal)
        exact = np.allclose(narrow * (nominal[1] / 255), image, rtol=1e-6, atol=0)
        image = narrow if exact else image.astype(np.float64)
    channels = 1 if image.shape[2] == 3 and pixels.is_gray(image) else image.shape[2]
    stored = image.shape[2] if decoded.stored_in_colour else channels
    return Survey(pixels.content_key(image), decoded.size, channels, stored, extremes, nominal)


class LazyImages:
    """Images that `fetch(index, least_side)` decodes anew each time."""

    def __init__(
        self,
        fetch: Callable[[int, int], Decoded],
        surveys: Sequence[Survey],
        training_range: Range | None,
    ) -> None:
        self._fetch = fetch
        self.keys = np.array([one.key for one in surveys], np.uint64)
        self.sizes = np.array([one.size for one in surveys])
        # Gray pictures in RGB files count as colour only if every file is stored that way.
        self.channels = max(
            max(one.channels for one in surveys), min(one.stored_channels for one in surveys)
        )
        self.value_range: Range | None = None
        if wide := [one.extremes for one in surveys if one.extremes]:
            own = pixels.nominal_range(min(low for low, _ in wide), max(high for _, high in wide))
            # Among 8-bit files a dark 16-bit one is just dark; alone, such files are 12-bit data.
            if len(wide) < len(surveys) and any(one.nominal == WORD_RANGE for one in surveys):
                own = WORD_RANGE
            self.value_range = shared_range(own, training_range)

    def read(self, index: int, least_side: int) -> np.ndarray:
        return pixels.to_bytes(
            self._fetch(index, least_side).pixels, self.value_range or BYTE_RANGE
        )
