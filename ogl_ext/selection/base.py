"""What selection asks of a strategy. The base class goes by the supernet's accuracy alone."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ogl_ext.selection.evidence import Evidence

_TIE_BREAK = 1e-6


def best_first(scores: Mapping[int, float]) -> list[int]:
    """The keys whose scores are finite."""
    finite = [index for index, score in scores.items() if score > -math.inf]
    return sorted(finite, key=lambda index: -scores[index])


class Selector:
    """Candidates are named by their positions in `pool`."""

    uses_capacity = False  # which is otherwise not measured
    # With trials, the first to remain wins. Without, the most accurate finalist does.
    uses_trials = False

    def rate(
        self, accuracies: np.ndarray, losses: np.ndarray, capacities: np.ndarray
    ) -> np.ndarray:
        """Scores from finite measurements; higher is better. Ties go to the lower loss."""
        return accuracies - _TIE_BREAK * losses / (1 + losses)

    def scores(self, pool: Sequence[Evidence]) -> list[float]:
        """-inf where a measurement is not finite. They can be compared only within one `pool`."""
        measured = np.array(pool)
        usable = np.isfinite(measured[:, : 2 + self.uses_capacity]).all(axis=1)
        scores = np.full(len(pool), -math.inf)
        if usable.any():
            scores[usable] = self.rate(*measured[usable].T)
        return scores.tolist()

    def shortlist(self, pool: Sequence[Evidence]) -> list[int]:
        """The usable candidates, in the order in which they become parents or finalists."""
        return best_first(dict(enumerate(self.scores(pool))))

    def after_trials(self, pool: Sequence[Evidence], losses: Mapping[int, float]) -> list[int]:
        """The finalists that remain, best first. `losses` is in the order of the shortlist."""
        return best_first({index: -loss for index, loss in losses.items()})
