"""The twin's float64 work on small matrices, and the only places where it waits for a device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ogl_ext.kernels.bases import Bases
from ogl_ext.kernels.flat import joined, split_like

# Above this side, torch 2.11 solves a batch on CUDA one matrix at a time, which is slower than
# the host. See `linalg_eigh_cusolver` in its BatchLinearAlgebraLib.cpp.
_LARGEST_BATCHED = 32


def beside_spectra(bases: Bases, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Measurements in float64. A device that lacks it hands them to the host, in one read."""
    if bases.working_dtype == torch.float64:
        return tensors
    return split_like(joined(tensors).to(bases.spectra.device).double(), tensors)


def beside_rows(bases: Bases, tensor: Tensor) -> Tensor:
    return _sent(tensor.to(bases.working_dtype), bases.rows.device)


def first(counts: Tensor, length: int) -> Tensor:
    """For each count, `length` flags of which that many are set."""
    return torch.arange(length, device=counts.device) < counts[:, None]


def eigenpairs(problems: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Descending eigenvalues, and eigenvectors as rows, for stacks of any sides, in one solve.

    A problem is a stack of positive semi-definite matrices, and flags for the coordinates that
    are in use. The others must hold zeros. They come last, with eigenvalues of 0.
    """
    side = max(used.shape[1] for _, used in problems)
    matrices = torch.cat([_padded(stack, side, 2) for stack, _ in problems])
    unused = ~torch.cat([_padded(used, side, 1) for _, used in problems])
    diagonals = matrices.diagonal(dim1=1, dim2=2)
    traces = diagonals.sum(1, keepdim=True).clamp_(min=torch.finfo(torch.float64).tiny)
    matrices /= traces[:, None]
    diagonals.masked_fill_(unused, -1)  # so that they cannot mix with a true eigenvalue of 0
    solved = torch.linalg.eigh(matrices.cpu() if side > _LARGEST_BATCHED else matrices)
    values, vectors = (_sent(tensor, matrices.device) for tensor in solved)
    values, vectors = values.flip(1).clamp_(min=0).mul_(traces), vectors.mT.flip(1)
    results, start = [], 0
    for _, used in problems:
        end, own = start + len(used), used.shape[1]
        results.append((values[start:end, :own], vectors[start:end, :own, :own]))
        start = end
    return results


def _padded(stack: Tensor, side: int, dimensions: int) -> Tensor:
    missing = side - stack.shape[1]
    return pad(stack, (0, missing) * dimensions) if missing else stack


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    # CUDA takes its own copy of pageable memory before it returns. Other devices may read the
    # source later, when it has been freed.
    return tensor.to(device, non_blocking=device.type == "cuda")
