"""DARTS genotypes as plain data, in the dialects that published code uses."""

from collections.abc import Callable
from reprlib import repr as brief
from typing import Any

from ogl_ext.errors import InputError
from ogl_ext.spaces.graph import Edge, Genotype, Graph
from ogl_ext.spaces.plain_data import sketch

KINDS = ("normal", "reduce")
PRIMITIVES = (
    "none",
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
)
MAX_NODES = 32
_AUTODL_NAMES = {
    "dua_sepc_3x3": "sep_conv_3x3",
    "dua_sepc_5x5": "sep_conv_5x5",
    "dil_sepc_3x3": "dil_conv_3x3",
    "dil_sepc_5x5": "dil_conv_5x5",
}


def write_genotype(genotype: Genotype, pair: Callable[[Edge], Any]) -> dict[str, Any]:
    """A flat list of edges per cell, or a list per node if some node does not have two."""
    fields: dict[str, Any] = {}
    for kind, graph in zip(KINDS, genotype, strict=True):
        nodes = [[pair(edge) for edge in node] for node in graph.nodes]
        flat = all(len(node) == 2 for node in nodes)
        fields[kind] = [edge for node in nodes for edge in node] if flat else nodes
        fields[f"{kind}_concat"] = list(graph.outputs)
    return fields


def read_genotype(value: Any) -> Genotype:
    """Check and convert the fields of a genotype. Unknown fields are ignored."""
    if not isinstance(value, dict) or not all(kind in value for kind in KINDS):
        raise InputError(
            f"A darts architecture needs the fields 'normal' and 'reduce'; got {sketch(value)}."
        )
    return tuple(_read_graph(kind, value[kind], value.get(f"{kind}_concat")) for kind in KINDS)


def check_operation(name: Any, known: tuple[str, ...], where: str) -> str:
    """`name`, if it is one of `known`."""
    if name not in known:
        raise InputError(f"{where}: unknown operation {brief(name)}. Use {', '.join(known)}.")
    return name


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _read_graph(kind: str, entries: Any, concat: Any) -> Graph:
    groups = _group_by_node(kind, entries)
    if len(groups) > MAX_NODES:
        raise InputError(f"The {kind} cell has {len(groups)} nodes; the most is {MAX_NODES}.")
    nodes = tuple(
        tuple(_read_edge(entry, target, f"Node {target} of the {kind} cell") for entry in group)
        for target, group in enumerate(groups, 2)
    )
    states = range(2, 2 + len(nodes))
    if concat is None:
        concat = list(states)
    if not _is_list(concat) or any(type(i) is not int or i not in states for i in concat):
        raise InputError(
            f"{kind}_concat must list nodes from 2 to {states[-1]}; got {brief(concat)}."
        )
    if len(set(concat)) < len(concat):
        raise InputError(f"{kind}_concat names a node twice: {brief(concat)}. List each once.")
    return Graph(2, nodes, tuple(concat))


def _group_by_node(kind: str, entries: Any) -> list[Any]:
    if not _is_list(entries) or not all(map(_is_list, entries)):
        raise InputError(
            f"The {kind} cell must be a list of (operation, input) edges; got {sketch(entries)}."
        )
    if all(_is_list(entry[0]) for entry in entries):
        return list(entries)
    if all(_names_its_node(entry) for entry in entries):
        targets = sorted({target for _, target, _ in entries})
        if targets != list(range(2, 2 + len(targets))):
            raise InputError(
                f"The {kind} cell's edges feed the nodes {brief(targets)}."
                " Number the nodes from 2, with no gaps."
            )
        return [[(name, s) for name, t, s in entries if t == target] for target in targets]
    if len(entries) % 2:
        raise InputError(
            f"The {kind} cell has {len(entries)} edges. Give two for each node,"
            " or one list of edges per node."
        )
    return [entries[start : start + 2] for start in range(0, len(entries), 2)]


def _names_its_node(entry: Any) -> bool:
    """Whether `entry` is (operation, node, input), and not (operation, input, weight)."""
    return len(entry) == 3 and type(entry[1]) is type(entry[2]) is int and entry[1] >= 2


def _read_edge(entry: Any, target: int, where: str) -> Edge:
    weighted = _is_list(entry) and len(entry) == 3 and type(entry[2]) in (int, float)
    if not (weighted or (_is_list(entry) and len(entry) == 2)):
        raise InputError(f"{where}: {brief(entry)} is not an edge. Write (operation, input).")
    name = _AUTODL_NAMES.get(entry[0], entry[0]) if isinstance(entry[0], str) else entry[0]
    operation, source = check_operation(name, PRIMITIVES, where), entry[1]
    if type(source) is not int or not 0 <= source < target:
        raise InputError(
            f"{where}: {operation} has the input {brief(source)}. Use one from 0 to {target - 1}."
        )
    return Edge(operation, source)
