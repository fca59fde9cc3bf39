"""Loading of the native kernels, the choice of back end, and the kernels' plain-torch twin."""

from ogl_ext.kernels.loader import instruction_set, load, native

__all__ = ["instruction_set", "load", "native"]
