"""Which CUDA graphs a training can use. A graph repeats launches, and none of the Python."""

from ogl_ext.methods import Method
from ogl_ext.methods.muon import Muon
from ogl_ext.methods.nsas import Nsas
from ogl_ext.methods.ogl import Ogl
from ogl_ext.methods.ogl_filter import OglFilter
from ogl_ext.methods.wpl import Wpl
from ogl_ext.samplers import FixedSampler, Sampler
from ogl_ext.samplers.gdas import GdasSampler
from ogl_ext.training.distributed import Group


def allows_operation_graphs(sampler: Sampler, method: Method) -> bool:
    """`di` reads each layer's input. Users' classes may too, or may differentiate twice."""
    learning = type(sampler).after_update
    known = Method, Ogl, Muon, OglFilter, Nsas, Wpl
    return type(method) in known and learning in (Sampler.after_update, GdasSampler.after_update)


def allows_step_graph(sampler: Sampler, method: Method, group: Group) -> bool:
    """Whether every step makes the same launches, with no decision on the host."""
    if type(sampler) is not FixedSampler or group.size > 1:
        return False
    if type(method) is Ogl:  # the twin's solver waits for the device
        return method.optimizer.space.backend != "torch"
    return type(method) in (Method, Muon)
