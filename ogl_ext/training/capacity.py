"""How much of an untrained network's size is fed with independent inputs."""

import math

import torch
from torch import Tensor, nn

_TINY = 1e-12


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


def capacity(network: nn.Module, images: Tensor) -> float:
    """The sum over convolutions of √(multiply-adds) times the independent share of their input.

    Counting parameters credits a layer whose input has been blurred to a few directions. The root
    keeps one large layer from outweighing several small ones. Batch norm uses `images`' own
    statistics, and updates its running ones.
    """
    terms = []

    def measure(layer: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> None:
        madds = layer.weight.numel() * output.shape[-2] * output.shape[-1]
        terms.append(math.sqrt(madds) * independent_share(inputs[0]))

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    hooks = [layer.register_forward_hook(measure) for layer in layers]
    try:
        with torch.no_grad():
            network.train()(images)
    finally:
        for hook in hooks:
            hook.remove()
    return float(sum(terms))
