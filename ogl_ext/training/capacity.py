"""How much of an untrained network's size is fed with independent, stable inputs."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

_TINY = 1e-12
_NUDGE = 0.01


def independent_share(maps: Tensor) -> Tensor:
    """From 1 for uncorrelated channels to 1/C for copies of one, and 0 for constant ones.

    It is the participation ratio of each image's channel correlations, over C, and averaged.
    """
    rows = maps.flatten(2).float()
    rows = rows - rows.mean(2, keepdim=True)
    rows = rows / rows.norm(dim=2, keepdim=True).clamp(min=_TINY)
    trace = rows.square().sum((1, 2))
    # Both Gram matrices have the same norm, so take the smaller.
    gram = rows @ rows.mT if rows.shape[1] <= rows.shape[2] else rows.mT @ rows
    return (trace.square() / gram.square().sum((1, 2)).clamp(min=_TINY)).mean() / rows.shape[1]


def amplification(maps: Tensor, nudged: Tensor) -> Tensor:
    """The maps' relative change over that of the images, and at least 1."""
    spread = (maps - maps.mean((0, 2, 3), keepdim=True)).norm().clamp(min=_TINY)
    return ((nudged - maps).norm() / spread / _NUDGE).clamp(min=1)


def capacity(network: nn.Module, images: Tensor) -> float:
    """The sum over convolutions of independent share × √multiply-adds / ∛amplification.

    Counting parameters also credits a layer whose input is blurred to a few directions, or so
    chaotic that it is hard to train. The square root keeps one large layer from outweighing several
    small ones. The network's batch-norm statistics and modes are changed.
    """
    terms = []

    def measure(layer: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> None:
        madds = layer.weight.numel() * output.shape[-2] * output.shape[-1]
        if len(inputs[0]) % 2 == 0:  # otherwise it is not applied to the batch
            maps, nudged = inputs[0].chunk(2)
            stability = amplification(maps, nudged) ** (-1 / 3)
            terms.append(independent_share(maps) * stability * madds**0.5)

    with ExitStack() as hooks, torch.no_grad():
        for layer in network.modules():
            # Batch norm needs these images' statistics, but dropout would drown the nudge.
            layer.training = isinstance(layer, nn.modules.batchnorm._BatchNorm)
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(measure))
        network(torch.cat([images, images + _NUDGE * images.roll(1, 0)]))
    return float(sum(terms))
