"""The values that stand for black and white in a data set, whatever its outliers."""

import math

import numpy as np

from ogl_ext.data import pixels
from ogl_ext.data.pixels import UNIT_RANGE, Range
from ogl_ext.data.versions import FIRST

# Of one image's distinct values: the lowest two, the ends of the bulk, and the highest two.
Spread = tuple[float, ...]
_BULK_LOW, _BULK_HIGH = 2, 3
_SAMPLED_PIXELS = 4096
_ODD_IMAGES = 0.005
# A value is an outlier if it lies this many times the bulk's width outside the bulk.
_FENCE = 2


def spread(image: np.ndarray, extremes: Range) -> Spread:
    """Each value counts once, so a no-data value is outside the bulk however much it covers."""
    step = max(1, math.isqrt(image.shape[0] * image.shape[1] // _SAMPLED_PIXELS))
    values = np.unique(np.append(image[::step, ::step].astype(np.float64), extremes))
    if len(values) < 4:
        middle = values[len(values) // 2]
        return values[0], middle, math.nan, math.nan, middle, values[-1]
    tail = 1 + len(values) // 32
    return tuple(values[[0, 1, tail, -1 - tail, -2, -1]].tolist())


def choose(spreads: np.ndarray, version: int) -> Range:
    """Black and white, from the `spread` of each image."""
    values = np.unique(spreads[~np.isnan(spreads)])
    plain = pixels.nominal_range(float(values[0]), float(values[-1]))
    if version == FIRST or _fit_bytes(values, plain):
        return plain
    values = _without_outliers(values, spreads)
    low, high = float(values[0]), float(values[-1])
    # Fractions are mostly 8-bit pictures, which `predict` must find on the same scale in files.
    if plain == UNIT_RANGE and high - low > 1 / 32:
        return plain
    black, white = pixels.nominal_range(low, high)
    wasteful = 0 < high - low < (white - black) / 2 and not _fit_bytes(values, (black, white))
    return (low, high) if wasteful else (black, white)


def _fit_bytes(values: np.ndarray, value_range: Range) -> bool:
    """Whether the distinct `values` are the levels of an 8-bit picture on this scale."""
    low, high = value_range
    levels = (values - low) / (high - low) * 255
    whole = np.rint(levels)
    return bool(np.abs(levels - whole).max() < 0.01) and len(np.unique(whole)) == len(values)


def _without_outliers(values: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    varied = spreads[~np.isnan(spreads[:, _BULK_LOW])]
    if not len(varied):
        return values
    low = np.quantile(varied[:, _BULK_LOW], _ODD_IMAGES, method="lower")
    high = np.quantile(varied[:, _BULK_HIGH], 1 - _ODD_IMAGES, method="higher")
    margin = _FENCE * (high - low)
    return values[(low - margin <= values) & (values <= high + margin)]


def clipping_notes(spreads: np.ndarray, value_range: Range, origin: object) -> list[str]:
    """What lies well outside `value_range`."""
    low, high = value_range
    slack = (high - low) / 4
    below, above = spreads[:, 0] < low - slack, spreads[:, -1] > high + slack
    ends = [f"down to {spreads[:, 0].min():g}"] * bool(below.any())
    ends += [f"up to {spreads[:, -1].max():g}"] * bool(above.any())
    if not ends:
        return []
    return [
        f"{origin}: pixel values {' and '.join(ends)} are clipped to the scale of {low:g} to "
        f"{high:g}, as no-data values or outliers. Images that have some: "
        f"{(below | above).sum():,}. If they matter, scale the images to 0 to 255 yourself."
    ]
