"""Keeps stock layers away from a fault in torch.

On a CPU, torch 2.14's backward pass of a strided 1×1 convolution corrupts the heap when it runs
channels-last and its input is narrower than a vector (oneDNN's issue 6035). It runs channels-last
if its input or its weight has those strides, as our batches do.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

_WIDEST_VECTOR = 16


def _is_exposed(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        return False
    # A transposed convolution runs as the ordinary one from its output to its input.
    channels = layer.out_channels if layer.transposed else layer.in_channels
    is_strided_pointwise = layer.kernel_size == (1, 1) and layer.stride != (1, 1)
    return is_strided_pointwise and channels // layer.groups < _WIDEST_VECTOR


def _give_usual_strides(layer: nn.Module) -> None:
    """A 1×1 weight has the same memory in both layouts, so this moves nothing."""
    weight = layer._parameters.get("weight")
    if type(weight) is nn.Parameter and weight.is_contiguous() and weight.stride()[2:] != (1, 1):
        weight.data = weight.data.flatten().view(weight.shape)


def safe_input(operation: nn.Module, x: Any) -> Any:
    """`x` in a layout that `operation`, and every layer in it, can take."""
    if isinstance(x, Tensor) and not x.is_cpu:
        return x
    exposed = [layer for layer in operation.modules() if _is_exposed(layer)]
    if not exposed or not isinstance(x, Tensor | Proxy):
        return x
    for layer in exposed:
        _give_usual_strides(layer)
    # Unlike `contiguous`, this also changes the strides of a single channel.
    return x.to(memory_format=torch.contiguous_format)


def guard_convolutions(model: nn.Module) -> None:
    """Apply `safe_input` wherever a model that is not ours needs it."""
    for layer in filter(_is_exposed, model.modules()):
        layer.register_forward_pre_hook(_before_forward)


def _before_forward(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(safe_input(layer, x) for x in inputs)
