"""The controller's reward: accuracy gained in the supernet, less the price of added cost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ogl_ext.adaxpert.first_model import modest
from ogl_ext.engine.setup import Setup
from ogl_ext.spaces import Architecture, Network
from ogl_ext.training import Score

# The price is divided by the distance, which is 0 when unchanged data is forced.
LEAST_DISTANCE = 1e-3
# Batch norm can keep the outputs of runaway weights finite. Guessing has a loss of a few units.
_RUNAWAY_LOSS = 1e6


def has_diverged(score: Score) -> bool:
    return not score.loss < _RUNAWAY_LOSS


class Outcome(NamedTuple):
    reward: float
    accuracy: float
    madds: int
    allowed: bool  # within `--max-params` and `--max-madds`, and its outputs did not overflow


class Reward:
    """The paper's Equation 5, with cost counted in multiples of the default start's."""

    def __init__(
        self,
        setup: Setup,
        supernet: Network,
        previous: Architecture,
        distance: float,
        trade_off: float,
    ) -> None:
        self._setup = setup
        self._supernet = supernet
        self._previous = previous
        self._price = trade_off / max(distance, LEAST_DISTANCE) / setup.cost(modest(setup)).madds
        self._previous_accuracy: dict[tuple[int, int], float] = {}

    def on_batch(self, architectures: Sequence[Architecture], step: int) -> list[Outcome]:
        """On the batch of validation images whose turn it is at this step."""
        size = self._setup.settings.selection.screen_images
        start = size * (step % max(1, len(self._setup.data.valid) // size))
        return self.on_images(architectures, start, start + size)

    def on_images(
        self, architectures: Sequence[Architecture], start: int, stop: int
    ) -> list[Outcome]:
        """Both accuracies come from the same images, so that their difficulty cancels."""
        scorer = self._setup.scorer(self._supernet, stop, start)

        def accuracy(architecture: Architecture) -> float:
            score = scorer.score(architecture)
            return math.nan if has_diverged(score) else score.accuracy

        if (start, stop) not in self._previous_accuracy:
            self._previous_accuracy[start, stop] = accuracy(self._previous)
        before = self._previous_accuracy[start, stop]
        before = 0.0 if math.isnan(before) else before
        return [self._outcome(each, accuracy(each), before) for each in architectures]

    def _outcome(self, architecture: Architecture, accuracy: float, before: float) -> Outcome:
        cost, settings = self._setup.cost(architecture), self._setup.settings.selection
        limits = zip(cost, (settings.max_params, settings.max_madds), strict=True)
        excess = max([0.0, *(used / limit - 1 for used, limit in limits if limit)])
        added = cost.madds - self._setup.cost(self._previous).madds
        if math.isnan(accuracy):
            # Being cheap earns it nothing.
            return Outcome(-before - self._price * max(added, 0) - excess, 0.0, cost.madds, False)
        reward = accuracy - before - self._price * added - excess
        return Outcome(reward, accuracy, cost.madds, not excess)
