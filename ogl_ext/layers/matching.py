"""Recognises the runs of torch layers that the native kernels can take.

Descriptions are made afresh for each call, so they never go stale.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn

from ogl_ext.layers.excite import gate_layers
from ogl_ext.layers.graph import NO_TENSOR, Activation, Kind, Norm, Unit

Geometry = tuple[int, int, int, int]  # kernel, stride, dilation, padding

_ACTIVATIONS: dict[type, Activation] = {
    nn.ReLU: Activation.RELU,
    nn.Hardswish: Activation.HARD_SWISH,
    nn.ReLU6: Activation.RELU6,
    nn.SiLU: Activation.SILU,
    nn.Sigmoid: Activation.SIGMOID,
    nn.Hardsigmoid: Activation.HARD_SIGMOID,
}


class _Window(NamedTuple):
    kind: Kind
    geometry: Geometry
    round_up: bool = False


_POINTWISE = _Window(Kind.DENSE, (1, 1, 1, 0))
_STRIDED_POINTWISE = _Window(Kind.DENSE, (1, 2, 1, 0))


def is_customised(layer: nn.Module) -> bool:
    """Whether calling `layer` would do more than run the `forward` of its class."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
    )


def is_plain[Layer: nn.Module](layer: nn.Module | None, kind: type[Layer]) -> TypeGuard[Layer]:
    """Whether calling `layer` would do nothing but run the `forward` of `kind`."""
    return type(layer) is kind and not is_customised(layer)


def _geometry(*settings: int | Sequence[int] | str) -> Geometry | None:
    """None if the kernels do not take it."""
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


def _convolution(layer: nn.Conv2d) -> _Window | None:
    padding: Any = 0 if layer.padding == "valid" else layer.padding
    if padding == "same" and (reach := (layer.kernel_size[0] - 1) * layer.dilation[0]) % 2 == 0:
        padding = reach // 2
    geometry = _geometry(layer.kernel_size, layer.stride, layer.dilation, padding)
    if geometry is None or layer.padding_mode != "zeros":
        return None
    if layer.groups == layer.in_channels == layer.out_channels and geometry[0] in (3, 5, 7):
        return _Window(Kind.DEPTHWISE, geometry)
    return _Window(Kind.DENSE, geometry) if layer.groups == 1 else None


def _padded(padding: nn.ZeroPad2d, layer: nn.Module | None) -> _Window | None:
    """Explicit padding before a convolution. TensorFlow's has one pixel more on the far side."""
    window = _convolution(layer) if is_plain(layer, nn.Conv2d) else None
    if window is None or padding.value != 0 or padding.padding[:2] != padding.padding[2:]:
        return None
    (kernel, stride, dilation, own), (near, far) = window.geometry, padding.padding[:2]
    uneven = stride == 2 and far == near + 1
    fits = own == 0 and near >= 0 and near + far <= (kernel - 1) * dilation - uneven
    if not fits or not (near == far or uneven):
        return None
    return _Window(window.kind, (kernel, stride, dilation, near), uneven)


def _window(layer: nn.Module | None) -> _Window | None:
    if is_plain(layer, nn.Conv2d):
        return _convolution(layer)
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


def _is_global_mean(layer: nn.Module | None) -> bool:
    return is_plain(layer, nn.AdaptiveAvgPool2d) and layer.output_size in (1, (1, 1))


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
        units: list[Unit] = []
        covered = 0
        ahead = [*layers, None, None]
        while covered < len(layers):
            activation = _activation(ahead[covered])
            # A leading in-place activation changes the caller's tensor, which only torch can do.
            if activation and covered == 0 and getattr(layers[0], "inplace", False):
                break
            first = covered + bool(activation)
            found, count = self._units_at(activation, ahead[first : first + 4])
            if not found and activation and units:
                found = [Unit(Kind.ACTIVATION, activation)]
            if not found:
                break
            units += found
            covered = first + count
        return tuple(units), covered

    def factorized(self, even: nn.Module, odd: nn.Module, norm: nn.Module) -> Unit | None:
        described = self._norm(norm)
        if described is None or not _window(even) == _window(odd) == _STRIDED_POINTWISE:
            return None
        if even.bias is not None or odd.bias is not None:
            return None
        weights = self._weights([even, odd])
        return Unit(Kind.FACTORIZED, Activation.RELU, 2, 2, 1, 0, True, weights, described)

    def _units_at(self, activation: Activation, layers: Sequence[Any]) -> tuple[list[Unit], int]:
        """What the first of `layers` becomes, and how many of them that covers."""
        first = layers[0]
        start = int(is_plain(first, nn.ZeroPad2d))
        window = _padded(first, layers[1]) if start else _window(first)
        if window is None:
            if _is_global_mean(first):
                return [Unit(Kind.MEAN, activation)], 1
            units = self._excitation(activation, first)
            return units, len(units) > 0
        kind, end = window.kind, start + 1
        separable = kind is Kind.DEPTHWISE and layers[start].bias is None
        if separable and _window(layers[end]) == _POINTWISE:
            kind, end = Kind.SEPARABLE, end + 1
        weights = self._weights(layers[start:end])
        bias = self.index(layers[end - 1].bias) if weights else NO_TENSOR
        norm = self._norm(layers[end])
        unit = Unit(kind, activation, *window.geometry, window.round_up, weights, norm, bias)
        return [unit], end + (norm is not None)

    def _excitation(self, activation: Activation, layer: nn.Module | None) -> list[Unit]:
        if layer is None or (parts := gate_layers(layer)) is None:
            return []
        reduce, inner, expand, gate = parts
        if any(map(is_customised, layer.modules())) or not (
            _activation(inner) and _activation(gate)
        ):
            return []
        if not all(
            type(each) is nn.Linear or _window(each) == _POINTWISE for each in (reduce, expand)
        ):
            return []

        def dense(before: Activation, linear: Any) -> Unit:
            weight = linear.weight[:, :, None, None] if type(linear) is nn.Linear else linear.weight
            return Unit(
                Kind.DENSE, before, weights=(self.index(weight),), bias=self.index(linear.bias)
            )

        return [
            Unit(Kind.MEAN, activation),
            dense(Activation.NONE, reduce),
            dense(_activation(inner), expand),
            Unit(Kind.ACTIVATION, _activation(gate)),
            Unit(Kind.EXCITE, activation),
        ]

    def _weights(self, layers: Iterable[nn.Module]) -> tuple[int, ...]:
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
