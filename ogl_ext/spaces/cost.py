"""Counting parameters and multiply-adds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ogl_ext.spaces.base import Cost
from ogl_ext.spaces.operations import NONE, OPERATIONS

Shape = tuple[int, int]

_ATEN = torch.ops.aten
# Products that torch's counter has no formula for. It passes shapes, and counts 2 per multiply-add.
_FURTHER_FLOPS: dict[Any, Callable[..., int]] = {
    _ATEN.dot: lambda first, *_, **__: 2 * prod(first),
    _ATEN.mv: lambda matrix, *_, **__: 2 * prod(matrix),
    _ATEN.addmv: lambda _bias, matrix, *_, **__: 2 * prod(matrix),
    _ATEN.addbmm: lambda _bias, first, second, **__: 2 * prod(first) * second[-1],
    _ATEN._trilinear: lambda rows, weight, *_, **__: 2 * rows[0] * prod(weight),  # nn.Bilinear
}


def halved(shape: Shape, times: int = 1) -> Shape:
    """A map's shape after `times` layers of stride 2."""
    return -(-shape[0] // 2**times), -(-shape[1] // 2**times)


def total(costs: Iterable[Cost]) -> Cost:
    """The sum of some costs."""
    params, madds = zip(Cost(0, 0), *costs, strict=True)
    return Cost(sum(params), sum(madds))


def count_params(module: nn.Module) -> int:
    """The number of values in the parameters, frozen or not. Tied ones count once."""
    return sum(parameter.numel() for parameter in module.parameters())


@contextmanager
def counting_madds(model: nn.Module) -> Iterator[Callable[[], int]]:
    """Gives a function that tells the multiply-adds so far. The model is left in eval mode."""
    model.eval()
    with ExitStack() as stack:
        # The counter's module hooks fail on a view of a trainable weight that has no gradient.
        for weight in model.parameters():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        # Fused attention and LSTM kernels would hide their products from it.
        attention, onednn = torch.backends.mha, torch.backends.mkldnn
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(setattr, onednn, "enabled", onednn.enabled)
        onednn.enabled = False  # type: ignore[assignment]
        stack.enter_context(torch.no_grad())
        counter = stack.enter_context(FlopCounterMode(display=False, custom_mapping=_FURTHER_FLOPS))
        yield lambda: counter.get_total_flops() // 2


def measure(block: nn.Module, *shape: int) -> Cost:
    """The cost of running `block` on one input of this shape, on the current default device."""
    with counting_madds(block) as madds:
        block(torch.zeros(1, *shape))
        return Cost(count_params(block), madds())


@lru_cache(maxsize=4096)
def operation_cost(name: str, channels: int, stride: int, shape: Shape) -> Cost:
    """The cost of one candidate operation in a stand-alone network, on maps of this shape."""
    if name == NONE:
        return Cost(0, 0)
    # The meta device allocates nothing and leaves the random state alone.
    with torch.device("meta"):
        return measure(OPERATIONS[name](channels, stride, True), channels, *shape)
