"""A cell as a value: which operation joins which states."""

from collections.abc import Iterator
from typing import NamedTuple

from ogl_ext.spaces.operations import NONE


class Edge(NamedTuple):
    """An operation applied to the state numbered `source`."""

    operation: str
    source: int


class Graph(NamedTuple):
    """States are numbered from the cell's inputs on. Each node is the sum of its edges."""

    inputs: int
    nodes: tuple[tuple[Edge, ...], ...]
    outputs: tuple[int, ...]

    def edges(self) -> Iterator[tuple[int, Edge]]:
        """Every edge, with the number of the state that it feeds."""
        for target, node in enumerate(self.nodes, self.inputs):
            for edge in node:
                yield target, edge

    def needed(self) -> set[int]:
        """The states that reach an output."""
        states = set(self.outputs)
        for target, edge in reversed(list(self.edges())):
            if target in states and edge.operation != NONE:
                states.add(edge.source)
        return states

    def live(self) -> Graph:
        """This graph without the edges that lie on no path from an input to an output."""
        needed, fed = self.needed(), set(range(self.inputs))
        nodes = []
        for target, node in enumerate(self.nodes, self.inputs):
            edges = tuple(edge for edge in node if edge.operation != NONE and edge.source in fed)
            if edges:
                fed.add(target)
            nodes.append(edges if target in needed else ())
        return self._replace(nodes=tuple(nodes))


# An architecture of a cell space: one graph per kind of cell.
Genotype = tuple[Graph, ...]


def edge_index(inputs: int, target: int, source: int) -> int:
    """An edge's place among all possible ones, ordered by target and then by source."""
    return sum(range(inputs, target)) + source
