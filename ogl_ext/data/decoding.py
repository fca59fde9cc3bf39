"""One image file to upright pixels."""

from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from ogl_ext.data import tiff
from ogl_ext.data.limits import MAX_IMAGE_FILE_BYTES, MAX_IMAGE_PIXELS, TOO_MANY_PIXELS
from ogl_ext.data.pixels import Decoded
from ogl_ext.data.transparency import ALPHA_IGNORED, ON_BLACK, flatten, treatment
from ogl_ext.data.versions import FIRST, NEWEST
from ogl_ext.data.wording import ONLY_2D
from ogl_ext.errors import InputError

# Named, because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_NOT_2D_SUFFIXES = {
    *(".avi", ".dcm", ".edf", ".flac", ".mha", ".mov", ".mp3", ".mp4", ".nii", ".nrrd", ".ogg"),
    ".wav",
}
_ORIENTATION_TAG = 0x0112


class UnreadableImageError(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}. Replace the file or leave it out.")
        self.reason = reason


def decode(path: Path, least_side: int, version: int = NEWEST) -> Decoded:
    """Read a file. A large JPEG is decoded at a fraction of its size, down to `least_side`."""
    try:
        if not path.is_file():
            raise InputError("no such file, or not a regular file")
        length = path.stat().st_size
        if length == 0:
            raise InputError("the file is empty")
        if length > MAX_IMAGE_FILE_BYTES:
            raise InputError(f"over the limit of {MAX_IMAGE_FILE_BYTES >> 20} MiB")
        with path.open("rb") as file:
            return _decode(file, least_side, version)
    except MemoryError:
        raise
    except InputError as error:
        raise UnreadableImageError(path, str(error)) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableImageError(path, TOO_MANY_PIXELS) from error
    except UnidentifiedImageError as error:
        newer = "" if version == FIRST else "AVIF, HEIC, "
        reason = f"not a readable PNG, JPEG, BMP, WebP, {newer}TIFF, GIF or PNM image"
        if _NOT_2D_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
            reason += f". {ONLY_2D}"
        raise UnreadableImageError(path, reason) from error
    except Exception as error:  # the decoders raise many types on damaged files
        raise UnreadableImageError(path, f"cannot be decoded ({error})") from error


def _decode(file: IO[bytes], least_side: int, version: int) -> Decoded:
    header = file.read(32)
    file.seek(0)
    if version > FIRST and header[:4] in tiff.SIGNATURES and (found := tiff.read(file)):
        return found
    with Image.open(file, formats=_formats(header, version)) as image:
        full_size = image.size
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise InputError(TOO_MANY_PIXELS)
        image.draft(None, (least_side, least_side))
        reduced = image.size != full_size
        image.load()
        width, height = full_size if reduced else image.size
        # Pillow keeps 8 bits of a PNG's 16, unless it is plain gray. The header has both facts.
        if version > FIRST and image.format == "PNG" and header[24] == 16 and header[25]:
            file.seek(0)
            array, remarks = _wide_png(file.read())
        else:
            array, remarks = picture_pixels(image, version)
        in_colour = Image.getmodebase(image.mode) == "RGB"
        return Decoded(array, (height, width), in_colour, remarks).upright(_orientation(image))


def _formats(header: bytes, version: int) -> tuple[str, ...]:
    if version == FIRST:
        return _FORMATS
    if header[4:8] != b"ftyp" or header[8:12] not in _HEIF_BRANDS or b"avif" in header:
        return *_FORMATS, "AVIF"
    try:
        _register_heif()
    except ImportError:
        raise InputError('HEIC needs the heic extra: pip install "ogl_ext[heic]"') from None
    return "HEIF", "AVIF"


@cache
def _register_heif() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG, 1)
        return orientation if orientation in range(1, 9) else 1
    except Exception:  # damaged EXIF data does not spoil the picture
        return 1


def _wide_png(content: bytes) -> tuple[np.ndarray, tuple[str, ...]]:
    from imagecodecs import png_decode  # few files need it

    array = png_decode(content)
    if array.shape[2] == 3:
        return array, ()
    flat, remark = flatten(array[..., :-1], array[..., -1:], 65535, 65535)
    return flat, (remark,) if remark else ()


def picture_pixels(image: Image.Image, version: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """H×W×1 or H×W×3 pixels without transparency, and remarks as in `Decoded`."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None], ()
    mode, remark = "L" if Image.getmodebase(image.mode) == "L" else "RGB", None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if version > FIRST:
            layers = np.asarray(image)
            remark = treatment(layers[..., :3], layers[..., 3:], 255, 255)
        if remark != ALPHA_IGNORED:
            background = Image.new("RGBA", image.size, "black" if remark == ON_BLACK else "white")
            image = Image.alpha_composite(background, image)
    return np.atleast_3d(np.asarray(image.convert(mode))), (remark,) if remark else ()
