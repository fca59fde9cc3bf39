"""`--selection combined`: mostly by capacity, for a supernet that may be mere noise."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import rankdata

from ogl_ext.selection.base import Selector
from ogl_ext.selection.evidence import Evidence

_CAPACITY_VOTES = 6
_FAST_SHARE = 1 / 4  # of the finalists, which their trials leave in the running


class ByCapacity(Selector):
    uses_capacity = uses_trials = True

    def rate(
        self, accuracies: np.ndarray, losses: np.ndarray, capacities: np.ndarray
    ) -> np.ndarray:
        """A weighted mean of two ranks, up to 1."""
        votes = _CAPACITY_VOTES * rankdata(capacities) + rankdata(-losses)
        return votes / (_CAPACITY_VOTES + 1) / len(votes)

    def after_trials(self, pool: Sequence[Evidence], losses: Mapping[int, float]) -> list[int]:
        """A small network always starts faster, so trials only rule out slow learners."""
        limit = sorted(losses.values())[math.ceil(_FAST_SHARE * len(losses)) - 1]
        return [index for index, loss in losses.items() if loss <= limit and loss < math.inf]
