"""The last step of a training: batch-norm statistics from images as the model will get them."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


@torch.no_grad()
def recalibrate(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set each batch norm's statistics to their mean over the batches.

    torch's `update_bn` would also switch on dropout and stochastic depth.
    """
    modes = {module: module.training for module in network.modules()}
    # A norm that its owner keeps in eval mode has statistics that were set on purpose.
    momenta = {
        module: module.momentum
        for module in modes
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
    }
    network.eval()
    for norm in momenta:
        norm.reset_running_stats()
        norm.training = True
    for seen, images in enumerate(batches, start=1):
        for norm in momenta:
            # A momentum of None does the same, but reads each norm's count from the device.
            norm.momentum = 1 / seen
        network(images)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
    for module, mode in modes.items():
        module.training = mode
