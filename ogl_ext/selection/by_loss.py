"""`--selection loss`: by the supernet's loss, corrected for capacity, and by trials."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
from scipy.stats import iqr

from ogl_ext.selection.base import Selector, best_first
from ogl_ext.selection.evidence import Evidence

# How far capacity's term spreads, relative to the loss's, and the cap on its exponent.
_CAPACITY_SPREAD, LARGEST_EXPONENT = 1.5, 1 / 3
LEAST_LOSS = 1e-12


class ByLoss(Selector):
    uses_capacity = uses_trials = True

    def rate(
        self, accuracies: np.ndarray, losses: np.ndarray, capacities: np.ndarray
    ) -> np.ndarray:
        """log(capacity^p / loss): large networks gain more from training than a supernet shows.

        Since p is capped, size cannot make up for a loss that is clearly worse.
        """
        fit, size = -np.log(losses.clip(min=LEAST_LOSS)), np.log1p(capacities)
        wanted = _CAPACITY_SPREAD * iqr(fit) / iqr(size) if iqr(fit) and iqr(size) else math.inf
        return fit + min(wanted, LARGEST_EXPONENT) * size

    def shortlist(self, pool: Sequence[Evidence]) -> list[int]:
        by_score = super().shortlist(pool)
        # Left to one measure, evolution finds its faults, and trials get only more of the same.
        by_capacity = sorted(by_score, key=lambda index: -pool[index].capacity)
        in_turn = dict.fromkeys(chain.from_iterable(zip(by_score, by_capacity, strict=True)))
        # Equal capacities mark one network wired in two ways, so the copies go last.
        firsts: dict[str, int] = {}
        for index in in_turn:
            firsts.setdefault(f"{pool[index].capacity:.6g}", index)
        return list(dict.fromkeys([*firsts.values(), *in_turn]))

    def after_trials(self, pool: Sequence[Evidence], losses: Mapping[int, float]) -> list[int]:
        # The supernet's loss counts half: it chose the finalists, and so flatters them.
        both = [pool[i]._replace(loss=loss * pool[i].loss ** 0.5) for i, loss in losses.items()]
        return best_first(dict(zip(losses, self.scores(both), strict=True)))
