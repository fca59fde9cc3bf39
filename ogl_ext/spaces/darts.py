"""The DARTS space: a normal and a reduction cell, each of four nodes that take two edges."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ogl_ext.spaces.base import Cost, Size, Task, pick
from ogl_ext.spaces.cell_space import CellSpace
from ogl_ext.spaces.darts_network import DartsNetwork, darts_cost
from ogl_ext.spaces.genotypes import KINDS, PRIMITIVES, read_genotype, write_genotype
from ogl_ext.spaces.graph import Edge, Genotype
from ogl_ext.spaces.network import Network
from ogl_ext.spaces.operations import NONE, stem_halvings


def _by_source(edges: Sequence[Edge]) -> tuple[Edge, ...]:
    """One order for a node's edges, so that equal architectures are equal values."""
    return tuple(sorted(edges, key=lambda edge: (edge.source, edge.operation)))


class DartsSpace(CellSpace):
    """`Size.cells` counts all cells; those a third and two thirds of the way in are reductions."""

    name = "darts"
    kinds = KINDS
    operations = PRIMITIVES
    inputs = 2
    nodes = 4
    outputs = (2, 3, 4, 5)
    search_size = Size(cells=8, channels=16)
    network_size = Size(cells=20, channels=36)

    def __init__(self, valid_only: bool = False) -> None:
        super().__init__()
        self._valid_only = valid_only
        self._drawn = tuple(name for name in self.operations if name != NONE or not valid_only)

    def valid_only(self) -> DartsSpace:
        return DartsSpace(valid_only=True)

    def default_size(self, task: Task) -> Size:
        return Size(cells=14, channels=48) if stem_halvings(task) >= 3 else self.network_size

    def supernet(self, task: Task, size: Size) -> Network:
        graph = self.full_graph()
        return DartsNetwork((graph, graph), task, size, search=True)

    def network(
        self, architecture: Genotype, task: Task, size: Size, auxiliary: bool = False
    ) -> Network:
        return DartsNetwork(architecture, task, size, search=False, auxiliary=auxiliary)

    def cost(self, architecture: Genotype, task: Task, size: Size) -> Cost:
        return darts_cost(architecture, task, size)

    def smallest(self, key: Callable[[Genotype], Any]) -> Genotype:
        ends = ([[Edge(name, 0), Edge(name, 1)]] for name in ("max_pool_3x3", "sep_conv_5x5"))
        return min(((self.graph(node * self.nodes),) * 2 for node in ends), key=key)

    def sample(self, generator: torch.Generator) -> Genotype:
        """RandomNAS's rule: each node draws two distinct inputs, and an operation for each."""
        shape = (len(self.kinds), self.nodes, 4)
        cells = torch.rand(shape, generator=generator, dtype=torch.float64).tolist()
        return tuple(
            self.graph(list(map(self._node, self.targets, cell, strict=True))) for cell in cells
        )

    def _node(self, target: int, draws: list[float]) -> tuple[Edge, ...]:
        first = int(draws[0] * target)
        second = (first + 1 + int(draws[1] * (target - 1))) % target
        names = [self._drawn[int(draw * len(self._drawn))] for draw in draws[2:]]
        return _by_source([Edge(names[0], first), Edge(names[1], second)])

    def mutate(self, architecture: Genotype, generator: torch.Generator) -> Genotype:
        """Change one edge's operation, or move it to an input that its node does not use."""
        kind = pick(len(architecture), generator)
        graph = architecture[kind]
        index = pick(len(graph.nodes), generator)
        edges = list(graph.nodes[index])
        used = {edge.source for edge in edges}
        old = edges.pop(pick(len(edges), generator))
        options = [Edge(name, old.source) for name in self._drawn if name != old.operation]
        options += [Edge(old.operation, s) for s in range(self.inputs + index) if s not in used]
        node = _by_source([*edges, options[pick(len(options), generator)]])
        graph = graph._replace(nodes=(*graph.nodes[:index], node, *graph.nodes[index + 1 :]))
        return (*architecture[:kind], graph, *architecture[kind + 1 :])

    def exchange(self, architecture: Genotype, generator: torch.Generator) -> Genotype:
        """Two edges trade operations. Each node keeps its inputs."""
        names = [edge.operation for graph in architecture for _, edge in graph.edges()]
        first, second = (pick(len(names), generator) for _ in range(2))
        names[first], names[second] = names[second], names[first]
        traded = iter(names)

        def node(edges: Sequence[Edge]) -> tuple[Edge, ...]:
            return _by_source([Edge(next(traded), edge.source) for edge in edges])

        return tuple(graph._replace(nodes=tuple(map(node, graph.nodes))) for graph in architecture)

    def derive(self, logits: Sequence[torch.Tensor]) -> Genotype:
        """GDAS's rule: each node keeps its two likeliest (edge, operation) pairs, "none" aside.

        In a valid genotype, the two must be on different edges.
        """
        # Raw logits of different edges cannot be compared; their probabilities can.
        rows = iter(torch.stack(list(logits)).double().log_softmax(dim=1).tolist())

        def best_two(target: int) -> tuple[Edge, ...]:
            scores = {
                Edge(name, source): score
                for source in range(target)
                for name, score in zip(self.operations, next(rows), strict=True)
                if name != NONE
            }
            first, *rest = sorted(scores, key=scores.__getitem__, reverse=True)
            second = next(e for e in rest if e.source != first.source or not self._valid_only)
            return _by_source([first, second])

        return tuple(self.graph([best_two(target) for target in self.targets]) for _ in self.kinds)

    def to_json(self, architecture: Genotype) -> Any:
        return write_genotype(architecture, pair=list)

    def from_json(self, value: Any) -> Genotype:
        return read_genotype(value)

    def to_text(self, architecture: Genotype) -> str:
        fields = write_genotype(architecture, pair=tuple).items()
        return f"Genotype({', '.join(f'{name}={value!r}' for name, value in fields)})"
