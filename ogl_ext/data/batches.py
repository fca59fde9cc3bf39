"""Batches of float N×C×H×W images in [0, 1], channels-last in memory, with their labels."""

from collections.abc import Iterator
from itertools import count, pairwise

import numpy as np
import torch

from ogl_ext.data.augmentation import DRAWS, Augmentation, as_floats, random_box
from ogl_ext.data.split import Split
from ogl_ext.data.workers import in_order
from ogl_ext.errors import InputError

Batch = tuple[torch.Tensor, torch.Tensor]
_ORDER_STREAM, _AUGMENTATION_STREAM = 0, 1


def _send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":  # a copy from pinned memory does not make the host wait
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def epoch_order(split: Split, balance: float, generator: np.random.Generator) -> np.ndarray:
    """As many positions as the split has, shuffled.

    A class of n images gets a share that is proportional to n ** (1 - balance). Each image comes
    as often as that asks for, rounded up or down.
    """
    order = generator.permutation(split.positions)
    if not balance:
        return order
    labels = split.pool.labels[order]
    by_class = np.argsort(labels, kind="stable")
    ends = np.cumsum(np.bincount(labels)[labels[by_class]] ** -float(balance))
    marks = (np.arange(len(order)) + 0.5) * (ends[-1] / len(order))
    return order[generator.permutation(by_class[np.searchsorted(ends, marks)])]


class TrainingBatches:
    """Shuffled, augmented batches. `batch(step)` depends on its arguments and nothing else.

    `batch_size` counts all ranks together: side by side, their batches are the batch that a
    single process gets. It is lowered to the split's size and to a multiple of `world_size`, but
    a rank never gets fewer than two images, which batch norm needs. The images that do not fill
    a batch at the end of an epoch are left out of that epoch. `balance` is as in `epoch_order`.
    """

    def __init__(
        self,
        split: Split,
        batch_size: int,
        *,
        seed: int,
        augmentation: Augmentation | None = None,
        device: torch.device | str = "cpu",
        rank: int = 0,
        world_size: int = 1,
        balance: float = 0.0,
    ) -> None:
        if not len(split):
            raise InputError("There are no images to train on. Give --data more images.")
        share = max(2, min(batch_size, len(split)) // world_size)
        self.batch_size = share * world_size
        self.steps_per_epoch = max(1, len(split) // self.batch_size)
        self._split = split
        self._seed = seed % 2**64
        self._balance = balance
        self._augmentation = augmentation or Augmentation()
        self._device = torch.device(device)
        self._is_resident = split.pool.settle_on(self._device)
        self._own = slice(rank * share, (rank + 1) * share)
        self._fill = torch.tensor(self._augmentation.fill, device=self._device)
        self._order: tuple[int, np.ndarray] | None = None
        self._ahead: tuple[int, Iterator[np.ndarray]] | None = None

    def batch(self, step: int) -> Batch:
        pool, device = self._split.pool, self._device
        positions, draws = self._plan(step)
        if not self._is_resident:
            pixels = _send(self._streamed(step), device)
            rows = torch.arange(len(positions), device=device)
        else:
            pixels, rows = pool.on(device), _send(positions, device)
        images = self._augmentation.apply(pixels, rows, _send(draws, device), self._fill)
        return images.permute(0, 3, 1, 2), _send(pool.labels[positions], device)

    def _plan(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, index = divmod(step, self.steps_per_epoch)
        order = self._order  # read once: workers may be in the next epoch
        if order is None or order[0] != epoch:
            shuffler = np.random.default_rng([_ORDER_STREAM, epoch, self._seed])
            order = self._order = epoch, epoch_order(self._split, self._balance, shuffler)
        chosen = np.arange(index * self.batch_size, (index + 1) * self.batch_size)[self._own]
        generator = np.random.default_rng([_AUGMENTATION_STREAM, step, self._seed])
        draws = generator.random((self.batch_size, DRAWS), np.float32)[self._own]
        return order[1].take(chosen, mode="wrap"), draws

    def _streamed(self, step: int) -> np.ndarray:
        in_sequence = self._ahead is not None and self._ahead[0] == step
        ahead = self._ahead[1] if self._ahead and in_sequence else in_order(self._read, count(step))
        self._ahead = None
        pixels = next(ahead)
        self._ahead = step + 1, ahead
        return pixels

    def _read(self, step: int) -> np.ndarray:
        pool = self._split.pool
        positions, draws = self._plan(step)
        if not self._augmentation.resized_crop:
            return pool.read(positions)
        sizes = pool.sizes[positions].tolist()
        boxes = [random_box(row, *size) for row, size in zip(draws, sizes, strict=True)]
        return pool.read(positions, boxes)


def evaluation_batches(
    split: Split, batch_size: int, device: torch.device | str = "cpu"
) -> Iterator[Batch]:
    """Every image once, in order, unaugmented. A lone last image joins the batch before it."""
    pool, device = split.pool, torch.device(device)
    edges = [*range(0, len(split), batch_size), len(split)]
    if len(edges) > 2 and edges[-1] - edges[-2] == 1 < batch_size:
        del edges[-2]
    chunks = [split.positions[start:stop] for start, stop in pairwise(edges)]
    if not pool.settle_on(device):
        batches = (_send(pixels, device) for pixels in in_order(pool.read, chunks))
    else:
        batches = (pool.on(device).index_select(0, _send(chunk, device)) for chunk in chunks)
    for chunk, pixels in zip(chunks, batches, strict=True):
        yield as_floats(pixels).permute(0, 3, 1, 2), _send(pool.labels[chunk], device)
