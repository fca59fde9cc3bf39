"""Methods against multi-model forgetting."""

from ogl_ext.methods.base import OPTIMIZERS, Method, MethodSetup
from ogl_ext.methods.di import Di
from ogl_ext.methods.nsas import Nsas
from ogl_ext.methods.ogl import Ogl
from ogl_ext.methods.ogl_filter import OglFilter
from ogl_ext.methods.wpl import Wpl

# The values of `--method`.
METHODS: dict[str, type[Method]] = {
    "none": Method,
    "ogl": Ogl,
    "ogl-filter": OglFilter,
    "di": Di,
    "nsas": Nsas,
    "wpl": Wpl,
}

__all__ = ["METHODS", "OPTIMIZERS", "Method", "MethodSetup"]
