"""Pictures with an alpha channel, laid over a background on which they can be seen."""

import numpy as np

ON_BLACK = "are light shapes whose transparency would hide them on white, so they lie on black"
ALPHA_IGNORED = "are transparent throughout, so their alpha channel is ignored"
# White is the usual background, until it leaves less than this share of the contrast on black.
_LEAST_CONTRAST = 1 / 4
_SAMPLED_SIDE = 256


def treatment(colour: np.ndarray, alpha: np.ndarray, opaque: float, white: float) -> str | None:
    """`ON_BLACK`, `ALPHA_IGNORED`, or None to lay H×W×C `colour` over white. `alpha` is H×W×1."""
    step = max(1, min(alpha.shape[:2]) // _SAMPLED_SIDE)
    colour, opacity = colour[::step, ::step], alpha[::step, ::step] / np.float32(opaque)
    if not alpha.any() and _contrast(colour):
        return ALPHA_IGNORED
    if not np.ptp(opacity):
        return None
    on_black = colour * opacity
    on_white = on_black + white * (1 - opacity)
    return ON_BLACK if _contrast(on_white) < _LEAST_CONTRAST * _contrast(on_black) else None


def flatten(
    colour: np.ndarray, alpha: np.ndarray, opaque: float, white: float
) -> tuple[np.ndarray, str | None]:
    """The picture after its `treatment`, and that treatment."""
    chosen = treatment(colour, alpha, opaque, white)
    if chosen == ALPHA_IGNORED or alpha.min() >= opaque:
        return colour, chosen
    opacity = alpha / np.float32(opaque)
    flat = colour * opacity + (0 if chosen == ON_BLACK else white) * (1 - opacity)
    return (flat if colour.dtype.kind == "f" else np.rint(flat)).astype(colour.dtype), chosen


def _contrast(image: np.ndarray) -> float:
    return float(image.std(axis=(0, 1), dtype=np.float64).max())
