"""The building blocks of every search space."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ogl_ext.layers import function
from ogl_ext.layers.graph import NO_TENSOR, Graph, Path, Unit
from ogl_ext.layers.matching import Builder, is_customised, is_plain
from ogl_ext.layers.workarounds import safe_input


class Branch(NamedTuple):
    """One summand of a node: `operation(states[source]) * scale`."""

    source: int
    operation: nn.Module
    scale: Tensor | None = None


# Takes a cell and the arguments of its `run`. Gives the output, or None to leave it to the cell.
CellRunner = Callable[..., Tensor | None]
_runner: CellRunner | None = None


@contextmanager
def running_cells_with(runner: CellRunner | None) -> Iterator[None]:
    global _runner
    earlier, _runner = _runner, runner
    try:
        yield
    finally:
        _runner = earlier


class Cell(nn.Module):
    """A module whose forward pass is a small graph of summed branches."""

    native = True

    def run(
        self, inputs: Sequence[Tensor], nodes: Sequence[Sequence[Branch]], outputs: Sequence[int]
    ) -> Tensor:
        """Append each node's sum to `inputs`, and concatenate the states named by `outputs`."""
        if _runner is not None and (output := _runner(self, inputs, nodes, outputs)) is not None:
            return output
        if self.native and function.applies(inputs):
            output = _run_cell(inputs, nodes, outputs)
            if output is not None:
                return output
        states = list(inputs)
        for branches in nodes:
            terms = []
            for source, operation, scale in branches:
                term = operation(_input_for(operation, states[source]))
                terms.append(term if scale is None else term * scale)
            states.append(sum(terms[1:], terms[0]))
        if len(outputs) == 1:
            return states[outputs[0]]
        return torch.cat([states[index] for index in outputs], dim=1)


class Chain(nn.Sequential):
    """An `nn.Sequential` that fuses runs of activation, convolution, pooling and batch norm."""

    native = True

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            for layer in self:
                x = layer(x)
            return x
        return self._fused(x)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if isinstance(index, slice):
            cast(Chain, part).native = self.native
        return part

    @torch.jit.unused
    def _fused(self, x: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            output, covered = None, 1
            if self.native and function.applies([x]):
                builder = Builder([x])
                units, covered = builder.leading_units(layers)
                output = run_units(builder, units) if units else None
            if output is None:
                x, covered = layers[0](_input_for(layers[0], x)), 1
            else:
                x = output
            del layers[:covered]
        return x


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
        if self.native and function.applies([x]):
            builder = Builder([x])
            unit = builder.factorized(self.even, self.odd, self.norm)
            output = run_units(builder, (unit,)) if unit else None
            if output is not None:
                return output
        x = safe_input(self, functional.relu(x))
        # The padding keeps both halves the same size on odd maps.
        shifted = functional.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:]
        return self.norm(torch.cat([self.even(x), self.odd(shifted)], dim=1))


def _input_for(operation: nn.Module, x: Tensor) -> Tensor:
    guards_itself = type(operation) in (Chain, FactorizedReduce)
    return x if guards_itself else safe_input(operation, x)


def run_units(builder: Builder, units: tuple[Unit, ...]) -> Tensor | None:
    return function.run(Graph(1, ((Path(0, NO_TENSOR, 0, units),),), (1,)), builder.tensors)


def _describe(builder: Builder, branch: Branch) -> Path | None:
    source, operation, scale = branch
    units: tuple[Unit, ...] = ()
    if scale is not None and not isinstance(scale, Tensor):
        return None
    if is_plain(operation, Zero):
        learned = scale is not None and scale.requires_grad
        return None if learned else Path(source, NO_TENSOR, operation.stride, ())
    if is_plain(operation, Chain) and operation.native:
        units, covered = builder.leading_units(list(operation))
        if covered < len(operation):
            return None
    elif is_plain(operation, FactorizedReduce) and operation.native:
        unit = builder.factorized(operation.even, operation.odd, operation.norm)
        if unit is None:
            return None
        units = (unit,)
    elif not is_plain(operation, nn.Identity):
        return None
    return Path(source, builder.index(scale), 0, units)


def _run_cell(
    inputs: Sequence[Tensor], nodes: Sequence[Sequence[Branch]], outputs: Sequence[int]
) -> Tensor | None:
    builder = Builder(inputs)
    described = []
    for branches in nodes:
        paths = tuple(path for branch in branches if (path := _describe(builder, branch)))
        if len(paths) < len(branches):
            return None
        described.append(paths)
    return function.run(Graph(len(inputs), tuple(described), tuple(outputs)), builder.tensors)


def in_native_layout(model: nn.Module, images: Tensor) -> Tensor:
    """`images` as channels-last if `model` runs natively, so that no layer has to convert them.

    Hooks are written for the layout that their author passed in, so a model with any keeps it.
    """
    if not function.applies([images]) or function.is_channels_last(images):
        return images
    if any(is_customised(layer) or not getattr(layer, "native", True) for layer in model.modules()):
        return images
    return images.to(memory_format=torch.channels_last)


def set_backend(model: nn.Module, backend: str) -> None:
    """Make `model` use stock torch layers (`"torch"`), or native ones where they apply."""
    for module in model.modules():
        if isinstance(module, Cell | Chain | FactorizedReduce):
            module.native = backend != "torch"
