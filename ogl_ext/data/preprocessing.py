"""How any image becomes the network's input. Training and prediction share this one path."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from ogl_ext.data.pixels import Range
from ogl_ext.errors import InputError

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image


@dataclass(frozen=True)
class Preprocessing:
    channels: int
    height: int
    width: int
    # None stretches the whole image. A share, such as 0.875, keeps that much of the largest
    # centred region that has the input's proportions.
    centre_crop: float | None = None
    # Black and white in the training pixels; None if those were bytes.
    value_range: Range | None = None

    @property
    def least_side(self) -> int:
        """JPEGs are decoded no smaller than this, which leaves the filter enough to average."""
        return 2 * max(self.height, self.width, 64)

    def fit(self, image: np.ndarray, box: Box | None = None) -> np.ndarray:
        """H×W×C bytes of any size, or the `box` in them, at the input's size and channels."""
        image = self._match_channels(image)
        rows, columns, channels = image.shape
        box = box or self._centre_box(rows, columns)
        if (rows, columns) != (self.height, self.width) or box != (0, 0, 1, 1):
            region = (box[0] * columns, box[1] * rows, box[2] * columns, box[3] * rows)
            planes = [image] if channels == 3 else [image[..., c] for c in range(channels)]
            size, bilinear = (self.width, self.height), Image.Resampling.BILINEAR
            resized = (Image.fromarray(plane).resize(size, bilinear, region) for plane in planes)
            image = np.dstack([np.asarray(plane) for plane in resized])
        return np.broadcast_to(image, (self.height, self.width, self.channels))

    def _match_channels(self, image: np.ndarray) -> np.ndarray:
        channels = image.shape[2]
        if channels == 3 and self.channels == 1:
            return np.asarray(Image.fromarray(image).convert("L"))[..., None]
        if channels == self.channels or (channels, self.channels) == (1, 3):
            return image
        raise InputError(
            f"an image has {channels} channels where {self.channels} are needed. Give images "
            "with the channels of the training data."
        )

    def _centre_box(self, rows: int, columns: int) -> Box:
        if self.centre_crop is None:
            return 0, 0, 1, 1
        scale = self.centre_crop * min(rows / self.height, columns / self.width)
        across, down = scale * self.width / columns / 2, scale * self.height / rows / 2
        return 0.5 - across, 0.5 - down, 0.5 + across, 0.5 + down

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "value_range": self.value_range and list(self.value_range)}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        value_range = content["value_range"] and tuple(content["value_range"])
        return cls(**{**content, "value_range": value_range})
