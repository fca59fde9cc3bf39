"""The building blocks of every search space."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Branch(NamedTuple):
    """One summand of a node: `operation(states[source]) * scale`."""

    source: int
    operation: nn.Module
    scale: Tensor | None = None


class Cell(nn.Module):
    """A module whose forward pass is a small graph of summed branches."""

    native = True

    def run(
        self, inputs: Sequence[Tensor], nodes: Sequence[Sequence[Branch]], outputs: Sequence[int]
    ) -> Tensor:
        """Append each node's sum to `inputs`, and concatenate the states named by `outputs`."""
        states = list(inputs)
        for branches in nodes:
            terms = []
            for source, operation, scale in branches:
                term = operation(states[source])
                terms.append(term if scale is None else term * scale)
            states.append(sum(terms[1:], terms[0]))
        if len(outputs) == 1:
            return states[outputs[0]]
        return torch.cat([states[index] for index in outputs], dim=1)


class Chain(nn.Sequential):
    """An `nn.Sequential` of ReLU, convolution, pooling and batch-norm layers."""

    native = True


class Zero(nn.Module):
    """The absent operation, with the shape that a strided one gives."""

    def __init__(self, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x[:, :, :: self.stride, :: self.stride])


class FactorizedReduce(nn.Module):
    """Halves the map with two 1×1 convolutions, the second offset by one pixel."""

    native = True

    def __init__(self, in_channels: int, out_channels: int, affine: bool = True) -> None:
        super().__init__()
        half = out_channels // 2
        self.even = nn.Conv2d(in_channels, half, 1, stride=2, bias=False)
        self.odd = nn.Conv2d(in_channels, out_channels - half, 1, stride=2, bias=False)
        self.norm = nn.BatchNorm2d(out_channels, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.relu(x)
        # The padding keeps both halves the same size on odd maps.
        shifted = functional.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:]
        return self.norm(torch.cat([self.even(x), self.odd(shifted)], dim=1))


def set_backend(model: nn.Module, backend: str) -> None:
    """Make `model` use stock torch layers (`"torch"`), or native ones where they apply."""
    for module in model.modules():
        if isinstance(module, Cell | Chain | FactorizedReduce):
            module.native = backend != "torch"
