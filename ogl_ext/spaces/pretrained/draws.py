"""Random slices that nearly use up a limit, and the menu of widths that they need."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

import torch

from ogl_ext.spaces.base import pick
from ogl_ext.spaces.pretrained.network import Menu, Slice

# A slice's cost as a share of its limit, or 0 if there is none.
Load = Callable[[Slice], float]

_ATTEMPTS, _BISECTIONS = 15, 8
# A typical block's share of its channels. Above 1, even the dear blocks become whole.
_HIGHEST_LEVEL = 4.0
# A deep and very thin slice trains worse than a shallower one, so it is only a last resort.
_LOWEST_LEVELS = (0.2, 0.02)
_NOISE, _MOST_SKIPPED = 0.35, 0.2
_RARE = 0.08


def draw_near_limit(
    menu: Menu, whole: Menu, load: Load, generator: torch.Generator
) -> Slice | None:
    """Random proportions between the blocks, scaled together until the limit is just met.

    `whole` is the menu before any limit confined it.
    """
    ends = list(menu.heads)
    for lowest in sorted(_ATTEMPTS * _LOWEST_LEVELS, reverse=True):
        end = ends[pick(len(ends), generator)]
        at_level = _proportions(menu, whole, end, load, generator)
        if load(at_level(_HIGHEST_LEVEL)) <= 1:
            # With room to spare, the network should be deeper.
            if end == ends[-1]:
                return at_level(1.0)
        elif load(at_level(lowest)) <= 1:
            low, high = lowest, _HIGHEST_LEVEL
            for _ in range(_BISECTIONS):
                middle = math.sqrt(low * high)
                low, high = (middle, high) if load(at_level(middle)) <= 1 else (low, middle)
            return at_level(low)
    return None


def _proportions(
    menu: Menu, whole: Menu, end: int, load: Load, generator: torch.Generator
) -> Callable[[float], Slice]:
    offers = [*menu.blocks[:end], menu.heads[end]]
    full = [widths[-1] for widths in (*whole.blocks[:end], whole.heads[end])]
    least = [min(filter(None, widths), default=0) for widths in offers]

    def as_slice(widths: Sequence[int]) -> Slice:
        return Slice(tuple(widths[:-1]), widths[-1])

    base = load(as_slice(least))
    rises = [load(as_slice([*least[:i], full[i], *least[i + 1 :]])) - base for i in range(end + 1)]
    prices = [math.log(max(rise, 1e-3)) for rise in rises]
    # From equal shares of the channels, at 0, to equal shares of the limit, at 1.
    thrift, skipping, *dice = torch.rand(end + 3, generator=generator).tolist()
    noise = (_NOISE * torch.randn(end + 1, generator=generator)).tolist()
    wishes = [
        0.0
        if 0 in offers[i] and dice[i] < skipping * _MOST_SKIPPED
        else full[i] * math.exp(noise[i] - thrift * (prices[i] - fmean(prices)))
        for i in range(end + 1)
    ]
    return lambda level: as_slice(
        [nearest(widths, level * wish) for widths, wish in zip(offers, wishes, strict=True)]
    )


def nearest(widths: Sequence[int], wish: float) -> int:
    if not wish:
        return 0
    return min(filter(None, widths), key=lambda width: max(width / wish, wish / width), default=0)


def menu_for(whole: Menu, groups: Sequence[Sequence[Slice]]) -> Menu:
    """The widths that are common in any group of slices, and all that the smallest one needs."""
    blocks, first_end = [set(widths[:1]) for widths in whole.blocks], min(whole.heads)
    heads = {first_end: {whole.heads[first_end][0]}}
    for group in groups:
        ends = _common([len(each.widths) for each in group])
        slices = [each for each in group if len(each.widths) in ends]
        for site, widths in enumerate(blocks):
            widths |= _common([each.widths[site] for each in slices if site < len(each.widths)])
        for end in ends:
            used = _common([each.head for each in slices if len(each.widths) == end])
            heads[end] = heads.get(end, set()) | used
    return Menu(
        [sorted(widths) for widths in blocks[: max(heads)]],
        {end: sorted(heads[end]) for end in sorted(heads)},
    )


def _common(values: Sequence[int]) -> set[int]:
    return {value for value, count in Counter(values).items() if count >= _RARE * len(values)}
