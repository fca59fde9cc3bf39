"""The candidate operations of the cell spaces, and the layers around them."""

import math
from collections.abc import Callable
from functools import partial

from torch import nn

from ogl_ext.layers import Chain, FactorizedReduce
from ogl_ext.spaces.base import Task

NONE = "none"
SKIP = "skip_connect"
# A stem halves the image until it has no more pixels than a square of this side.
LARGEST_MAP = 48


def conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, affine: bool = True
) -> list[nn.Module]:
    """A convolution and its batch norm."""
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs, affine=affine),
    ]


def relu_conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, affine: bool = True
) -> Chain:
    """ReLU, a convolution and its batch norm."""
    return Chain(nn.ReLU(), *conv_norm(inputs, outputs, kernel, stride, affine))


def stem_halvings(task: Task) -> int:
    """How often the stem halves the image: 0 up to 48×48, and 3 at 224×224."""
    return max(0, math.ceil(math.log2(math.sqrt(task.height * task.width) / LARGEST_MAP)))


def downsampling_stem(inputs: int, outputs: int, halvings: int) -> Chain:
    """One 3×3 convolution per halving (an unstrided one for none); the early ones half as wide."""
    layers: list[nn.Module] = []
    for _ in range(halvings - 1):
        narrow = max(1, outputs // 2)
        layers += [*conv_norm(inputs, narrow, 3, stride=2), nn.ReLU()]
        inputs = narrow
    return Chain(*layers, *conv_norm(inputs, outputs, 3, stride=2 if halvings else 1))


def _separable(
    channels: int, stride: int, affine: bool, kernel: int, dilation: int = 1
) -> list[nn.Module]:
    padding = dilation * (kernel // 2)
    depthwise = nn.Conv2d(
        channels, channels, kernel, stride, padding, dilation, groups=channels, bias=False
    )
    return [nn.ReLU(), depthwise, *conv_norm(channels, channels, 1, affine=affine)]


def _sep_conv(kernel: int, channels: int, stride: int, affine: bool) -> Chain:
    return Chain(
        *_separable(channels, stride, affine, kernel), *_separable(channels, 1, affine, kernel)
    )


def _dil_conv(kernel: int, channels: int, stride: int, affine: bool) -> Chain:
    return Chain(*_separable(channels, stride, affine, kernel, dilation=2))


def _nor_conv(kernel: int, channels: int, stride: int, affine: bool) -> Chain:
    return relu_conv_norm(channels, channels, kernel, stride, affine)


def _skip(channels: int, stride: int, affine: bool) -> nn.Module:
    return nn.Identity() if stride == 1 else FactorizedReduce(channels, channels, affine)


def _max_pool(channels: int, stride: int, affine: bool) -> Chain:
    return Chain(nn.MaxPool2d(3, stride, padding=1))


def _avg_pool(channels: int, stride: int, affine: bool) -> Chain:
    return Chain(nn.AvgPool2d(3, stride, padding=1, count_include_pad=False))


# name: builder(channels, stride, affine). "none" has no entry, since its edge is never built.
OPERATIONS: dict[str, Callable[[int, int, bool], nn.Module]] = {
    SKIP: _skip,
    "max_pool_3x3": _max_pool,
    "avg_pool_3x3": _avg_pool,
    "sep_conv_3x3": partial(_sep_conv, 3),
    "sep_conv_5x5": partial(_sep_conv, 5),
    "dil_conv_3x3": partial(_dil_conv, 3),
    "dil_conv_5x5": partial(_dil_conv, 5),
    "nor_conv_1x1": partial(_nor_conv, 1),
    "nor_conv_3x3": partial(_nor_conv, 3),
}
