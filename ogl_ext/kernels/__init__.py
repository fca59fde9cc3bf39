"""Loading of the native kernels, the choice of back end, and the kernels' plain-torch twin."""

from ogl_ext.kernels.backend import BACKENDS, backend_info, resolve_backend
from ogl_ext.kernels.bases import MAX_RANK, basis_bytes
from ogl_ext.kernels.loader import instruction_set, load, native

__all__ = [
    "BACKENDS",
    "MAX_RANK",
    "backend_info",
    "basis_bytes",
    "instruction_set",
    "load",
    "native",
    "resolve_backend",
]
