"""The squeeze-and-excite modules that a chain fuses. Each scales a channel by a function of all
channels' means."""

from collections.abc import Sequence
from operator import attrgetter

from torch import nn

# By the class's full name, so that no library has to be imported: its 1×1 convolution or linear
# layer, its activation, and the second of each.
_GATES = {
    "ogl_ext.spaces.mobilenet_network.SqueezeExcite": attrgetter("gate"),
    "ogl_ext.spaces.pretrained.blocks.Excite": attrgetter("reduce", "activation", "expand", "gate"),
    "torchvision.ops.misc.SqueezeExcitation": attrgetter(
        "fc1", "activation", "fc2", "scale_activation"
    ),
}


def gate_layers(layer: nn.Module) -> Sequence[nn.Module] | None:
    """The four layers that turn the means into the gate, or None for any other module."""
    read = _GATES.get(f"{type(layer).__module__}.{type(layer).__qualname__}")
    parts = tuple(read(layer)) if read else ()
    return parts if len(parts) == 4 else None
