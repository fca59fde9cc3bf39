"""Undoes a `Dataset`'s own normalisation, so that its model takes the pixels that files hold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ogl_ext.data.readers.dataset_parts import path_to
from ogl_ext.errors import InputError

_LEVELS, _LEAST_LEVELS = 256, 16
_TOLERANCE = 0.05  # of a level; float32 errs far less


class Scaling(NamedTuple):
    """A pixel in [0, 1] is `value * std + mean`, for each channel."""

    mean: np.ndarray
    std: np.ndarray

    def undo(self, image: np.ndarray) -> np.ndarray:
        if image.dtype.kind != "f" or self.mean.size not in (1, image.shape[2]):
            return image
        plain = image * self.std + self.mean
        levels = np.rint(plain * 255)
        exact = np.abs(plain * 255 - levels).max() < _TOLERANCE
        return (
            levels.astype(np.uint8) if exact and 0 <= levels.min() <= levels.max() < 256 else plain
        )


def declared(dataset: Any, index: int) -> list[Scaling]:
    """The torchvision `Normalize` steps that an item went through, last first."""
    steps = [step for source, _ in path_to(dataset, index) for step in _steps(source, set())]
    return [
        Scaling(*(np.asarray(values, np.float64).ravel() for values in (step.mean, step.std)))
        for step in steps
    ]


def _steps(holder: Any, seen: set[int]) -> Iterator[Any]:
    if holder is None or id(holder) in seen:
        return
    seen.add(id(holder))
    kind = type(holder)
    if kind.__name__ == "Normalize" and kind.__module__.startswith("torchvision"):
        yield holder
    elif isinstance(holder, list | tuple) or kind.__name__ == "Sequential":
        for inner in reversed(holder):
            yield from _steps(inner, seen)
    else:
        # torchvision's data sets hold one transform under both names.
        for name in ("transform", "transforms"):
            yield from _steps(getattr(holder, name, None), seen)


class Levels:
    """The distinct values of each channel, for as long as 8-bit pictures could have given them."""

    def __init__(self) -> None:
        self._channels: list[np.ndarray] | None = []
        self.lowest = 0.0

    def add(self, image: np.ndarray) -> None:
        self.lowest = min(self.lowest, float(image.min()))
        if self._channels is None:
            return
        before = self._channels or [np.empty(0)] * image.shape[2]
        self._channels = None
        if image.dtype.kind == "f" and len(before) == image.shape[2]:
            after = [np.union1d(old, image[..., c]) for c, old in enumerate(before)]
            self._channels = after if max(map(len, after)) <= _LEVELS else None

    def scaling(self, origin: str, from_files: bool) -> Scaling | None:
        """What was done to 8-bit pictures in code of the user's own, if anything was."""
        if self.lowest > -0.1:  # interpolation overshoots a little
            return None
        channels = self._channels or []
        if channels and all(_on_levels(values, -1, 1) for values in channels):
            return None  # a usual range, which is mapped back to 0 to 1 anyway
        if channels and all(_spans_bytes(values) for values in channels):
            low, high = np.array([values[[0, -1]] for values in channels]).T
            return Scaling(-low / (high - low), 1 / (high - low))
        if from_files or (channels and all(map(_looks_normalised, channels))):
            raise InputError(
                f"{origin}: its images are already normalised, in a way that cannot be undone, so "
                "the model would fail on image files. Leave normalisation out of the dataset, or "
                "use torchvision's Normalize in its `transform`. Training adds its own."
            )
        return None


def _on_levels(values: np.ndarray, black: float, white: float) -> bool:
    levels = (values - black) / (white - black) * 255
    return black <= values[0] and values[-1] <= white and _whole(levels)


def _whole(values: np.ndarray) -> bool:
    return bool(np.abs(values - np.rint(values)).max() < _TOLERANCE)


def _steps_apart(values: np.ndarray) -> np.ndarray:
    """The gaps between the values, in units of the least."""
    gaps = np.diff(values)
    return gaps / gaps.min()


def _spans_bytes(values: np.ndarray) -> bool:
    """Whether the lowest and the highest are 255 levels apart, and so are black and white."""
    if len(values) < _LEAST_LEVELS or not _on_levels(values, values[0], values[-1]):
        return False
    return round(float(_steps_apart(values).sum())) == 255


def _looks_normalised(values: np.ndarray) -> bool:
    """Evenly spaced levels, but not whole numbers, which would be measurements."""
    return len(values) >= _LEAST_LEVELS and _whole(_steps_apart(values)) and not _whole(values)
