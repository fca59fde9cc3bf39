"""The twin's streaming SVD: adds a vector to each of many slots, with one solve for them all.

A vector g is first split as scale · (cB + r), where c are its dot products with the rows B. The
rest r is then nearly orthogonal to B, so the dot products among B and r tell all that is needed,
even in float32. The new rows are a mix of B and r.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ogl_ext.kernels.bases import RANK_TOLERANCE, Bases
from ogl_ext.kernels.small_matrices import beside_rows, beside_spectra, eigenpairs, first
from ogl_ext.kernels.tiles import Batch, Group, Vector, rounds, total

# These three are also in csrc/ogl/recipe.h.
_SMALLEST_NORM = 1e-30
_LARGEST_NORM = 1e36
_RESIDUAL_FLOOR = 1e-6


class _Measures(NamedTuple):
    """Stacks, with a matrix for each slot."""

    scale: Tensor
    amounts: Tensor  # c
    gram: Tensor  # BBᵀ
    overlap: Tensor  # rBᵀ
    square: Tensor  # rrᵀ


def learn(bases: Bases, vectors: Mapping[int, Vector], divisor: Tensor | None = None) -> None:
    """Add each vector, over `divisor`. If that is zero or not finite, its slot does not change."""
    for groups in rounds(bases, vectors):
        measures = [_measure(group) for group in groups]
        wanted = measures
        if divisor is not None:
            divisor = divisor.to(bases.rows.device)
            wanted = [each._replace(scale=each.scale / divisor) for each in measures]
        read = iter(beside_spectra(bases, list(itertools.chain.from_iterable(wanted))))
        problems = [
            _Problem(group, _Measures(*itertools.islice(read, len(_Measures._fields))))
            for group in groups
        ]
        solutions = eigenpairs([(problem.matrix, problem.used) for problem in problems])
        for group, each, problem, pairs in zip(groups, measures, problems, solutions, strict=True):
            mixing = beside_rows(bases, problem.conclude(*pairs))
            for batch, per_slot in group.batches(each.scale, each.amounts, mixing):
                _mix_rows(batch, *per_slot)


def _measure(group: Group) -> _Measures:
    of_batches = [_measure_batch(batch) for batch, _ in group.batches()]
    if len(of_batches) == 1:
        return of_batches[0]
    return _Measures(*map(torch.cat, zip(*of_batches, strict=True)))


def _measure_batch(batch: Batch) -> _Measures:
    scale = batch.largest()  # without it, squares could leave the range of float32

    def second_pass(start: int) -> tuple[Tensor, ...]:
        rows = batch.rows(start)
        rest = batch.without(_scaled(batch, start, scale), amounts, rows)
        return batch.dots(rows, rows), batch.dots(rest, rows), batch.dots(rest, rest)

    amounts = total(batch.dots(_scaled(batch, s, scale), batch.rows(s)) for s in batch.starts)
    sums = second_pass(0)
    for start in batch.starts[1:]:
        torch._foreach_add_(sums, second_pass(start))
    return _Measures(scale, amounts, *sums)


def _scaled(batch: Batch, start: int, scale: Tensor) -> Tensor:
    """A vector that is zero or not finite becomes zero."""
    vectors = batch.vectors(start)
    return (vectors / batch.spread(scale, vectors)).nan_to_num_(0, 0, 0)


def _mix_rows(batch: Batch, scale: Tensor, amounts: Tensor, mixing: Tensor) -> None:
    for start in batch.starts:
        rows = batch.rows(start)
        rest = batch.without(_scaled(batch, start, scale), amounts, rows)
        of_tiles = batch.spread(mixing, rows)
        batch.store_rows(start, (of_tiles[:, :, :-1] @ rows).addcmul_(of_tiles[:, :, -1:], rest))


class _Problem:
    """A group's eigenproblems, diag(energies, 0) + zzᵀ, in float64.

    Their coordinates are a slot's singular vectors, and then the new direction.
    """

    def __init__(self, group: Group, measures: _Measures) -> None:
        self._group = group
        self._spectra, self._counts = group.small_state()
        scale, amounts, gram, overlap, square = measures
        tracked = first(self._counts[:, 0], group.capacity)
        turn = self._spectra[:, 1:] * tracked[:, :, None]
        # One Newton–Schulz step undoes the rows' rounding to float32.
        turn = torch.baddbmm(turn, turn @ gram @ turn.mT, turn, beta=1.5, alpha=-0.5)
        inside = torch.baddbmm(overlap, amounts, gram) @ turn.mT
        missed = overlap @ turn.mT  # what the first subtraction left inside the basis
        outside = torch.baddbmm(square, missed, missed.mT, alpha=-1).clamp_(min=0)
        length, norm = outside.sqrt(), torch.baddbmm(outside, inside, inside.mT).sqrt_()
        is_new = length > _RESIDUAL_FLOOR * norm
        norm = (norm * scale).abs_()
        self._learns = (norm > _SMALLEST_NORM) & (norm < _LARGEST_NORM)

        # The coordinates, in terms of B and r.
        newest = pad(-(missed @ turn), (0, 1), value=1) / length
        self._frame = torch.cat([pad(turn, (0, 1)), torch.where(is_new, newest, 0)], 1)
        self.used = torch.cat([tracked, is_new[:, 0]], 1)
        z = torch.where(self._learns, torch.cat([inside, length * is_new], 2) * scale, 0)
        self.matrix = z.mT * z
        self.matrix.diagonal(dim1=1, dim2=2)[:, :-1].addcmul_(self._spectra[:, 0], tracked)

    def conclude(self, values: Tensor, vectors: Tensor) -> Tensor:
        """Store the new spectra and counts, and return the new rows in terms of B and r."""
        capacity, learns = self._group.capacity, self._learns
        tracked = self.used.sum(1, dtype=torch.int32).clamp_(max=capacity)
        kept = first(tracked, capacity)[:, :, None]
        energies = values[:, :capacity]
        significant = energies[:, : self._group.limit] > RANK_TOLERANCE**2 * energies[:, :1]
        counts = [tracked, significant.sum(1, dtype=torch.int32), self._counts[:, 2]]
        unchanged = torch.eye(capacity, capacity + 1, dtype=values.dtype, device=values.device)
        spectra = torch.cat([energies[:, None], unchanged[:, :-1] * kept], 1)
        self._group.store_small_state(
            torch.where(learns, spectra, self._spectra),
            torch.where(learns[:, 0], torch.stack(counts, 1), self._counts),
        )
        # The kernels rely on zeros in the rows that are not tracked.
        return torch.where(learns, vectors[:, :capacity] @ self._frame * kept, unchanged)
