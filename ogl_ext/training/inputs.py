"""From a data set's splits to the normalised batches that a network takes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ogl_ext.data import Augmentation, Data, Split, TrainingBatches, evaluation_batches
from ogl_ext.data.batches import epoch_order
from ogl_ext.samplers import Batch
from ogl_ext.training.distributed import Group
from ogl_ext.training.seeds import derive_seed

# Small images are evaluated in larger batches, up to this many pixels or images.
_EVALUATION_PIXELS, _EVALUATION_IMAGES = 2**16, 256


class Feed(NamedTuple):
    """This process's share of the training and validation batches for a step's index."""

    train: Callable[[int], Batch]
    valid: Callable[[int], Batch]
    batch_size: int
    steps_per_epoch: int


class Inputs:
    """Serves `data` on `device`, normalised by the mean and deviation of its training images.

    With `halved`, each 2×2 pixels are averaged after augmentation.
    """

    def __init__(
        self, data: Data, device: torch.device, channels_last: bool = False, halved: bool = False
    ) -> None:
        self._data = data
        self._halved = halved
        self._device = device
        # Repeated along a row, so that torch's inner loop is not just one pixel's channels.
        rows = torch.tensor([[data.mean] * data.width, [data.std] * data.width], device=device)
        self._mean, self._std = rows.transpose(1, 2)[:, :, None]
        # Batches arrive channels-last, which is the faster layout on a CPU.
        self._contiguous = device.type != "cpu" and not channels_last

    def feed(
        self,
        train: Split,
        valid: Split,
        batch_size: int,
        augmentation: Augmentation | None,
        seed: int,
        group: Group = Group(),  # noqa: B008 (immutable)
        balance: float = 0.0,
    ) -> Feed:
        """Shuffled and augmented batches. `batch_size` counts all processes together."""
        first, second = (
            TrainingBatches(
                split,
                batch_size,
                seed=derive_seed(seed, label),
                augmentation=augmentation,
                device=self._device,
                rank=group.rank,
                world_size=group.size,
                balance=balance,
            )
            for label, split in (("train", train), ("valid", valid))
        )
        return Feed(
            lambda step: self._normalised(first.batch(step)),
            lambda step: self._normalised(second.batch(step)),
            first.batch_size,
            first.steps_per_epoch,
        )

    def calibration(
        self, split: Split, batch_size: int, count: int, balance: float = 0.0
    ) -> list[Tensor]:
        """Up to `count` equal batches of plain images, for batch-norm statistics."""
        if balance:
            split = Split(split.pool, epoch_order(split, balance, np.random.default_rng(0)))
        batch_size = min(batch_size, len(split))
        images = batch_size * min(count, len(split) // batch_size)
        batches = evaluation_batches(split.subset(slice(images)), batch_size, self._device)
        return [self._normalised(batch)[0] for batch in batches]

    def evaluation(self, split: Split, batch_size: int, part: slice) -> Iterator[Batch]:
        """Each image of `split[part]` once, unaugmented, in batches of at least `batch_size`."""
        split = split.subset(part)
        pixels = self._data.height * self._data.width // (4 if self._halved else 1)
        batch_size = max(batch_size, min(_EVALUATION_IMAGES, _EVALUATION_PIXELS // pixels))
        return map(self._normalised, evaluation_batches(split, batch_size, self._device))

    def _normalised(self, batch: Batch) -> Batch:
        """Changes the images in place, so they must be fresh."""
        images = batch[0].sub_(self._mean).div_(self._std)
        if self._halved:
            images = functional.avg_pool2d(images, 2)
        return images.contiguous() if self._contiguous else images, batch[1]
