"""The module that runs a cell's graph, in a supernet or a stand-alone network."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor, nn

from ogl_ext.layers import Branch, Cell, Zero
from ogl_ext.spaces.graph import Edge, Graph, edge_index
from ogl_ext.spaces.network import DropPath
from ogl_ext.spaces.operations import NONE


class _Step(NamedTuple):
    key: str
    source: int
    decision: int


def _keyed_edges(graph: Graph) -> Iterator[tuple[str, int, Edge]]:
    seen: Counter[str] = Counter()
    for target, edge in graph.edges():
        if edge.operation != NONE:
            key = f"{edge.source}_{target}_{edge.operation}"
            seen[key] += 1
            # A genotype may repeat an edge, and each copy has its own weights.
            yield (key if seen[key] == 1 else f"{key}_{seen[key]}"), target, edge


@lru_cache(maxsize=256)
def _schedule(graph: Graph, prune: bool) -> dict[int, list[_Step]]:
    """The steps that make each state; with `prune`, only states that reach an output."""
    states = sorted(graph.needed()) if prune else range(graph.inputs + len(graph.nodes))
    steps: dict[int, list[_Step]] = {state: [] for state in states}
    for key, target, edge in _keyed_edges(graph):
        if target in steps:
            decision = edge_index(graph.inputs, target, edge.source)
            steps[target].append(_Step(key, edge.source, decision))
    if any(state >= graph.inputs and not steps[state] for state in steps):
        # An empty node is zero, and takes its shape from the last input.
        steps = dict(sorted({graph.inputs - 1: [], **steps}.items()))
    return steps


class GraphCell(Cell):
    """Holds an operation for each edge of `graph`, and runs any graph made of those edges.

    Its own graph runs whole, so a stand-alone network does the work that its cost states. Any
    other is a path through a supernet, where nodes that reach no output stay idle.
    """

    def __init__(
        self,
        graph: Graph,
        build: Callable[[Edge], nn.Module],
        preprocess: Sequence[nn.Module] = (),
        stride: int = 1,
    ) -> None:
        super().__init__()
        self.preprocess = nn.ModuleList(preprocess)
        self.operations = nn.ModuleDict({key: build(edge) for key, _, edge in _keyed_edges(graph)})
        self.zero = Zero(stride)
        self.graph = graph

    def forward(
        self,
        inputs: Sequence[Tensor],
        graph: Graph,
        gates: Sequence[Tensor] | None = None,
        drop_path: DropPath | None = None,
    ) -> Tensor:
        schedule = _schedule(graph, graph != self.graph)
        count = sum(map(len, schedule.values()))
        masks = iter(drop_path.masks(count, inputs[-1])) if drop_path else None
        nodes: list[list[Branch]] = []
        place: dict[int, int] = {}
        for state, steps in schedule.items():
            if state >= graph.inputs:
                branches = [self._branch(step, place[step.source], gates, masks) for step in steps]
                nodes.append(branches or [Branch(place[graph.inputs - 1], self.zero)])
            elif self.preprocess:
                nodes.append([Branch(state, self.preprocess[state])])
            else:
                place[state] = state
                continue
            place[state] = len(inputs) + len(nodes) - 1
        return self.run(inputs, nodes, [place[state] for state in graph.outputs])

    def _branch(
        self,
        step: _Step,
        source: int,
        gates: Sequence[Tensor] | None,
        masks: Iterator[Tensor] | None,
    ) -> Branch:
        key = step.key if step.key in self.operations else step.key.rpartition("_")[0]
        if key not in self.operations:
            raise ValueError(f"This network has no edge {step.key}.")
        operation = self.operations[key]
        scale = None if gates is None else gates[step.decision]
        if masks is not None and not isinstance(operation, nn.Identity):
            scale = next(masks) if scale is None else scale * next(masks)
        return Branch(source, operation, scale)
