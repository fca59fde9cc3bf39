"""Ordinary torch modules that run on the native CPU kernels where those apply."""

from ogl_ext.layers.function import release_memory
from ogl_ext.layers.modules import Branch, Cell, Chain, FactorizedReduce, Zero, set_backend

__all__ = ["Branch", "Cell", "Chain", "FactorizedReduce", "Zero", "release_memory", "set_backend"]
