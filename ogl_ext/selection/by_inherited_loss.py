"""`--selection inherited`: without trials, for a winner that keeps the supernet's weights."""

import numpy as np

from ogl_ext.selection.base import Selector
from ogl_ext.selection.by_loss import LARGEST_EXPONENT, LEAST_LOSS


class ByInheritedLoss(Selector):
    uses_capacity = True

    def rate(
        self, accuracies: np.ndarray, losses: np.ndarray, capacities: np.ndarray
    ) -> np.ndarray:
        """log(capacity^p / loss): a shallow slice recovers sooner, but a deeper one ends higher.

        Unlike `ByLoss`, it fixes p, since a limit on parameters leaves capacity no spread.
        """
        return LARGEST_EXPONENT * np.log1p(capacities) - np.log(losses.clip(min=LEAST_LOSS))
