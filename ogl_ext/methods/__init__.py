"""Methods against multi-model forgetting."""

from ogl_ext.methods.base import Method, MethodSetup
from ogl_ext.methods.ogl import Ogl

# The values of `--method`.
METHODS: dict[str, type[Method]] = {
    "none": Method,
    "ogl": Ogl,
}

__all__ = ["METHODS", "Method", "MethodSetup"]
