"""One training step, as samplers and methods see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ogl_ext.spaces import Architecture

# Normalised images and their labels, on the model's device.
Batch = tuple[Tensor, Tensor]


class Path(NamedTuple):
    """An architecture to run, with a factor for the option taken at each decision."""

    architecture: Architecture
    gates: Tensor | None = None


@dataclass
class Step:
    """Nothing here waits for the device, and users of it should not either."""

    index: int
    total: int
    epoch: int
    epochs: int
    # On the CPU. It depends on the seed and `index` alone, and is the same in every process.
    generator: torch.Generator
    # This process's share of the training batch.
    batch: Batch
    # This process's share of a validation batch, which is loaded only when asked for.
    valid_batch: Callable[[], Batch]
    # Runs the model in training mode, and gives the training loss.
    loss: Callable[[Path, Batch], Tensor]
    # Replaces each tensor by its mean over the processes.
    average_: Callable[[Sequence[Tensor]], None]
    # A boolean on the device, set before the update: the loss or a gradient is not finite.
    skipped: Tensor

    @property
    def progress(self) -> float:
        """From 0 at the first step to 1 at the last."""
        return self.index / max(self.total - 1, 1)
