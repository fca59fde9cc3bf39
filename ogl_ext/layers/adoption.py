"""Gives the native layers to a model that was written without them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ogl_ext.layers import function
from ogl_ext.layers.graph import Unit
from ogl_ext.layers.matching import Builder, is_customised, is_plain
from ogl_ext.layers.modules import Chain, FactorizedReduce, run_units

# Like the kernels, these keep their input for the backward pass. After any other layer, the model
# may still change that input in place.
_FIRST_LAYERS = nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d
_CALLING = "forward", "__call__", "_call_impl", "__iter__"


class AdoptedSequential(Chain):
    """What a plain `nn.Sequential` becomes. It also fuses across the sequences inside it."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._fused(input)
        x = input
        for layer in self:
            x = layer(x)
        return x

    @torch.jit.unused
    def _fused(self, x: Tensor) -> Tensor:
        if not (self.native and function.applies([x])):
            return nn.Sequential.forward(self, x)
        layers = list(_flattened(self))
        while layers:
            builder = Builder([x])
            units, covered = _leading_units(builder, layers)
            output = None
            if units and function.applies([x]):
                if _only_we_would_keep(x, layers[0], builder.tensors):
                    builder.tensors[0] = x.clone()
                output = run_units(builder, units)
            x, covered = (layers[0](x), 1) if output is None else (output, covered)
            del layers[:covered]
        return x

    def _get_name(self) -> str:
        return "Sequential"


def _only_we_would_keep(x: Tensor, first: nn.Module, tensors: list[Tensor]) -> bool:
    """Torch keeps no input of a frozen layer, so the model is free to change it in place."""
    if x.requires_grad or not torch.is_grad_enabled():
        return False
    is_frozen = not any(weight.requires_grad for weight in first.parameters())
    return is_frozen and any(tensor.requires_grad for tensor in tensors)


def _only_groups(layer: nn.Module) -> bool:
    """Whether calling `layer` does nothing but call its children in turn."""
    kind = type(layer)
    as_torch = isinstance(layer, nn.Sequential) and all(
        getattr(kind, name) is getattr(nn.Sequential, name) for name in _CALLING
    )
    return (as_torch or kind is AdoptedSequential) and not is_customised(layer)


def _flattened(sequence: Any) -> Iterator[nn.Module]:
    for layer in sequence:
        if _only_groups(layer):
            yield from _flattened(layer)
        elif not is_plain(layer, nn.Identity):
            yield layer


def _leading_units(builder: Builder, layers: list[nn.Module]) -> tuple[tuple[Unit, ...], int]:
    return builder.leading_units(layers) if type(layers[0]) in _FIRST_LAYERS else ((), 0)


def _matched_layers(sequence: nn.Sequential) -> Iterator[nn.Module]:
    is_adopted = type(sequence) in (nn.Sequential, AdoptedSequential)
    layers = list(_flattened(sequence) if is_adopted else sequence)
    leading_units = _leading_units if is_adopted else Builder.leading_units
    while layers:
        _, covered = leading_units(Builder([]), layers)
        for layer in layers[:covered]:
            yield from layer.modules()
        del layers[: covered or 1]


def adopt(model: nn.Module) -> None:
    """Make each plain `nn.Sequential` in `model` fuse the layers that match."""
    for module in model.modules():
        if type(module) is nn.Sequential and any(True for _ in _matched_layers(module)):
            module.__class__ = AdoptedSequential


def count_convolutions(model: nn.Module) -> tuple[int, int]:
    """How many of an adopted model's convolutions match, and how many it has."""
    matched: set[nn.Module] = set()
    for module in model.modules():
        if isinstance(module, Chain):
            matched.update(_matched_layers(module))
        elif type(module) is FactorizedReduce:
            matched.update(module.modules())
    convolutions = {each for each in model.modules() if isinstance(each, nn.modules.conv._ConvNd)}
    return len(convolutions & matched), len(convolutions)
