"""Comparing a replay with eager torch, and giving up on graphs when they differ."""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ogl_ext.replay.capture import ReplayError

# cuDNN adds in a varying order, and bfloat16 or Adam's scaling magnify the differences.
TOLERANCE = 0.02
_warned = False


class Snapshot:
    """A copy of many tensors, in one vector for each type."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        groups: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            groups.setdefault(tensor.dtype, []).append(tensor.detach())
        self._groups = list(groups.values())
        self.vectors = [torch.cat([t.reshape(-1) for t in group]) for group in self._groups]

    def restore(self) -> None:
        for group, vector in zip(self._groups, self.vectors, strict=True):
            torch._foreach_copy_(group, torch._utils._unflatten_dense_tensors(vector, group))

    def changes_since(self, earlier: Snapshot) -> list[Tensor]:
        """A constant, such as an attention mask, may be infinite."""
        pairs = zip(self.vectors, earlier.vectors, strict=True)
        return [torch.where(new == old, 0, new.double() - old.double()) for new, old in pairs]


def check_agreement(replayed: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
    """Waits for the device. Where eager torch gives a value that is not finite, so must a graph."""
    verdicts = []
    for found, wanted in zip(replayed, eager, strict=True):
        both_lost = ~found.isfinite() & ~wanted.isfinite()
        pair = torch.stack([found - wanted, wanted]).masked_fill_(both_lost, 0).double()
        error, size = pair.reshape(2, -1).norm(dim=1)
        verdicts.append(error / TOLERANCE - size <= 0)
    if not torch.stack(verdicts).all():
        raise ReplayError("a replay gave other results than eager torch")


def warn_once(error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if "synchronizing CUDA operation" in cause:
            cause = "the network waits for the GPU, as `.item()` does"
        message = f"Training without CUDA graphs, which is slower: {cause}."
        warnings.warn(f"{message} --no-cuda-graphs skips the attempt.", RuntimeWarning, 2)
