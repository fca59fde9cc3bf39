"""Candidates meet `--max-latency` by an estimate. Finalists are timed whole."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import ceil
from statistics import median

from ogl_ext.engine.setup import Setup
from ogl_ext.errors import InputError
from ogl_ext.spaces import Architecture, Space
from ogl_ext.training import seeded_generator

# After this many misses, the estimate's typical error decides which others are worth timing.
_PATIENCE = 3
# All variants are sized by this one time, so it should outlast a short busy spell.
_TIMINGS_OF_THE_BEST = 5
_THINNED_PARENTS, _MOST_MUTATIONS = 8, 300
# Of the corrected limit. The lower ones are for a machine that slows further.
_THINNED_SHARES = (0.97, 0.88, 0.75)
_TRUSTED_SHARES = (0.25, 1)  # of the candidates, best first
_NOTABLE_SLOWDOWN = 1.4


def thinned_to_fit(setup: Setup, ranked: Sequence[Architecture]) -> list[Architecture]:
    """Slightly faster variants of the best candidates, if the very best turns out too slow.

    Evolution crowds the good candidates at the limit, so an estimate that is a little low fails
    them all, and leaves only those that are fast because they are poor.
    """
    limit, estimate = setup.settings.selection.max_latency, setup.latency
    if estimate is None or limit is None:
        return []
    for _ in range(_TIMINGS_OF_THE_BEST):
        if (timed := estimate.timed(ranked[0])) <= limit:
            return []
    corrected = limit * estimate(ranked[0]) / timed
    generator, space = seeded_generator(setup.seed, "thinning"), setup.space
    # An option that no good candidate uses may be barely trained, so it is a last resort.
    tiers = [_choices(space, ranked[: ceil(share * len(ranked))]) for share in _TRUSTED_SHARES]

    def thinned(variant: Architecture, target: float) -> Architecture | None:
        for trusted in (*tiers, None):
            for _ in range(_MOST_MUTATIONS):
                if estimate(variant) <= target:
                    return variant
                child = space.mutate(variant, generator)
                if trusted is None or _choices(space, [child]) <= trusted:
                    variant = min(variant, child, key=estimate)
        return None

    # Each starts from its parent, since one unlucky step can ruin a variant.
    wanted = product(ranked[:_THINNED_PARENTS], _THINNED_SHARES)
    variants = (thinned(parent, share * corrected) for parent, share in wanted)
    return list(dict.fromkeys(each for each in variants if each is not None))


def _choices(space: Space, architectures: Sequence[Architecture]) -> set[tuple[int, int]]:
    return {choice for each in architectures for choice in enumerate(space.encode(each))}


def first_fast_enough(setup: Setup, ranked: Mapping[int, Architecture]) -> list[int]:
    """The keys of the finalists, in the order of `ranked`."""
    asked, estimate = setup.settings.selection, setup.latency
    if estimate is None or asked.max_latency is None:
        return list(ranked)[: asked.finalists]
    found: list[int] = []
    errors: list[float] = []
    for index, architecture in ranked.items():
        if architecture == estimate.smallest:
            found.append(index)
            continue
        doubted = len(errors) - len(found) >= _PATIENCE
        if doubted and estimate(architecture) * median(errors) > asked.max_latency:
            continue
        timed = estimate.timed(architecture)
        errors.append(timed / estimate(architecture))
        found += [index] * (timed <= asked.max_latency)
        if len(found) >= asked.finalists:
            break
    if ranked and not found:
        raise InputError(
            f"No candidate meets --max-latency {asked.max_latency:g} now that it is timed. Resume "
            "when the machine is idle, or start a new run with higher limits."
        )
    if found:
        _warn_if_busy(setup, estimate.slowdown(), lost_the_best=found[0] != next(iter(ranked)))
    return found[: asked.finalists]


def _warn_if_busy(setup: Setup, slowdown: float, lost_the_best: bool) -> None:
    """Times from a busy spell keep the limit, but waste much of it."""
    if slowdown > _NOTABLE_SLOWDOWN and lost_the_best:
        when = "while the finalists were timed"
    elif 1 / slowdown > _NOTABLE_SLOWDOWN:
        when, slowdown = "while latency was estimated", 1 / slowdown
    else:
        return
    setup.display.warn(
        f"This machine ran {slowdown:.1f} times slower {when}, so the model may be smaller than "
        "--max-latency allows. For a better one, search again when the machine is idle."
    )
