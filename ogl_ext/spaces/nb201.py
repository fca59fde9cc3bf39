"""The NAS-Bench-201 space: one cell of six edges, repeated in three stages."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from reprlib import repr as brief
from typing import Any, cast

import torch
from torch import Tensor, nn

from ogl_ext.errors import InputError
from ogl_ext.layers import Branch, Cell, Chain
from ogl_ext.spaces.base import Cost, Size, Task
from ogl_ext.spaces.cell_space import CellSpace
from ogl_ext.spaces.cost import Shape, halved, measure, operation_cost, total
from ogl_ext.spaces.genotypes import check_operation
from ogl_ext.spaces.graph import Edge, Genotype, Graph
from ogl_ext.spaces.graph_cell import GraphCell
from ogl_ext.spaces.network import DropPath, Network, Outputs
from ogl_ext.spaces.operations import (
    NONE,
    OPERATIONS,
    SKIP,
    downsampling_stem,
    relu_conv_norm,
    stem_halvings,
)
from ogl_ext.spaces.plain_data import sketch

STAGES = 3
FORM = "|op~0|+|op~0|op~1|+|op~0|op~1|op~2|"


class ResidualBlock(Cell):
    """The fixed block between stages, which halves the map and doubles the channels."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        outputs = 2 * inputs
        self.body = Chain(
            *relu_conv_norm(inputs, outputs, 3, stride=2), *relu_conv_norm(outputs, outputs, 3)
        )
        # Rounding up keeps the shortcut the size of the body on odd maps.
        self.shortcut = Chain(
            nn.AvgPool2d(2, ceil_mode=True), nn.Conv2d(inputs, outputs, 1, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.run([x], [[Branch(0, self.body), Branch(0, self.shortcut)]], [1])


def _cell(graph: Graph, channels: int, affine: bool) -> GraphCell:
    return GraphCell(graph, lambda edge: OPERATIONS[edge.operation](channels, 1, affine))


class Nb201Network(Network):
    """Holds the edges of `graph`. With `search`, it is a supernet that runs any part of them."""

    def __init__(self, graph: Graph, task: Task, size: Size, search: bool) -> None:
        super().__init__(None if search else (graph,))
        channels = size.channels
        self.stem = downsampling_stem(task.channels, channels, stem_halvings(task))
        self.cells = nn.ModuleList()
        for stage in range(STAGES):
            if stage:
                self.cells.append(ResidualBlock(channels))
                channels *= 2
            self.cells.extend(_cell(graph, channels, not search) for _ in range(size.cells))
        self.head = Chain(nn.BatchNorm2d(channels), nn.ReLU())
        self.classifier = nn.Linear(channels, task.classes)

    def embed(self, images: Tensor) -> tuple[Tensor, ...]:
        return (self._run_stem(self.stem, images),)

    def run(
        self,
        embedded: tuple[Tensor, ...],
        architecture: Hashable,
        gates: Tensor | None = None,
        drop_path: DropPath | None = None,
    ) -> Outputs:
        (graph,) = cast(Genotype, architecture)
        cell_gates = None if gates is None else gates.unbind()
        (x,) = embedded
        for cell in self.cells:
            x = cell([x], graph, cell_gates) if isinstance(cell, GraphCell) else cell(x)
        return Outputs(self.classifier(self.head(x).mean((2, 3))))

    def candidates(self) -> list[nn.Module]:
        cells = [cell for cell in self.cells if isinstance(cell, GraphCell)]
        return [operation for cell in cells for operation in cell.operations.values()]


def _stage_shape(task: Task, stage: int) -> Shape:
    return halved((task.height, task.width), stem_halvings(task) + stage)


@lru_cache(maxsize=64)
def _skeleton_cost(task: Task, channels: int) -> Cost:
    with torch.device("meta"):
        empty = Nb201Network(Graph(1, (), (0,)), task, Size(1, channels), search=False)
        return measure(empty, task.channels, task.height, task.width)


@lru_cache(maxsize=1024)
def _edge_cost(task: Task, size: Size, operation: str) -> Cost:
    params, madds = total(
        operation_cost(operation, size.channels * 2**stage, 1, _stage_shape(task, stage))
        for stage in range(STAGES)
    )
    return Cost(params * size.cells, madds * size.cells)


class Nb201Space(CellSpace):
    """`Size.cells` counts the cells in each of the three stages."""

    name = "nb201"
    kinds = ("cell",)
    operations = (NONE, SKIP, "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")
    inputs = 1
    nodes = 3
    outputs = (3,)
    search_size = network_size = Size(cells=5, channels=16)

    def supernet(self, task: Task, size: Size) -> Network:
        return Nb201Network(self.full_graph(), task, size, search=True)

    def network(
        self, architecture: Genotype, task: Task, size: Size, auxiliary: bool = False
    ) -> Network:
        return Nb201Network(architecture[0], task, size, search=False)

    def cost(self, architecture: Genotype, task: Task, size: Size) -> Cost:
        edges = (_edge_cost(task, size, edge.operation) for _, edge in architecture[0].edges())
        return total([_skeleton_cost(task, size.channels), *edges])

    def smallest(self, key: Callable[[Genotype], Any]) -> Genotype:
        ends = map(self.operations.index, ("avg_pool_3x3", "nor_conv_3x3"))
        return min((self.decode([choice] * len(self.decisions)) for choice in ends), key=key)

    def to_json(self, architecture: Genotype) -> Any:
        return self.to_text(architecture)

    def to_text(self, architecture: Genotype) -> str:
        nodes = ("|".join(f"{op}~{source}" for op, source in n) for n in architecture[0].nodes)
        return "+".join(f"|{node}|" for node in nodes)

    def from_json(self, value: Any) -> Genotype:
        groups = "".join(value.split()).split("+") if isinstance(value, str) else []
        if len(groups) != self.nodes:
            raise InputError(f"An nb201 architecture has the form {FORM}; got {sketch(value)}.")
        return (self.graph(list(map(self._read_node, self.targets, groups, strict=True))),)

    def _read_node(self, target: int, group: str) -> list[Edge]:
        where = f"Node {target} of the nb201 cell"
        sources = [str(source) for source in range(target)]
        edges = {}
        for entry in group.strip("|").split("|"):
            name, _, source = entry.partition("~")
            check_operation(name, self.operations, where)
            if source not in sources or source in edges:
                raise InputError(
                    f"{where}: {name} has the input {brief(source)}."
                    f" Use each from 0 to {target - 1} once, as in {FORM}."
                )
            edges[source] = Edge(name, int(source))
        if len(edges) < target:
            missing = min(set(sources) - set(edges))
            raise InputError(f"{where} has no edge from input {missing}. Write none~{missing}.")
        return [edges[source] for source in sources]
