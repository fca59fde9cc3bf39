"""Counting parameters and multiply-adds."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from functools import lru_cache
from typing import cast

import torch
from torch import Tensor, nn

from ogl_ext.errors import InputError
from ogl_ext.spaces.base import Cost, Task
from ogl_ext.spaces.operations import NONE, OPERATIONS

Shape = tuple[int, int]


def halved(shape: Shape, times: int = 1) -> Shape:
    """A map's shape after `times` layers of stride 2."""
    return -(-shape[0] // 2**times), -(-shape[1] // 2**times)


def total(costs: Iterable[Cost]) -> Cost:
    """The sum of some costs."""
    params = madds = 0
    for cost in costs:
        params += cost.params
        madds += cost.madds
    return Cost(params, madds)


def count_params(module: nn.Module) -> int:
    """The number of trainable values."""
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def block_cost(block: nn.Module, output: Shape) -> Cost:
    """The cost of a block whose convolutions all write maps of the shape `output`."""
    madds = 0
    for layer in block.modules():
        if isinstance(layer, nn.Conv2d):
            madds += layer.weight.numel() * output[0] * output[1]
        elif isinstance(layer, nn.Linear):
            madds += layer.weight.numel()
    return Cost(count_params(block), madds)


def stem_cost(layers: Iterable[nn.Module], shape: Shape) -> Cost:
    """The cost of a row of layers, of which any convolution may halve the map."""
    costs = []
    for layer in layers:
        if isinstance(layer, nn.Conv2d) and layer.stride[0] == 2:
            shape = halved(shape)
        costs.append(block_cost(layer, shape))
    return total(costs)


@lru_cache(maxsize=4096)
def operation_cost(name: str, channels: int, stride: int, output: Shape) -> Cost:
    """The cost of one candidate operation in a stand-alone network."""
    if name == NONE:
        return Cost(0, 0)
    # The meta device allocates nothing and leaves the random state alone.
    with torch.device("meta"):
        return block_cost(OPERATIONS[name](channels, stride, True), output)


def layer_madds(model: nn.Module, task: Task) -> Counter[nn.Module]:
    """Each convolution's and linear layer's multiply-adds, from running a CPU model on one image.

    The model is left in eval mode.
    """
    madds: Counter[nn.Module] = Counter()

    def count(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        positions = inputs[0] if isinstance(layer, nn.ConvTranspose2d) else output
        madds[layer] += positions.numel() * cast(Tensor, layer.weight)[0].numel()

    counted = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear)
    with ExitStack() as hooks, torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, counted):
                hooks.enter_context(layer.register_forward_hook(count))
        logits = model.eval()(torch.zeros(1, task.channels, task.height, task.width))
    if logits.shape != (1, task.classes):
        raise InputError(
            f"The model gives the shape {tuple(logits.shape)} for one image."
            f" Make it return logits of the shape (1, {task.classes})."
        )
    return madds
