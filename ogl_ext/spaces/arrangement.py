"""Placing a directed graph in columns, from left to right, with few crossings."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from random import Random
from statistics import fmean

Link = tuple[Hashable, Hashable]
ATTEMPTS = 12
SWEEPS = 8


def arrange(
    columns: Sequence[Sequence[Hashable]], links: Sequence[Link], heights: Mapping[Hashable, float]
) -> dict[Hashable, float]:
    """The vertical centre of each item, with the top edge at 0. Links join adjacent columns."""
    neighbours: dict[Hashable, list[Hashable]] = {item: [] for item in heights}
    for left, right in links:
        neighbours[left].append(right)
        neighbours[right].append(left)
    column_of = {item: index for index, column in enumerate(columns) for item in column}
    shuffler = Random(0)

    def attempt(shuffled: bool) -> dict[Hashable, float]:
        y: dict[Hashable, float] = {}
        for index, column in enumerate(columns):
            wanted = {item: shuffler.random() if shuffled and index else 0.0 for item in column}
            y |= _stack(wanted, heights, reorder=True)
        for sweep in range(SWEEPS):
            # Early sweeps follow one side and so undo crossings; late ones straighten the lines.
            side = (-1, 1)[sweep % 2] if sweep < SWEEPS - 3 else 0
            for index in sorted(range(len(columns)), reverse=side > 0):
                wanted = {}
                for item in columns[index]:
                    near = [y[n] for n in neighbours[item] if side in (0, column_of[n] - index)]
                    wanted[item] = fmean(near) if near else y[item]
                y |= _stack(wanted, heights, reorder=index > 0)
        return y

    def untidiness(y: Mapping[Hashable, float]) -> tuple[int, float]:
        crossings = sum(
            column_of[a] == column_of[c] and (y[a] - y[c]) * (y[b] - y[d]) < 0
            for (a, b), (c, d) in combinations(links, 2)
        )
        return crossings, sum(abs(y[a] - y[b]) for a, b in links)

    # Counting crossings is quadratic, so an unusually large cell gets one attempt.
    attempts = [attempt(index > 0) for index in range(ATTEMPTS if len(links) < 200 else 1)]
    best = min(attempts, key=untidiness) if len(attempts) > 1 else attempts[0]
    top = min(centre - heights[item] / 2 for item, centre in best.items())
    return {item: centre - top for item, centre in best.items()}


def _stack(
    wanted: Mapping[Hashable, float], heights: Mapping[Hashable, float], reorder: bool
) -> dict[Hashable, float]:
    """The centres nearest to the wanted ones at which no items overlap."""
    items = sorted(wanted, key=wanted.__getitem__) if reorder else list(wanted)
    offsets, used = {}, 0.0
    for item in items:
        offsets[item] = used + heights[item] / 2
        used += heights[item]
    # Pool adjacent violators: items that would overlap move as one block, to their mean.
    blocks: list[tuple[float, list[Hashable]]] = []
    for item in items:
        shift, block = wanted[item] - offsets[item], [item]
        while blocks and blocks[-1][0] > shift:
            block = blocks.pop()[1] + block
            shift = fmean(wanted[member] - offsets[member] for member in block)
        blocks.append((shift, block))
    return {item: shift + offsets[item] for shift, block in blocks for item in block}
