"""The memory of a gradient space, which every back end shares. docs/kernels.md describes it."""

import ctypes
import itertools
import mmap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# These three are also in csrc/ogl/descriptors.h.
MAX_RANK = 256
PANEL = 32
RANK_TOLERANCE = 2e-6


class SlotShape(NamedTuple):
    size: int
    limit: int  # directions that are projected out, at most
    capacity: int  # directions that are tracked, at most

    @classmethod
    def of(cls, size: int, rank: int, spare: int | None = None) -> SlotShape:
        limit = min(rank, size // 2)
        if spare is None:
            # A streaming SVD that keeps only a few directions discards some that would have grown
            # into the best ones. Spare directions give them time; from rank 16 none are needed.
            spare = max(0, 17 - limit) // 2
        return cls(size, limit, min(limit + spare, size) if limit else 0)

    @property
    def panels(self) -> int:
        return -(-self.size // PANEL)

    @property
    def row_floats(self) -> int:
        return self.panels * self.capacity * PANEL

    @property
    def spectrum_doubles(self) -> int:
        return self.capacity * (self.capacity + 1)


def basis_bytes(sizes: Sequence[int], rank: int, spare: int | None = None) -> int:
    """The fixed memory of a gradient space with these slot sizes."""
    shapes = (SlotShape.of(size, rank, spare) for size in sizes)
    return sum(4 * shape.row_floats + 8 * shape.spectrum_doubles + 12 for shape in shapes)


def large_zeros(count: int, device: torch.device) -> Tensor:
    """Float32 zeros, on huge pages where Linux offers them: those are faster to stream through."""
    tensor = torch.empty(count, dtype=torch.float32, device=device)
    if tensor.is_cpu and tensor.nbytes >= 2**22 and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return tensor.zero_()


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return torch.xpu.get_device_properties(device).has_fp64
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:  # as on Apple's GPUs
        return False
    return True


def copy_tensors(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])


class Bases:
    """Per slot: orthonormal rows B, and a small rotation R such that RB are singular vectors."""

    def __init__(
        self, sizes: Sequence[int], rank: int, device: torch.device, spare: int | None = None
    ) -> None:
        self.rank = rank
        self.shapes = [SlotShape.of(size, rank, spare) for size in sizes]
        self._row_starts = [0, *itertools.accumulate(s.row_floats for s in self.shapes)]
        self._spectrum_starts = [0, *itertools.accumulate(s.spectrum_doubles for s in self.shapes)]
        self.rows = large_zeros(self._row_starts[-1], device)
        if not has_float64(device):
            device = torch.device("cpu")
        self.spectra = torch.zeros(self._spectrum_starts[-1], dtype=torch.float64, device=device)
        # Per slot: rows tracked, directions in effect, and the position in the repair cycle.
        self.counts = torch.zeros(len(sizes), 3, dtype=torch.int32, device=device)

    @property
    def working_dtype(self) -> torch.dtype:
        """The widest type that the rows' device can compute in."""
        return torch.float64 if self.spectra.device == self.rows.device else torch.float32

    def tensors(self) -> dict[str, Tensor]:
        return {"rows": self.rows, "spectra": self.spectra, "counts": self.counts}

    def slot_tensors(self, slot: int) -> dict[str, Tensor]:
        """One slot's part of `tensors()`, as views."""
        return {
            "rows": self.slot_rows(slot),
            "spectra": self.spectrum(slot).view(-1),
            "counts": self.counts[slot],
        }

    def slot_rows(self, slot: int) -> Tensor:
        return self.rows[self._row_starts[slot] : self._row_starts[slot + 1]]

    def spectrum(self, slot: int) -> Tensor:
        """A row of energies above the rotation."""
        capacity = self.shapes[slot].capacity
        spectrum = self.spectra[self._spectrum_starts[slot] : self._spectrum_starts[slot + 1]]
        return spectrum.view(capacity + 1, capacity)

    def take_columns(self, slot: int, other: Bases, source: int, columns: Tensor) -> None:
        """Learn what a slot of `other` knows of some of its columns.

        `columns` has, for each column here, the one there, or -1 for none.
        """
        count = other.tracked(source)
        if not count or not self.shapes[slot].capacity:
            return
        history = other.directions(source, count) * other.energies(source, count).sqrt()[:, None]
        columns = columns.to(history.device)
        history = history[:, columns].masked_fill_(columns < 0, 0)
        _, values, directions = torch.linalg.svd(history, full_matrices=False)
        kept = min(int((values > RANK_TOLERANCE * values[0]).sum()), self.shapes[slot].capacity)
        if kept:
            device = self.spectra.device
            self.store(slot, directions[:kept].to(device), values[:kept].square().to(device))

    def tracked(self, slot: int) -> int:
        return int(self.counts[slot, 0])

    def in_effect(self, slot: int) -> int:
        return int(self.counts[slot, 1])

    def energies(self, slot: int, count: int) -> Tensor:
        """The `count` largest squared singular values, in float64."""
        return self.spectrum(slot)[0, :count]

    def directions(self, slot: int, count: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """The `count` leading singular vectors, as the rows of a new matrix beside the spectra."""
        shape, tracked = self.shapes[slot], self.tracked(slot)
        rotation = self.spectrum(slot)[1 : 1 + count, :tracked]
        panels = self._panels(slot)[:, :tracked]
        result = self.spectra.new_empty((count, shape.size), dtype=dtype)
        # Piece by piece, so that a huge slot is never held in float64 as a whole.
        for first in range(0, shape.panels, 4096):
            rows = (
                panels[first : first + 4096].to(result.device).transpose(0, 1).double().flatten(1)
            )
            target = result[:, first * PANEL : (first + 4096) * PANEL]
            target.copy_((rotation @ rows)[:, : target.shape[1]])
        return result

    def store(self, slot: int, directions: Tensor, energies: Tensor) -> None:
        """Replace a slot by these singular vectors and squared singular values."""
        shape, count = self.shapes[slot], len(energies)
        padded = torch.nn.functional.pad(directions.float(), (0, -shape.size % PANEL))
        self._panels(slot)[:, :count] = padded.view(count, shape.panels, PANEL).transpose(0, 1)
        spectrum = self.spectrum(slot)
        spectrum[0, :count] = energies
        spectrum[1:].zero_().diagonal()[:count] = 1
        significant = (energies > RANK_TOLERANCE**2 * energies[0]).sum()
        self.counts[slot, 0] = count
        self.counts[slot, 1] = significant.clamp(max=shape.limit)

    def _panels(self, slot: int) -> Tensor:
        shape = self.shapes[slot]
        return self.slot_rows(slot).view(shape.panels, shape.capacity, PANEL)
