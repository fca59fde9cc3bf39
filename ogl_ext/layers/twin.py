"""A described graph in plain torch, for the derivatives that the kernels do not have."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ogl_ext.layers.graph import NO_TENSOR, Activation, Graph, Kind, Norm, Path, Unit

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.RELU: functional.relu,
    Activation.HARD_SWISH: functional.hardswish,
    Activation.RELU6: functional.relu6,
    Activation.SILU: functional.silu,
    Activation.SIGMOID: torch.sigmoid,
    Activation.HARD_SIGMOID: functional.hardsigmoid,
}


def gradients(
    graph: Graph, tensors: Sequence[Tensor], wanted: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    """One gradient per tensor, which can be differentiated again if gradients are enabled."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views keep apart a tensor that is listed twice, or that was computed from another.
        own = [tensor.view_as(tensor) for tensor in tensors]
        output = _output(graph, own)
    if not output.requires_grad:
        return [None] * len(own)
    asked = [tensor for tensor, is_wanted in zip(own, wanted, strict=True) if is_wanted]
    found = iter(
        torch.autograd.grad(output, asked, upstream, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _output(graph: Graph, tensors: Sequence[Tensor]) -> Tensor:
    states = list(tensors[: graph.inputs])
    for paths in graph.nodes:
        terms = [_term(path, states[path.source], tensors) for path in paths]
        states.append(sum(terms[1:], terms[0]))
    return torch.cat([states[index] for index in graph.outputs], dim=1)


def _term(path: Path, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    if path.zero_stride:
        return torch.zeros_like(x[:, :, :: path.zero_stride, :: path.zero_stride])
    squeezed = x
    for unit in path.units:
        if unit.kind is Kind.EXCITE:
            x = squeezed * x
            continue
        if unit.activation:
            x = _ACTIVATIONS[unit.activation](x)
        if unit.kind is Kind.MEAN:
            squeezed, x = x, x.mean((2, 3), keepdim=True)
        elif unit.kind is not Kind.ACTIVATION:
            x = _window(unit, x, [tensors[index] for index in unit.weights])
        if unit.bias != NO_TENSOR:
            x = x + tensors[unit.bias][:, None, None]
        if unit.norm:
            x = _normalised(unit.norm, x, tensors)
    return x if path.scale == NO_TENSOR else x * tensors[path.scale]


def _window(unit: Unit, x: Tensor, weights: list[Tensor]) -> Tensor:
    kernel, stride, padding = unit.kernel, unit.stride, unit.padding
    if unit.kind is Kind.MAX_POOL:
        return functional.max_pool2d(x, kernel, stride, padding, ceil_mode=unit.round_up)
    if unit.kind is Kind.AVERAGE_POOL:
        return functional.avg_pool2d(x, kernel, stride, padding, unit.round_up, False)
    # Skipping pixels, instead of striding, avoids the fault that workarounds.py describes.
    if unit.kind is Kind.FACTORIZED:
        halves = x[:, :, ::2, ::2], functional.pad(x, (0, 1, 0, 1))[:, :, 1::2, 1::2]
        outputs = [functional.conv2d(*pair) for pair in zip(halves, weights, strict=True)]
        return torch.cat(outputs, dim=1)
    if unit.round_up:
        x = functional.pad(x, (0, 1, 0, 1))
    if kernel == 1:
        padded = functional.pad(x, [padding] * 4)
        return functional.conv2d(padded[:, :, ::stride, ::stride], weights[0])
    groups = 1 if unit.kind is Kind.DENSE else x.shape[1]
    x = functional.conv2d(x, weights[0], None, stride, padding, unit.dilation, groups)
    return functional.conv2d(x, weights[1]) if unit.kind is Kind.SEPARABLE else x


def _normalised(norm: Norm, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    weight, bias = (None if at == NO_TENSOR else tensors[at] for at in (norm.weight, norm.bias))
    of_batch = norm.training or norm.running_mean is None
    # The forward pass has already counted this batch.
    mean, variance = (None, None) if of_batch else (norm.running_mean, norm.running_variance)
    return functional.batch_norm(x, mean, variance, weight, bias, of_batch, eps=norm.epsilon)
