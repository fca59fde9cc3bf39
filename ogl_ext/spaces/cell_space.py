"""What the spaces made of repeated cells have in common."""

from collections import Counter
from collections.abc import Sequence

from ogl_ext.spaces.base import Decision, Space, Task
from ogl_ext.spaces.graph import Edge, Genotype, Graph, edge_index
from ogl_ext.spaces.operations import NONE, SKIP, stem_halvings


class CellSpace(Space[Genotype]):
    """One decision per possible edge of each kind of cell; an absent edge counts as "none"."""

    kinds: tuple[str, ...]
    operations: tuple[str, ...]
    inputs: int
    nodes: int
    outputs: tuple[int, ...]

    def __init__(self) -> None:
        self.targets = range(self.inputs, self.inputs + self.nodes)
        self.edges_per_cell = sum(self.targets)
        self.decisions = tuple(
            Decision(f"{kind} {source}-{target}", self.operations)
            for kind in self.kinds
            for target in self.targets
            for source in range(target)
        )

    def stem_halvings(self, task: Task) -> int:
        return stem_halvings(task)

    def encode(self, architecture: Genotype) -> tuple[int, ...]:
        choices = [self.operations.index(NONE)] * len(self.decisions)
        for kind, graph in enumerate(architecture):
            for target, (operation, source) in graph.edges():
                index = kind * self.edges_per_cell + edge_index(self.inputs, target, source)
                choices[index] = self.operations.index(operation)
        return tuple(choices)

    def decode(self, choices: Sequence[int]) -> Genotype:
        names = (self.operations[choice] for choice in choices)
        return tuple(
            self.graph([[Edge(next(names), s) for s in range(target)] for target in self.targets])
            for _ in self.kinds
        )

    def graph(self, nodes: Sequence[Sequence[Edge]]) -> Graph:
        """A cell of this space with the given edges."""
        return Graph(self.inputs, tuple(map(tuple, nodes)), self.outputs)

    def full_graph(self) -> Graph:
        """A supernet's cell, with every operation on every possible edge."""
        return self.graph(
            [[Edge(name, s) for s in range(t) for name in self.operations] for t in self.targets]
        )

    def split(self, architecture: Genotype) -> Sequence[Graph]:
        return architecture

    def join(self, parts: Sequence[Graph]) -> Genotype:
        return tuple(parts)

    def distance(self, first: Graph, second: Graph) -> float:
        edges, others = Counter(first.edges()), Counter(second.edges())
        return 1 - (edges & others).total() / max(edges.total(), others.total())

    def live(self, architecture: Genotype) -> Genotype:
        return tuple(graph.live() for graph in architecture)

    def skips(self, architecture: Genotype) -> int:
        return sum(edge.operation == SKIP for _, edge in architecture[0].edges())

    def collapse_warning(self, architecture: Genotype) -> str | None:
        skips, edges = self.skips(architecture), sum(map(len, architecture[0].nodes))
        if 2 * skips < edges:
            return None
        return (
            f"{skips} of the cell's {edges} edges are skip connections, which short searches"
            " favour and which often retrain badly. Search for longer, or give a --max-skips"
            f" below {skips}."
        )
