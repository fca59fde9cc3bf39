"""Scores architectures with a supernet's weights and their own batch-norm statistics."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ogl_ext.samplers import Batch
from ogl_ext.spaces import Architecture, Network
from ogl_ext.training.buffers import BufferBlocks, learning_norms
from ogl_ext.training.evaluation import Score, Tally

# Stem outputs of validation batches are kept up to this size; later ones are made anew.
_CACHE_BYTES = 512 * 2**20

Embedded = tuple[Tensor, ...]


class Scorer:
    """Scores architectures on one set of images, and leaves the supernet as it found it.

    `calibration` holds batches of training images, and `valid(n)` gives the validation batches
    from image n on. Stem outputs and scores are kept, so make a new scorer after more training.
    """

    def __init__(
        self,
        supernet: Network,
        calibration: Sequence[Tensor],
        valid: Callable[[int], Iterable[Batch]],
        classes: int,
    ) -> None:
        self._supernet = supernet
        self._valid = valid
        self._new_tally = partial(Tally, classes, calibration[0].device)
        self._buffers = BufferBlocks(supernet)
        self._modules = list(supernet.modules())
        self._norms = learning_norms(supernet)
        self._scores: dict[Architecture, Score] = {}
        self._cached: list[tuple[Embedded, Tensor]] = []
        with self._borrowed():
            self._calibration = [supernet.embed(images) for images in self._calibrate(calibration)]
            self._stem_statistics = self._buffers.snapshot()
            self._fill_cache()

    def score(self, architecture: Architecture) -> Score:
        """The same architecture always gets the same score, whatever was scored in between."""
        if architecture not in self._scores:
            tally = self._new_tally()
            with self._borrowed():
                self._buffers.restore(self._stem_statistics)
                for embedded in self._calibrate(self._calibration):
                    self._supernet.run(embedded, architecture)
                for embedded, labels in self._embedded_valid():
                    tally.add(self._supernet.run(embedded, architecture).logits, labels)
            self._scores[architecture] = tally.score()
        return self._scores[architecture]

    def forget(self) -> None:
        """Drop the scores that are kept."""
        self._scores.clear()

    def _calibrate[T](self, batches: Sequence[T]) -> Iterator[T]:
        """Yield each batch to be run; then the statistics are the mean of those batches' own."""
        blocks = [block for block in self._buffers.blocks if block.is_floating_point()]
        totals = [torch.zeros_like(block) for block in blocks]
        before = [block.clone() for block in blocks]
        # Anything else in training mode, such as stochastic depth, would make scores random.
        _set(self._norms, "training", True)
        for batch in batches:
            yield batch
            for total, block in zip(totals, blocks, strict=True):
                total += block
        for total, block, old in zip(totals, blocks, before, strict=True):
            # A constant stays exact: its sum would be rounded, and a large one would overflow.
            torch.where(block == old, old, total / len(batches), out=block)
        _set(self._norms, "training", False)

    def _fill_cache(self) -> None:
        used = 0
        for embedded, labels in self._embedded_valid():
            used += sum(tensor.nbytes for tensor in embedded)
            if used > _CACHE_BYTES:
                break
            self._cached.append((embedded, labels))

    def _embedded_valid(self) -> Iterator[tuple[Embedded, Tensor]]:
        cached = list(self._cached)
        yield from cached
        for images, labels in self._valid(sum(len(labels) for _, labels in cached)):
            yield self._supernet.embed(images), labels

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        statistics = self._buffers.snapshot()
        modes = [module.training for module in self._modules]
        momenta = [norm.momentum for norm in self._norms]
        _set(self._modules, "training", False)
        # At momentum 1, a batch leaves exactly its own statistics.
        _set(self._norms, "momentum", 1.0)
        try:
            with torch.no_grad():
                yield
        finally:
            self._buffers.restore(statistics)
            for module, mode in zip(self._modules, modes, strict=True):
                vars(module)["training"] = mode
            for norm, momentum in zip(self._norms, momenta, strict=True):
                vars(norm)["momentum"] = momentum


def _set(modules: Iterable[nn.Module], name: str, value: object) -> None:
    # `Module.train` and `Module.__setattr__` would cost more than scoring a small cell.
    for module in modules:
        vars(module)[name] = value
