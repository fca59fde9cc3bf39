"""Describes runs of torch layers in the terms of the native kernels.

A unit is an activation, one sliding window (a convolution, a depthwise and 1×1 pair, or a pool)
and an optional batch norm. Descriptions are made afresh for each call, so they never go stale.
The field order of the tuples is read by `csrc/bindings/cell_plan.cpp`.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, TypeGuard, TypeVar

from torch import Tensor, nn

NO_TENSOR = -1
Layer = TypeVar("Layer", bound=nn.Module)


class Kind(IntEnum):
    DENSE = 0
    FACTORIZED = 1
    DEPTHWISE = 2
    SEPARABLE = 3
    MAX_POOL = 4
    AVERAGE_POOL = 5


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    HARD_SWISH = 2
    RELU6 = 3


_ACTIVATIONS: dict[type, Activation] = {
    nn.ReLU: Activation.RELU,
    nn.Hardswish: Activation.HARD_SWISH,
    nn.ReLU6: Activation.RELU6,
}


class Norm(NamedTuple):
    weight: int
    bias: int
    running_mean: Tensor | None
    running_variance: Tensor | None
    batches_tracked: Tensor | None
    training: bool
    momentum: float | None
    epsilon: float


class Unit(NamedTuple):
    kind: Kind
    activation: Activation
    kernel: int
    stride: int
    dilation: int
    padding: int
    round_up: bool
    weights: tuple[int, ...]
    norm: Norm | None


class Path(NamedTuple):
    source: int
    scale: int
    zero_stride: int
    units: tuple[Unit, ...]


class Graph(NamedTuple):
    inputs: int
    nodes: tuple[tuple[Path, ...], ...]
    outputs: tuple[int, ...]


class _Window(NamedTuple):
    kind: Kind
    geometry: tuple[int, int, int, int]  # kernel, stride, dilation, padding
    round_up: bool = False


def is_customised(layer: nn.Module) -> bool:
    """Whether calling `layer` would do more than run the `forward` of its class."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
    )


def is_plain(layer: nn.Module | None, kind: type[Layer]) -> TypeGuard[Layer]:
    """Whether calling `layer` would do nothing but run the `forward` of `kind`."""
    return type(layer) is kind and not is_customised(layer)


def _geometry(*settings: int | Sequence[int] | str) -> tuple[int, int, int, int] | None:
    """Kernel, stride, dilation and padding, if the kernels take them."""
    sides = []
    for setting in settings:
        if isinstance(setting, int):
            sides.append(setting)
        elif isinstance(setting, (tuple, list)) and len(setting) == 2 and setting[0] == setting[1]:
            sides.append(setting[0])
        else:
            return None
    kernel, stride, dilation, padding = sides
    if kernel > 7 or stride > 2 or dilation > 2 or 2 * padding > (kernel - 1) * dilation + 1:
        return None
    return kernel, stride, dilation, padding


def _activation(layer: nn.Module | None) -> Activation:
    if layer is None or type(layer) not in _ACTIVATIONS or is_customised(layer):
        return Activation.NONE
    return _ACTIVATIONS[type(layer)]


def _window(layer: nn.Module | None) -> _Window | None:
    if is_plain(layer, nn.Conv2d):
        geometry = _geometry(layer.kernel_size, layer.stride, layer.dilation, layer.padding)
        if geometry is None or layer.bias is not None or layer.padding_mode != "zeros":
            return None
        if layer.groups == layer.in_channels == layer.out_channels and geometry[0] in (3, 5, 7):
            return _Window(Kind.DEPTHWISE, geometry)
        return _Window(Kind.DENSE, geometry) if layer.groups == 1 else None
    if is_plain(layer, nn.MaxPool2d) and not layer.return_indices:
        kind = Kind.MAX_POOL
        geometry = _geometry(layer.kernel_size, layer.stride, layer.dilation, layer.padding)
    elif is_plain(layer, nn.AvgPool2d) and layer.divisor_override is None:
        kind = Kind.AVERAGE_POOL
        geometry = _geometry(layer.kernel_size, layer.stride, 1, layer.padding)
        if geometry and geometry[3] and layer.count_include_pad:
            return None
    else:
        return None
    if geometry is None or geometry[0] not in (2, 3) or geometry[2] != 1:
        return None
    return None if layer.ceil_mode and geometry[3] else _Window(kind, geometry, layer.ceil_mode)


_POINTWISE = _Window(Kind.DENSE, (1, 1, 1, 0))
_STRIDED_POINTWISE = _Window(Kind.DENSE, (1, 2, 1, 0))


class Builder:
    """Collects the tensors that a graph names, beginning with its inputs."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tensors = list(inputs)

    def index(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return NO_TENSOR
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def leading_units(self, layers: Sequence[nn.Module]) -> tuple[tuple[Unit, ...], int]:
        """The units that `layers` begins with, and how many layers they cover."""
        units = []
        covered = 0
        ahead = [*layers, None]
        while covered < len(layers):
            activation = _activation(ahead[covered])
            # A leading in-place activation changes the caller's tensor, which only torch can do.
            if activation and covered == 0 and getattr(layers[0], "inplace", False):
                break
            first = covered + bool(activation)
            window = _window(ahead[first])
            if window is None:
                break
            kind, covered = window.kind, first + 1
            if kind is Kind.DEPTHWISE and _window(ahead[covered]) == _POINTWISE:
                kind, covered = Kind.SEPARABLE, covered + 1
            weights = self._weights(layers[first:covered])
            norm = self._norm(ahead[covered])
            covered += norm is not None
            units.append(Unit(kind, activation, *window.geometry, window.round_up, weights, norm))
        return tuple(units), covered

    def factorized(self, even: nn.Module, odd: nn.Module, norm: nn.Module) -> Unit | None:
        described = self._norm(norm)
        if described is None or not _window(even) == _window(odd) == _STRIDED_POINTWISE:
            return None
        weights = self._weights([even, odd])
        return Unit(Kind.FACTORIZED, Activation.RELU, 2, 2, 1, 0, True, weights, described)

    def _weights(self, layers: Sequence[nn.Module]) -> tuple[int, ...]:
        return tuple(self.index(layer.weight) for layer in layers if isinstance(layer, nn.Conv2d))

    def _norm(self, layer: nn.Module | None) -> Norm | None:
        if not is_plain(layer, nn.BatchNorm2d):
            return None
        # Like torch, a layer that has stopped tracking still uses its statistics in eval mode.
        used = layer.track_running_stats or not layer.training
        mean = layer.running_mean if used else None
        return Norm(
            self.index(layer.weight),
            self.index(layer.bias),
            mean,
            None if mean is None else layer.running_var,
            None if mean is None else layer.num_batches_tracked,
            layer.training,
            layer.momentum,
            layer.eps,
        )
