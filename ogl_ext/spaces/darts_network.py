"""The DARTS network: its stem, cells and heads, and what they cost."""

from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ogl_ext.layers import Chain, FactorizedReduce
from ogl_ext.spaces.base import Cost, Size, Task
from ogl_ext.spaces.cost import Shape, halved, measure, operation_cost, total
from ogl_ext.spaces.graph import Edge, Genotype, Graph
from ogl_ext.spaces.graph_cell import GraphCell
from ogl_ext.spaces.network import DropPath, Network, Outputs
from ogl_ext.spaces.operations import (
    OPERATIONS,
    conv_norm,
    downsampling_stem,
    relu_conv_norm,
    stem_halvings,
)


class _Place(NamedTuple):
    """Where one cell sits in the network."""

    reduction: bool
    after_reduction: bool
    inputs: tuple[int, int]
    channels: int
    outputs: int
    input_shape: Shape
    output_shape: Shape


def _has_imagenet_stem(task: Task) -> bool:
    return stem_halvings(task) > 1


def _stems(task: Task, size: Size) -> list[Chain]:
    """The first cell's inputs are the first stem's output and the last one's."""
    halvings, width = stem_halvings(task), size.channels
    if _has_imagenet_stem(task):
        first = downsampling_stem(task.channels, width, halvings - 1)
        return [first, relu_conv_norm(width, width, 3, stride=2)]
    return [downsampling_stem(task.channels, 3 * width, halvings)]


