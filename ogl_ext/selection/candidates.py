"""Which architectures may compete: the user's limits, and the rule against degenerate cells."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ogl_ext.engine.setup import Setup
from ogl_ext.errors import InputError
from ogl_ext.layers import set_backend
from ogl_ext.samplers import Sampler
from ogl_ext.selection.evolution import breed, brood_size, drawn_count
from ogl_ext.selection.timing import thinned_to_fit
from ogl_ext.spaces import Architecture, Limits, Space
from ogl_ext.spaces.cell_space import CellSpace
from ogl_ext.spaces.limits import NothingFitsError
from ogl_ext.training import seeded, seeded_generator

# Takes a stand-alone network in eval mode and a batch of one image, both on the CPU.
CostFunction = Callable[[nn.Module, Tensor], float]
Entry = dict[str, Any]

_LEAST_CONVOLUTION_SHARE = 1 / 3
# A cost function may be slow. It is called this often for the first check, and at most this
# often again per candidate wanted.
_COST_PROBES = 20


def is_degenerate(space: Space, architecture: Any) -> bool:
    """Whether a cell has a dead node, or live convolutions on under a third of its edges.

    Such cells score well in a briefly trained supernet, and then retrain badly.
    """
    if not isinstance(space, CellSpace):
        return False
    for graph in architecture:
        live = graph.live()
        convolutions = sum("conv" in edge.operation for _, edge in live.edges())
        edges = sum(map(len, graph.nodes))
        if not all(live.nodes) or convolutions < _LEAST_CONVOLUTION_SHARE * edges:
            return True
    return False


class CandidatePool:
    """The architectures of the space whose retrained network meets every limit."""

    def __init__(self, setup: Setup, cost: CostFunction | None) -> None:
        self._setup, self._asked = setup, setup.settings.selection
        if (cost is None) != (self._asked.max_cost is None):
            raise InputError("--cost and --max-cost go together. Give both, or neither.")
        self._cost = cost
        self.costs: dict[Architecture, float] = {}
        self._limits = replace(setup.limits, accept=self._may_draw)

    def under(self, setup: Setup) -> CandidatePool:
        """The pool for other settings, with the costs that are known so far."""
        pool = CandidatePool(setup, self._cost)
        pool.costs.update(self.costs)
        return pool

    def check(self) -> None:
        """Refuse limits that nothing meets, before any training."""
        setup, limit = self._setup, self._asked.max_cost
        generator = seeded_generator(setup.seed, "limits")
        setup.limits.sample(1, generator)
        if limit is None:
            return
        smallest = setup.limits.smallest()
        tried = [smallest, *setup.limits.sample(_COST_PROBES, generator)]
        if not any(map(self._limits.allows, tried)):
            raise InputError(
                f"--max-cost {limit:g} cannot be met: the minimum among {len(self.costs)} "
                f"architectures, small ones included, is {min(self.costs.values()):g}. "
                + self._limits.remedy("madds")
            )

    def draw(self, sampler: Sampler) -> list[Architecture]:
        """Distinct candidates. Degenerate ones compete if allowed, or if no others are found."""
        drawn, latency = self._draw_sound(sampler), self._setup.latency
        # Whatever the estimate's error, one candidate is then known to be fast enough.
        if latency and latency.smallest not in drawn and self._limits.allows(latency.smallest):
            return [*drawn, latency.smallest]
        return drawn

    def _draw_sound(self, sampler: Sampler) -> list[Architecture]:
        if not self._asked.allow_degenerate:
            with suppress(NothingFitsError):
                return self._draw(sampler, replace(self._limits, accept=self._is_sound))
        try:
            return self._draw(sampler, self._limits)
        except NothingFitsError:
            # The calls to the cost function are spent, but `check` saw some that meet it.
            if not (known := list(filter(self._limits.allows, list(self.costs)))):
                raise
            return known[: drawn_count(self._asked)]

    def entries(self, architectures: Iterable[Architecture], generation: int = 0) -> list[Entry]:
        """The candidates as a checkpoint holds them."""
        to_json = self._setup.space.to_json
        return [
            {"architecture": to_json(each), "cost": self.costs.get(each), "generation": generation}
            for each in architectures
        ]

    def next_generation(
        self, listed: Sequence[Entry], ranked: Sequence[Architecture]
    ) -> list[Entry]:
        """Children of the first of `ranked`; none once enough are listed, or no more are found."""
        space, settings = self._setup.space, self._asked
        if not settings.generations:
            return []
        generation, count = listed[-1]["generation"] + 1, brood_size(settings, len(listed))
        if generation > settings.generations:
            return []
        # Each generation has its own allowance of calls, so a resumed run breeds the same.
        asked: set[Architecture] = set()

        def accept(child: Architecture) -> bool:
            if not self._is_sound_enough(child, ranked[0]):
                return False
            asked.add(child)
            return self._within_cost(child, len(asked) <= _COST_PROBES * count)

        generator = seeded_generator(self._setup.seed, "generation", generation)
        known = (space.from_json(entry["architecture"]) for entry in listed)
        allows = replace(self._limits, accept=accept).allows
        return self.entries(breed(space, ranked, known, allows, count, generator), generation)

    def thinned_generation(
        self, listed: Sequence[Entry], ranked: Sequence[Architecture]
    ) -> list[Entry]:
        """The last children, which make up for an estimate of latency that proves too low."""
        space = self._setup.space
        known = {space.live(space.from_json(entry["architecture"])) for entry in listed}
        limits = replace(self._limits, accept=lambda child: self._within_cost(child, True))
        children = [
            child
            for child in thinned_to_fit(self._setup, ranked)
            if space.live(child) not in known
            and self._is_sound_enough(child, ranked[0])
            and limits.allows(child)
        ]
        # Release 0.1 stored no generations.
        return self.entries(children, listed[-1].get("generation", 0) + 1)

    def _draw(self, sampler: Sampler, limits: Limits) -> list[Architecture]:
        setup, count = self._setup, drawn_count(self._asked)
        generator = seeded_generator(setup.seed, "candidates")
        drawn = sampler.candidates(count * self._asked.oversample, limits, generator)
        madds = {each: setup.cost(setup.space.live(each)).madds for each in drawn}
        largest = set(sorted(madds, key=lambda architecture: -madds[architecture])[:count])
        return [architecture for architecture in madds if architecture in largest]

    def _is_sound(self, architecture: Architecture) -> bool:
        return not is_degenerate(self._setup.space, architecture) and self._may_draw(architecture)

    def _is_sound_enough(self, child: Architecture, best: Architecture) -> bool:
        """A degenerate child competes if that is allowed, or if the best so far is one too."""
        space = self._setup.space
        return (
            self._asked.allow_degenerate
            or not is_degenerate(space, child)
            or is_degenerate(space, best)
        )

    def _may_draw(self, architecture: Architecture) -> bool:
        allowance = _COST_PROBES * (drawn_count(self._asked) + 1)
        calls_left = len(self.costs) <= allowance
        return self._within_cost(architecture, calls_left or architecture in self.costs)

    def _within_cost(self, architecture: Architecture, may_ask: bool) -> bool:
        setup, limit = self._setup, self._asked.max_cost
        if self._cost is None or limit is None:
            return True
        if not may_ask:
            return False
        if architecture not in self.costs:
            with seeded(setup.seed, "cost"), torch.no_grad():
                network = setup.space.network(architecture, setup.task, setup.network_size).eval()
                set_backend(network, setup.backend_request)
                image = torch.zeros(1, setup.task.channels, setup.task.height, setup.task.width)
                self.costs[architecture] = _as_number(self._cost(network, image))
        return self.costs[architecture] <= limit


def _as_number(value: Any) -> float:
    """NaN meets no limit."""
    try:
        number = float(value)
    except TypeError, ValueError:
        raise InputError(
            f"The --cost function returned {value!r:.80}. Make it return a number."
        ) from None
    return math.inf if math.isnan(number) else number
