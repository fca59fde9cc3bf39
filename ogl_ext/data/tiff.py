"""Gray, RGB and multi-band TIFF files, with all their bits and bands."""

import math
from typing import IO

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from ogl_ext.data import pixels
from ogl_ext.data.limits import MAX_CHANNELS, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, TOO_MANY_PIXELS
from ogl_ext.data.transparency import flatten
from ogl_ext.data.wording import ONLY_2D
from ogl_ext.errors import InputError

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MEASURED = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)

_FIRST_PAGE = (
    f"have several pages, of which only the first is read. {ONLY_2D}; if the pages are bands, "
    "save them as the samples of one page"
)
_PAGES_AS_BANDS = f"hold a 3-D array, whose shortest axis is read as channels. {ONLY_2D}"
_ALPHA_AS_BAND = "mark their last band as transparency, but it holds measurements, so it is kept"
_BAND_AS_ALPHA = (
    "mark their last band as transparency, and are laid over white, though little in them is "
    "opaque. If it is a band such as infrared, save it as an unspecified extra sample"
)
_NO_DATA = "mark missing pixels as NaN. Those are given the image's lowest value"


def read(file: IO[bytes]) -> pixels.Decoded | None:
    """None for a palette, CMYK and the like. An `InputError` holds the bare reason."""
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        if page.photometric not in _MEASURED:
            return None
        image, remarks = _bands(tiff)
        inverted = page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE
        orientation, no_data = page.tags.valueof("Orientation", 1), page.tags.get("GDAL_NODATA")
    if image.shape[2] > MAX_CHANNELS:
        raise InputError(f"it has {image.shape[2]} bands, and the limit is {MAX_CHANNELS}")
    if image.dtype.kind not in "buif":
        raise InputError(f"its pixels have type {image.dtype}")
    if no_data and image.dtype.kind == "f" and (missing := np.isnan(image)).any():
        image = np.where(missing, 0 if missing.all() else np.nanmin(image), image)
        remarks.append(_NO_DATA)
    bits = int(np.max(page.bitspersample))
    if bits < 8:
        image, bits = pixels.to_bytes(image.astype(np.float32), (0, 2**bits - 1)), 8
    full = 1 if image.dtype.kind == "f" else 2 ** (bits - (image.dtype.kind == "i")) - 1
    if inverted:
        image[..., 0] = ~image[..., 0] if image.dtype.kind == "i" else full - image[..., 0]
    if image.shape[2] in (2, 4) and page.extrasamples and page.extrasamples[-1] in _ALPHAS:
        premultiplied = page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA
        image, remark = _with_alpha(image, full, premultiplied)
        remarks += [remark] if remark else []
    return pixels.Decoded(image, image.shape[:2], True, tuple(remarks)).upright(int(orientation))


def _bands(tiff: tifffile.TiffFile) -> tuple[np.ndarray, list[str]]:
    """H×W×C from the first image, whose bands may be samples, planes or pages."""
    series, page = tiff.series[0], tiff.pages.first
    others = [a for a, n in zip(series.axes, series.shape, strict=True) if a not in "YXS" and n > 1]
    # "Q" is an axis that an array was saved with, and that nothing names.
    whole = "C" in others or (others == ["Q"] and len(series.shape) == 3)
    part = series if whole else page
    if page.imagelength * page.imagewidth > MAX_IMAGE_PIXELS:
        raise InputError(TOO_MANY_PIXELS)
    if math.prod(part.shape) * np.dtype(part.dtype).itemsize > MAX_IMAGE_BYTES:
        raise InputError(f"over the limit of {MAX_IMAGE_BYTES >> 30} GiB unpacked")
    array = part.asarray(maxworkers=1)
    if whole and others == ["Q"]:
        axis = int(np.argmin(array.shape))
        if axis == 1 or array.shape[axis] == np.median(array.shape):
            raise InputError(f"it holds an array of shape {array.shape}. {ONLY_2D}")
        return np.moveaxis(array, axis, 2), [_PAGES_AS_BANDS]
    array = array[tuple(slice(None) if axis in "YXSC" else 0 for axis in part.axes)]
    axes = [axis for axis in part.axes if axis in "YXSC"]
    array = np.moveaxis(array, (axes.index("Y"), axes.index("X")), (0, 1))
    return array.reshape(*array.shape[:2], -1), [_FIRST_PAGE] * bool(set(others) - {"C"})


def _with_alpha(image: np.ndarray, full: int, premultiplied: bool) -> tuple[np.ndarray, str | None]:
    """tifffile and GDAL mark any fourth band as alpha unless they are told otherwise."""
    colour, opacity = image[..., :-1], image[..., -1:].astype(np.float32) / full
    measured = np.ptp(opacity) > 0 and (
        opacity.max() != 1 or np.isin(opacity, (0, 1)).mean() < 1 / 2
    )
    if image.dtype != np.uint8 and (measured or not 0 <= opacity.max() <= 1):
        return image, _ALPHA_AS_BAND
    if premultiplied:
        colour = np.minimum(colour / np.where(opacity > 0, opacity, 1), full).astype(image.dtype)
    # Twelve bits in a 16-bit file must not be put beside a white that is sixteen times theirs.
    brightest = float(colour.max())
    white = pixels.nominal_range(0, brightest)[1] if brightest > min(full, 255) else full
    flat, remark = flatten(colour, opacity, 1, white)
    return flat, remark or (_BAND_AS_ALPHA if measured else None)
