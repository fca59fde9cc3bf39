"""How any image becomes the network's input. Training and prediction share this one path."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from ogl_ext.data import pixels
from ogl_ext.data.pixels import UNIT_RANGE, WORD_RANGE, Range
from ogl_ext.data.versions import FIRST, NEWEST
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
    # How files are read; see versions.py. It is the `format_version` of the JSON form.
    reader_version: int = FIRST

    @property
    def least_side(self) -> int:
        """JPEGs are decoded no smaller than this, which leaves the filter enough to average."""
        return 2 * max(self.height, self.width, 64)

    def to_bytes(self, image: np.ndarray, origin: object) -> np.ndarray:
        """One file's pixels on the training images' scale."""
        if image.dtype == np.uint8:
            return image
        own, training = pixels.nominal_range(*pixels.extremes(image, origin)), self.value_range
        # One 16-bit file says nothing of its scale: it may just be dark.
        words = image.dtype.kind != "f" and training in (None, UNIT_RANGE)
        if self.reader_version > FIRST and training and (own == training or not words):
            return pixels.to_bytes(image, training)
        return pixels.to_bytes(image, WORD_RANGE if words else pixels.shared_range(own, training))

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
        """With `least_side`, which a program needs to decode a JPEG to the same pixels."""
        content = asdict(self) | {"value_range": self.value_range and list(self.value_range)}
        version = content.pop("reader_version")
        return {"format_version": version, **content, "least_side": self.least_side}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        values = dict(content)
        version = values.pop("format_version", FIRST)
        if version not in range(FIRST, NEWEST + 1):
            raise InputError(
                f"The model's preprocessing is in format {version!r}, and this release reads up "
                f"to {NEWEST}. Upgrade ogl_ext."
            )
        values.pop("least_side", None)
        values["value_range"] = values["value_range"] and tuple(values["value_range"])
        return cls(**values, reader_version=version)