def _places(task: Task, size: Size, concatenated: tuple[int, ...]) -> Iterator[_Place]:
    after_reduction = _has_imagenet_stem(task)
    channels = size.channels
    older = newer = channels if after_reduction else 3 * channels
    shape = halved((task.height, task.width), stem_halvings(task))
    for index in range(size.cells):
        reduction = index in (size.cells // 3, 2 * size.cells // 3)
        channels *= 2 if reduction else 1
        outputs, output_shape = channels * concatenated[reduction], halved(shape, reduction)
        yield _Place(
            reduction, after_reduction, (older, newer), channels, outputs, shape, output_shape
        )
        older, newer, shape, after_reduction = newer, outputs, output_shape, reduction


def _concatenated(genotype: Genotype) -> tuple[int, ...]:
    return tuple(len(graph.outputs) for graph in genotype)


def _preprocess(place: _Place, affine: bool) -> list[nn.Module]:
    older, newer = place.inputs
    return [
        FactorizedReduce(older, place.channels, affine)
        if place.after_reduction
        else relu_conv_norm(older, place.channels, 1, affine=affine),
        relu_conv_norm(newer, place.channels, 1, affine=affine),
    ]


def _stride(reduction: bool, source: int) -> int:
    return 2 if reduction and source < 2 else 1


def _cell(place: _Place, graph: Graph, search: bool) -> GraphCell:
    def build(edge: Edge) -> nn.Module:
        stride = _stride(place.reduction, edge.source)
        operation = OPERATIONS[edge.operation](place.channels, stride, not search)
        if search and "pool" in edge.operation:
            cast(Chain, operation).append(nn.BatchNorm2d(place.channels, affine=False))
        return operation

    return GraphCell(graph, build, _preprocess(place, not search), _stride(place.reduction, 0))


def _auxiliary_head(place: _Place, task: Task) -> nn.Module:
    # The published heads pool 8×8 (CIFAR) and 7×7 (ImageNet) maps to 2×2, and fit no others.
    stride = {(8, 8): 3, (7, 7): 2}.get(place.output_shape)
    pool = nn.AvgPool2d(5, stride) if stride else nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(
        nn.ReLU(),
        pool,
        Chain(*conv_norm(place.outputs, 128, 1)),
        nn.ReLU(),
        nn.Conv2d(128, 768, 2, bias=False),
        nn.Identity() if _has_imagenet_stem(task) else nn.BatchNorm2d(768),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(768, task.classes),
    )


class DartsNetwork(Network):
    """Holds the edges of `genotype`. With `search`, it is a supernet that runs any part of them."""

    def __init__(
        self, genotype: Genotype, task: Task, size: Size, search: bool, auxiliary: bool = False
    ) -> None:
        super().__init__(None if search else genotype)
        places = list(_places(task, size, _concatenated(genotype)))
        self.kinds = [int(place.reduction) for place in places]
        self.stems = nn.ModuleList(_stems(task, size))
        self.cells = nn.ModuleList(_cell(p, genotype[p.reduction], search) for p in places)
        self.classifier = nn.Linear(places[-1].outputs, task.classes)
        self.auxiliary_after = 2 * size.cells // 3
        self.auxiliary = _auxiliary_head(places[self.auxiliary_after], task) if auxiliary else None

    def embed(self, images: Tensor) -> tuple[Tensor, ...]:
        first = self._run_stem(self.stems[0], images)
        return first, (self.stems[1](first) if len(self.stems) > 1 else first)

    def run(
        self,
        embedded: tuple[Tensor, ...],
        architecture: Hashable,
        gates: Tensor | None = None,
        drop_path: DropPath | None = None,
    ) -> Outputs:
        genotype = cast(Genotype, architecture)
        cell_gates = [None, None] if gates is None else [row.unbind() for row in gates.chunk(2)]
        older, newer = embedded
        auxiliary = None
        for index, (cell, kind) in enumerate(zip(self.cells, self.kinds, strict=True)):
            older, newer = newer, cell((older, newer), genotype[kind], cell_gates[kind], drop_path)
            if self.auxiliary is not None and self.training and index == self.auxiliary_after:
                auxiliary = self.auxiliary(newer)
        return Outputs(self.classifier(newer.mean((2, 3))), auxiliary)

    def candidates(self) -> list[nn.Module]:
        return [op for cell in self.cells for op in cast(GraphCell, cell).operations.values()]

    def remove_pool_norms(self) -> None:
        """The stand-alone network has none, and they make pools score better than they train."""
        for operation in self.candidates():
            if isinstance(operation, Chain) and isinstance(
                operation[0], nn.MaxPool2d | nn.AvgPool2d
            ):
                del operation[1:]


@lru_cache(maxsize=64)
def _skeleton_cost(task: Task, size: Size, concatenated: tuple[int, ...]) -> Cost:
    places = list(_places(task, size, concatenated))
    with torch.device("meta"):
        stem = nn.Sequential(*_stems(task, size))
        costs = [measure(stem, task.channels, task.height, task.width)]
        for place in places:
            # After a reduction, the older input has twice the side.
            scales = 1 + place.after_reduction, 1
            for op, inputs, scale in zip(
                _preprocess(place, True), place.inputs, scales, strict=True
            ):
                costs.append(measure(op, inputs, *(scale * side for side in place.input_shape)))
        costs.append(measure(nn.Linear(places[-1].outputs, task.classes), places[-1].outputs))
    return total(costs)


@lru_cache(maxsize=4096)
def _edge_cost(task: Task, size: Size, reduction: bool, edge: Edge) -> Cost:
    """One edge's cost, summed over all cells of its kind."""
    stride = _stride(reduction, edge.source)

    def maps(place: _Place) -> Shape:
        return place.input_shape if stride == 2 else place.output_shape

    return total(
        operation_cost(edge.operation, place.channels, stride, maps(place))
        for place in _places(task, size, (1, 1))
        if place.reduction == reduction
    )


def darts_cost(genotype: Genotype, task: Task, size: Size) -> Cost:
    """The cost of the stand-alone network, without building it."""
    edges = (
        _edge_cost(task, size, bool(kind), edge)
        for kind, graph in enumerate(genotype)
        for _, edge in graph.edges()
    )
    return total([_skeleton_cost(task, size, _concatenated(genotype)), *edges])
