"""Optimizers that protect what was learned before. They know nothing of architecture search."""

from ogl_ext.optim.filtered import FilteredSGD
from ogl_ext.optim.orthogonal import OrthogonalSGD
from ogl_ext.optim.space import GradientSpace

__all__ = ["FilteredSGD", "GradientSpace", "OrthogonalSGD"]
