"""Augmentation of whole batches on their device, from random numbers drawn beforehand."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ogl_ext.data.preprocessing import Box

# Each image gets one row of uniform numbers. These are its columns.
_SHIFT, _FLIP, _CUTOUT, _JITTER, _CROP = slice(0, 2), 2, slice(3, 5), slice(5, 9), slice(9, 31)
_WARP = slice(9, 12)  # the crop's columns: no image gets both
DRAWS = 31
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Augmentation:
    shift: float = 0.0  # the largest move, as a share of the side
    flip: bool = False
    cutout: float = 0.0  # the blanked rectangle's side, as a share of the image's
    fill: tuple[float, ...] = (0.0,)  # the mean here is zero after normalising
    resized_crop: bool = False  # done on the host, from the image at its own size
    jitter: float = 0.0  # of brightness, contrast and saturation; hue turns by half as much
    reflect: bool = False  # what moves into view mirrors the image, instead of being black
    zoom: float = 0.0  # the image grows or shrinks by a factor of up to 1 + this
    turn: float = 0.0  # the largest rotation, in degrees

    def apply(self, pixels: Tensor, rows: Tensor, draws: Tensor, fill: Tensor) -> Tensor:
        """The images `pixels[rows]`, augmented, as N×H×W×C floats in [0, 1]."""
        draws = draws[:, :, None, None]
        images = (self._warped if self.zoom or self.turn else self._shifted)(pixels, rows, draws)
        if self.jitter:
            images = _jitter(images, (2 * draws[:, _JITTER, ..., None] - 1) * self.jitter)
        if self.cutout:
            (ys, xs), centre = _coordinates(pixels), draws[:, _CUTOUT]
            hole = _band(ys, centre[:, 0], pixels.shape[1], self.cutout)
            hole = hole & _band(xs, centre[:, 1], pixels.shape[2], self.cutout)
            images = torch.where(hole[..., None], fill, images)
        return images

    def _shifted(self, pixels: Tensor, rows: Tensor, draws: Tensor) -> Tensor:
        """Moved by whole pixels, so nothing is blurred."""
        _, height, width, channels = pixels.shape
        ys, xs = _coordinates(pixels)
        from_y = ys + _offset(draws[:, _SHIFT][:, 0], self.shift * height)
        from_x = xs + _offset(draws[:, _SHIFT][:, 1], self.shift * width)
        if self.flip:
            from_x = torch.where(draws[:, _FLIP] < 0.5, width - 1 - from_x, from_x)
        near_y, near_x = _reflected(from_y, height), _reflected(from_x, width)
        flat = (rows[:, None, None] * height + near_y) * width + near_x
        moved = pixels.view(-1, channels).index_select(0, flat.view(-1))
        moved = moved.view(-1, height, width, channels)
        if not self.reflect:
            moved *= ((from_y == near_y) & (from_x == near_x))[..., None]
        return as_floats(moved)

    def _warped(self, pixels: Tensor, rows: Tensor, draws: Tensor) -> Tensor:
        _, height, width, _ = pixels.shape
        size, stretch, angle = (2 * draws[:, _WARP] - 1).unbind(1)
        # The two sides' factors differ a little, as they do when a camera is held at a slant.
        across, down = ((1 + self.zoom) ** ((3 * size + way * stretch) / 4) for way in (1, -1))
        if self.flip:
            across = torch.where(draws[:, _FLIP] < 0.5, -across, across)
        angle = angle * math.radians(self.turn)
        move_y, move_x = ((2 * draws[:, _SHIFT] - 1) * 2 * self.shift).unbind(1)
        ys, xs = _coordinates(pixels)
        ys, xs = (2 * ys + 1 - height) * down, (2 * xs + 1 - width) * across
        from_x = (xs * (angle.cos() / width) + move_x) - ys * (angle.sin() / width)
        from_y = (xs * (angle.sin() / height) + move_y) + ys * (angle.cos() / height)
        images = functional.grid_sample(
            as_floats(pixels.index_select(0, rows)).permute(0, 3, 1, 2),
            torch.stack([from_x, from_y], dim=3),
            padding_mode="reflection" if self.reflect else "zeros",
            align_corners=False,
        )
        return images.permute(0, 2, 3, 1).contiguous()


def as_floats(pixels: Tensor) -> Tensor:
    """Bytes, scaled to [0, 1]. A second temporary of this size would cost page faults."""
    return pixels.float().div_(255)


def _coordinates(pixels: Tensor) -> tuple[Tensor, Tensor]:
    ys, xs = (torch.arange(side, device=pixels.device) for side in pixels.shape[1:3])
    return ys[None, :, None], xs[None, None, :]


def _reflected(positions: Tensor, side: int) -> Tensor:
    folded = positions % (2 * side)
    return torch.minimum(folded, 2 * side - 1 - folded)


def _offset(draw: Tensor, reach: float) -> Tensor:
    pad = round(reach)
    return (draw * (2 * pad + 1)).long() - pad


def _band(positions: Tensor, draw: Tensor, side: int, share: float) -> Tensor:
    length = round(share * side)
    start = (draw * side).long() - length // 2
    return (positions >= start) & (positions < start + length)


def _gray(images: Tensor) -> Tensor:
    if images.shape[3] != 3:
        return images.mean(dim=3, keepdim=True)
    red, green, blue = images.split(1, dim=3)
    return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue


def _jitter(images: Tensor, amounts: Tensor) -> Tensor:
    brightness, contrast, saturation, hue = amounts.unbind(1)
    images = (images * (1 + brightness)).clamp(0, 1)
    level = _gray(images).mean(dim=(1, 2), keepdim=True)
    images = (images + contrast * (images - level)).clamp(0, 1)
    if images.shape[3] != 3:
        return images
    images = (images + saturation * (images - _gray(images))).clamp(0, 1)
    return _turn_hue(images, hue / 2)


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate HSV hue, keeping saturation and value."""
    red, green, blue = images.split(1, dim=3)
    value = images.amax(dim=3, keepdim=True)
    chroma = value - images.amin(dim=3, keepdim=True)
    sixths = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / chroma.clamp_min(1e-12)
    phase = (sixths + 6 * turns + torch.arange(5, 0, -2, device=images.device)) % 6
    return value - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)


def random_box(draws: np.ndarray, height: int, width: int) -> Box:
    """ImageNet's crop: 8% to 100% of the area, with proportions from 3:4 to 4:3."""
    left, top, *attempts = draws[_CROP].tolist()
    for area_draw, ratio_draw in zip(attempts[::2], attempts[1::2], strict=True):
        area = (0.08 + 0.92 * area_draw) * height * width
        ratio = (4 / 3) ** (2 * ratio_draw - 1)
        across, down = math.sqrt(area * ratio) / width, math.sqrt(area / ratio) / height
        if across <= 1 and down <= 1:
            break
    else:
        across, down = min(1, 4 / 3 * height / width), min(1, 4 / 3 * width / height)
        left = top = 0.5
    left, top = left * (1 - across), top * (1 - down)
    return left, top, min(1, left + across), min(1, top + down)
