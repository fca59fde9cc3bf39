"""Optimizers that protect what was learned before. They know nothing of architecture search."""

import sys

from ogl_ext.optim import layer_filter
from ogl_ext.optim.filtered import FilteredSGD
from ogl_ext.optim.orthogonal import OrthogonalAdamW, OrthogonalSGD
from ogl_ext.optim.space import GradientSpace

# A FilteredSGD that release 0.1 pickled whole looks for its filters under this name.
sys.modules[f"{__name__}.filters"] = layer_filter

__all__ = ["FilteredSGD", "GradientSpace", "OrthogonalAdamW", "OrthogonalSGD"]
