"""Evolution: new candidates are small changes to the best ones so far."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from ogl_ext.config.settings import SelectionSettings
from ogl_ext.spaces import Architecture, Space
from ogl_ext.spaces.base import pick

_DRAWN_SHARE = 1 / 3
_PARENTS = 12
_MOST_CHANGES = 3
_ATTEMPTS = 200


def drawn_count(settings: SelectionSettings) -> int:
    """How many candidates are drawn at random, before any is bred."""
    return math.ceil(settings.candidates * (_DRAWN_SHARE if settings.generations else 1))


def brood_size(settings: SelectionSettings, present: int) -> int:
    """How many candidates the next generation adds."""
    usual = math.ceil((settings.candidates - drawn_count(settings)) / settings.generations)
    return min(usual, settings.candidates - present)


def breed(
    space: Space,
    ranked: Sequence[Architecture],
    known: Iterable[Architecture],
    allows: Callable[[Architecture], bool],
    count: int,
    generator: torch.Generator,
) -> list[Architecture]:
    """Up to `count` allowed variants of the first of `ranked`, whose live parts are all new."""
    parents, seen = ranked[:_PARENTS], set(map(space.live, known))
    children: list[Architecture] = []
    failures = 0
    while len(children) < count and failures < _ATTEMPTS:
        child = parents[pick(len(parents), generator)]
        # Once the near neighbours are used up, the children come from further away.
        for _ in range(1 + pick(_MOST_CHANGES + failures // 20, generator)):
            # At a limit, a mutation seldom fits without making the network smaller.
            change = (space.mutate, space.exchange)[pick(2, generator)]
            child = change(child, generator)
        if space.live(child) in seen or not allows(child):
            failures += 1
        else:
            seen.add(space.live(child))
            children.append(child)
            failures = 0
    return children
