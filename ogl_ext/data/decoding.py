"""One image file to upright pixels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from ogl_ext.data.limits import MAX_IMAGE_FILE_BYTES, MAX_IMAGE_PIXELS
from ogl_ext.errors import InputError

# Named, because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_ORIENTATION_TAG = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_MANY_PIXELS = f"over the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels"


class UnreadableImageError(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}. Replace the file or leave it out.")
        self.reason = reason


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # H×W×1 or H×W×3; bytes, unless the file has more than 8 bits of gray
    size: tuple[int, int]  # upright height and width in the file, which `pixels` may be below
    stored_in_colour: bool


def decode(path: Path, least_side: int) -> Decoded:
    """Read a file. A large JPEG is decoded at a fraction of its size, down to `least_side`."""
    try:
        if not path.is_file():
            raise UnreadableImageError(path, "no such file, or not a regular file")
        length = path.stat().st_size
        if length == 0:
            raise UnreadableImageError(path, "the file is empty")
        if length > MAX_IMAGE_FILE_BYTES:
            raise UnreadableImageError(path, f"over the limit of {MAX_IMAGE_FILE_BYTES >> 20} MiB")
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            full_size = image.size
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise UnreadableImageError(path, _TOO_MANY_PIXELS)
            image.draft(None, (least_side, least_side))
            reduced = image.size != full_size
            image.load()
            turn = _upright_turn(image)
            upright = image if turn is None else image.transpose(turn)
            width, height = full_size if reduced else image.size
            if upright.size != image.size:
                width, height = height, width
            stored_in_colour = Image.getmodebase(image.mode) == "RGB"
            return Decoded(picture_pixels(upright), (height, width), stored_in_colour)
    except (UnreadableImageError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableImageError(path, _TOO_MANY_PIXELS) from error
    except UnidentifiedImageError as error:
        reason = "not a readable PNG, JPEG, BMP, WebP, TIFF, GIF or PNM image"
        raise UnreadableImageError(path, reason) from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise UnreadableImageError(path, f"cannot be decoded ({error})") from error


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # damaged EXIF data does not spoil the picture
        return None


def picture_pixels(image: Image.Image) -> np.ndarray:
    """H×W×1 or H×W×3 pixels, with anything transparent laid over white."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    gray = Image.getmodebase(image.mode) == "L"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert("L" if gray else "RGB")))
