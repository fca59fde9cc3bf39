"""From any numeric pixels to H×W×C bytes."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from ogl_ext.data.limits import MAX_CHANNELS
from ogl_ext.data.wording import ONLY_2D
from ogl_ext.errors import InputError

Range = tuple[float, float]
BYTE_RANGE: Range = (0.0, 255.0)
UNIT_RANGE: Range = (0.0, 1.0)
WORD_RANGE: Range = (0.0, 65535.0)
_INTEGER_WHITES = (255.0, 1023.0, 4095.0, 16383.0, 65535.0)
# Interpolation leaves floats slightly outside their range; that must not change the scale.
_OVERSHOOT = 0.02
# By EXIF orientation: whether to swap the axes, and then the step along rows and along columns.
_UPRIGHT = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # H×W×C; bytes, unless the file has more than 8 bits
    size: tuple[int, int]  # height and width in the file, which `pixels` may be below
    stored_in_colour: bool
    remarks: tuple[str, ...] = ()  # what was decided, each to follow "3 images"

    def upright(self, orientation: int) -> Decoded:
        """Turned as this EXIF orientation says. Any other value leaves it as stored."""
        swap, down, across = _UPRIGHT.get(orientation, _UPRIGHT[1])
        turned = (self.pixels.swapaxes(0, 1) if swap else self.pixels)[::down, ::across]
        size = self.size[::-1] if swap else self.size
        return replace(self, pixels=np.ascontiguousarray(turned), size=size)


def extremes(pixels: np.ndarray, origin: object) -> Range:
    """The lowest and highest value. Refuses anything but finite real numbers."""
    if pixels.dtype.kind not in "buif":
        raise InputError(f"{origin}: pixels have type {pixels.dtype}. Use integers or floats.")
    low, high = float(pixels.min()), float(pixels.max())
    if not np.isfinite(high - low):
        count = np.count_nonzero(~np.isfinite(pixels))
        raise InputError(
            f"{origin}: {count:,} pixel values are NaN or infinite. Replace them, or remove "
            "those images."
        )
    return low, high


def nominal_range(low: float, high: float) -> Range:
    """The values that stand for black and white, in pixels that span `low` to `high`."""
    for white in (1.0, *_INTEGER_WHITES):
        slack = _OVERSHOOT * white if white <= 255 else 0
        if -min(slack, 0.05 * high) <= low and high <= white + slack:
            # Fractions that fill little of the range would be rounded to a few levels.
            if high >= white / 8 or high.is_integer():
                return 0.0, white
            break
    if low >= -1 and high <= 1 and high - low >= 1:
        return -1.0, 1.0
    return low, high if high > low else low + max(1, abs(low))


def shared_range(own: Range, training: Range | None) -> Range:
    """Further splits take the training images' scale, unless both are on a usual one."""
    usual = (UNIT_RANGE, BYTE_RANGE)
    return own if training is None or (own in usual and training in usual) else training


def to_bytes(pixels: np.ndarray, value_range: Range) -> np.ndarray:
    """Map `value_range` linearly to 0..255. Bytes stay as they are."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = value_range
    scaled = (pixels.astype(np.float64).clip(low, high) - low) / (high - low) * 255
    return np.rint(scaled).astype(np.uint8)


def channels_last(images: np.ndarray, origin: object) -> np.ndarray:
    """N×H×W×C from N×H×W, N×H×W×C, N×C×H×W, or rows that are flattened squares."""
    shape = images.shape
    if images.size == 0:
        raise InputError(f"{origin}: the images have shape {shape}, which is empty. Add images.")
    if len(shape) == 2 and (side := round(shape[1] ** 0.5)) ** 2 == shape[1]:
        return images.reshape(-1, side, side, 1)
    if len(shape) == 3:
        return images[..., None]
    if len(shape) == 4:
        _, first, middle, last = shape
        fits_last = last <= 4 < first or first == middle > last
        fits_first = first <= 4 < last or first < middle == last
        if fits_last != fits_first and (last if fits_last else first) <= MAX_CHANNELS:
            return images if fits_last else images.transpose(0, 2, 3, 1)
    raise InputError(
        f"{origin}: cannot tell height, width and channels from the shape {shape}. {ONLY_2D}. "
        f"Reshape them to N×H×W or N×H×W×C, with 1 to 4 channels (up to {MAX_CHANNELS} if square)."
    )


def is_gray(image: np.ndarray) -> bool:
    return image.shape[2] == 1 or bool((image[..., 1:] == image[..., :1]).all())


def content_key(image: np.ndarray) -> int:
    """64 bits that identify an H×W×C picture, whatever its name, format or place."""
    if is_gray(image):
        image = image[..., :1]
    digest = hashlib.sha256(str(image.shape).encode())
    digest.update(image.tobytes())
    return int.from_bytes(digest.digest()[:8])
