"""Aligned initialisation: a supernet's options start out as nearly the same function.

With the usual random weights each option mixes the channels in its own way, so the layers behind
it get other features on every path, and learn almost nothing.
"""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ogl_ext.layers import FactorizedReduce
from ogl_ext.spaces.network import Network

_RANDOM_SHARE, _IDENTITY = 0.3, 0.6
_ALIGNED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


@torch.no_grad()
def align_options(supernet: Network) -> None:
    """Make each convolution and linear layer of every option mostly pass its input on."""
    if supernet.starts_aligned:
        return
    done: set[Tensor] = set()  # options may share a weight
    for option in supernet.candidates():
        # The second half of a factorized reduction carries on where the first half ends.
        first_inputs: dict[nn.Module, int] = {
            layer.odd: layer.even.out_channels
            for layer in option.modules()
            if isinstance(layer, FactorizedReduce)
        }
        for layer in option.modules():
            if (
                isinstance(layer, _ALIGNED)
                and _starts_at_random(layer)
                and layer.weight not in done
            ):
                done.add(layer.weight)
                layer.weight.mul_(_RANDOM_SHARE)
                _add_identity(layer.weight, getattr(layer, "groups", 1), first_inputs.get(layer, 0))


def _starts_at_random(layer: nn.Module) -> bool:
    """Frozen weights, derived ones and constant ones were set on purpose."""
    weight = layer.weight
    return (
        isinstance(weight, nn.Parameter)
        and not is_lazy(weight)
        and weight.requires_grad
        and (weight.numel() == 1 or bool(weight.min() < weight.max()))
    )


def _add_identity(weight: Tensor, groups: int, first_input: int) -> None:
    """On the centre tap, from channel i to channel i of each group.

    A widening layer's further channels stay random: copies would give it nothing new to use.
    """
    centre = weight
    for side in weight.shape[2:]:
        centre = centre[:, :, side // 2]
    for group in centre.chunk(groups):
        group.diagonal(first_input).add_(_IDENTITY)
