"""Candidates meet `--max-latency` by an estimate. Finalists are timed whole."""

from collections.abc import Mapping
from statistics import median

from ogl_ext.engine.setup import Setup
from ogl_ext.errors import InputError
from ogl_ext.spaces import Architecture

# After this many misses, the estimate's typical error decides which others are worth timing.
_PATIENCE = 3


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
    return found[: asked.finalists]
