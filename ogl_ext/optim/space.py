"""A streaming thin SVD per slot, and projection away from it."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ogl_ext.errors import InputError
from ogl_ext.kernels.backend import indexed_device, resolve_backend
from ogl_ext.kernels.bases import MAX_RANK, Bases, copy_tensors
from ogl_ext.kernels.plans import NativeSpacePlan
from ogl_ext.kernels.twin import TwinSpacePlan
from ogl_ext.optim.saved_state import (
    check_counts,
    check_header,
    check_spare,
    check_tensor,
    spare_entry,
)

FORMAT_VERSION = 1


class GradientSpace:
    """For each slot, the leading directions of all the vectors that it has been given.

    Args:
        sizes: the length of each slot's vectors.
        rank: directions per slot, at most; a slot never gets more than half its size.
        device: where the bases and all vectors are.
        backend: `auto`, `native` or `torch`. The attribute `backend` tells what runs.
        spare: directions per slot that are tracked beyond `rank`, and not projected out. By
            default there are enough to find the best ones reliably; 0 is faster.
    """

    spare: int | None = None  # for a space that release 0.1 pickled

    def __init__(
        self,
        sizes: Iterable[int],
        rank: int,
        device: torch.device | str = "cpu",
        backend: str = "auto",
        spare: int | None = None,
    ) -> None:
        self.rank = operator.index(rank)
        if not 0 <= self.rank <= MAX_RANK:
            raise InputError(f"rank is {rank}; choose one from 0 to {MAX_RANK}.")
        self.spare = None if spare is None else operator.index(spare)
        if not 0 <= (self.spare or 0) <= MAX_RANK - self.rank:
            raise InputError(
                f"spare is {spare}; at rank {rank}, choose one from 0 to {MAX_RANK - self.rank}."
            )
        self._requested_backend = backend
        self._allocate([operator.index(size) for size in sizes], indexed_device(device))

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"GradientSpace({len(self)} slots, rank={self.rank}, backend={self.backend!r})"

    @property
    def nbytes(self) -> int:
        """The memory of the bases, which is allocated up front and never grows."""
        return sum(tensor.nbytes for tensor in self._bases.tensors().values())

    def update(self, vectors: Sequence[Tensor | None]) -> None:
        """Add one 1-D float32 vector per slot. None, zero and non-finite ones change nothing."""
        self._planned().update(vectors)

    def project_(self, vectors: Sequence[Tensor | None]) -> None:
        """Remove, in place, each vector's part inside its slot's basis."""
        self._planned().project(vectors)

    def basis(self, slot: int) -> Tensor:
        """A copy of the slot's basis: (k, size), orthonormal rows, strongest first."""
        slot = self._index(slot)
        basis = self._bases.directions(slot, self._bases.in_effect(slot), torch.float32)
        return basis.to(self.device)

    def singular_values(self, slot: int) -> Tensor:
        """The singular values of the rows of `basis(slot)`: (k,), descending."""
        slot = self._index(slot)
        energies = self._bases.energies(slot, self._bases.in_effect(slot))
        return energies.sqrt().float().to(self.device)

    def state_dict(self) -> dict[str, Any]:
        """Tensors (not copies) and JSON values. Any back end and device can load them."""
        header = {"format_version": FORMAT_VERSION, "rank": self.rank, "sizes": list(self.sizes)}
        return header | spare_entry(self.spare) | self._bases.tensors()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        expected = {"rank": self.rank, "sizes": list(self.sizes)}
        check_header(state_dict, "gradient space", FORMAT_VERSION, **expected)
        check_spare(state_dict, self._bases.shapes, self.rank, self.spare)
        for name, tensor in self._bases.tensors().items():
            check_tensor(state_dict.get(name), tensor, f"gradient space's {name!r}")
        for shape, counts in zip(self._bases.shapes, state_dict["counts"].tolist(), strict=True):
            check_counts(counts, shape)
        copy_tensors(self._bases.tensors(), state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plan": None}

    def _allocate(self, sizes: Sequence[int], device: torch.device) -> None:
        if any(size < 0 for size in sizes):
            raise ValueError(f"slot sizes must not be negative, but one is {min(sizes)}")
        backend = resolve_backend(self._requested_backend, device)
        self._bases = Bases(sizes, self.rank, device, self.spare)
        self.backend = backend
        self.sizes = tuple(sizes)
        self.device = device
        self._plan: Any = None

    def _planned(self) -> Any:
        if self._plan is None:
            self.backend = resolve_backend(self._requested_backend, self.device)
            kind = TwinSpacePlan if self.backend == "torch" else NativeSpacePlan
            self._plan = kind(self._bases, self.device)
        return self._plan

    def _index(self, slot: int) -> int:
        if not -len(self) <= slot < len(self):
            raise IndexError(f"slot {slot} does not exist: there are {len(self)}")
        return slot % len(self)
