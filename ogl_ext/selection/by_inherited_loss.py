"""`--selection inherited`: by the supernet's loss alone, for a winner that keeps its weights."""

import numpy as np

from ogl_ext.selection.base import Selector


class ByInheritedLoss(Selector):
    def rate(
        self, accuracies: np.ndarray, losses: np.ndarray, capacities: np.ndarray
    ) -> np.ndarray:
        return -losses
