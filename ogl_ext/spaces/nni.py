"""The flat dictionaries in which NNI exports a DARTS or NAS-Bench-201 cell, in our own forms."""

import re
from collections.abc import Callable, Collection, Mapping
from reprlib import repr as brief
from typing import Any

from ogl_ext.errors import InputError
from ogl_ext.spaces.genotypes import KINDS, PRIMITIVES

# The first key of each form: NNI's DARTS space, its older DARTS example, and its NasBench201.
FIRST_KEYS = ("normal/op_2_0", "normal_n2_switch", "cell/0_1")
# The example's own names. It exports a name, a position in this order, or a mask over it.
_EXAMPLE_OPERATIONS = {re.sub(r"(?<=pool)_3x3|_", "", name): name for name in PRIMITIVES[1:]}


def from_nni(value: Any) -> Any:
    """`value` in the form that its space reads, or unchanged if NNI did not export it."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]  # as from export_top_models
    if isinstance(value, dict):
        for key, convert in zip(FIRST_KEYS, (_darts, _darts_example, _nb201), strict=True):
            if key in value:
                return convert(value)
    return value


def _darts(export: Mapping[str, Any]) -> dict[str, Any]:
    def edges(kind: str, node: int) -> list[list[Any]]:
        found: list[list[Any]] = []
        while len(found) < 2 or f"{kind}/op_{node}_{len(found)}" in export:
            name = _entry(export, f"{kind}/op_{node}_{len(found)}")
            source = _entry(export, f"{kind}/input_{node}_{len(found)}")
            listed = isinstance(source, list) and len(source) == 1
            found.append([name, source[0] if listed else source])
        return found

    return _cells(export, r"/(?:op|input)_(\d{1,2})_\d+", edges)


def _darts_example(export: Mapping[str, Any]) -> dict[str, Any]:
    def edges(kind: str, node: int) -> list[list[Any]]:
        keys = [f"{kind}_n{node}_p{source}" for source in range(node)]
        return [
            [_EXAMPLE_OPERATIONS[name], keys.index(key)]
            for key in _chosen(export, f"{kind}_n{node}_switch", keys)
            for name in _chosen(export, key, list(_EXAMPLE_OPERATIONS))
        ]

    return _cells(export, r"_n(\d{1,2})_\w+", edges)


def _nb201(export: Mapping[str, Any]) -> str:
    def edge(source: int, target: int) -> str:
        name = str(_entry(export, f"cell/{source}_{target}"))
        return f"{'nor_' * name.startswith('conv_')}{name}~{source}"

    nodes = ("|".join(edge(source, target) for source in range(target)) for target in (1, 2, 3))
    return "+".join(f"|{node}|" for node in nodes)


def _cells(keys: Collection[str], pattern: str, edges: Callable[[str, int], Any]) -> dict[str, Any]:
    """Each kind's edges, from node 2 to the last that a key of that kind and `pattern` names."""
    cells = {}
    for kind in KINDS:
        found = (int(match[1]) for key in keys if (match := re.fullmatch(kind + pattern, key)))
        cells[kind] = [edges(kind, node) for node in range(2, max(found, default=2) + 1)]
    return cells


def _entry(export: Mapping[str, Any], key: str) -> Any:
    if key not in export:
        raise InputError(f"NNI's export lacks {key!r}. Give the whole export.")
    return export[key]


def _chosen(export: Mapping[str, Any], key: str, names: list[str]) -> list[str]:
    value = _entry(export, key)
    items = value if isinstance(value, list) else [value]
    if len(items) == len(names) and all(type(item) is bool for item in items):
        items = [name for name, taken in zip(names, items, strict=True) if taken]
    chosen = [names[i] if type(i) is int and 0 <= i < len(names) else i for i in items]
    if not chosen or any(name not in names for name in chosen):
        raise InputError(
            f"In NNI's export, {key!r} is {brief(value)}. It must choose among {', '.join(names)}."
        )
    return chosen
