"""The twin's projection of many slots' vectors away from their bases."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ogl_ext.kernels.bases import RANK_TOLERANCE, Bases
from ogl_ext.kernels.small_matrices import beside_rows, beside_spectra, eigenpairs, first
from ogl_ext.kernels.tiles import Batch, Group, Vector, rounds, total


def project_(bases: Bases, vectors: Mapping[int, Vector]) -> None:
    """Remove each vector's part inside its basis. One that is not finite stays as it is.

    A vector that lacks some columns is made orthogonal to the basis within those that it has.
    """
    partial = {slot: v for slot, v in vectors.items() if any(isinstance(part, int) for part in v)}
    whole = {slot: vector for slot, vector in vectors.items() if slot not in partial}
    for groups in rounds(bases, whole):
        for group in groups:
            _remove(group, _in_effect(group)[0], is_partial=False)
    for groups in rounds(bases, partial):
        for group, mixing in zip(groups, _within_columns(bases, groups), strict=True):
            _remove(group, mixing, is_partial=True)


def _in_effect(group: Group) -> tuple[Tensor, Tensor]:
    """The matrices that turn the rows into the directions in effect, and flags for those."""
    spectra, counts = group.small_state()
    used = first(counts[:, 1], group.limit)
    return spectra[:, 1 : 1 + group.limit] * used[:, :, None], used


def _within_columns(bases: Bases, groups: list[Group]) -> list[Tensor]:
    """Such matrices for the directions cut down to the vectors' columns, and made orthonormal."""
    grams = beside_spectra(bases, [_partial_grams(group) for group in groups])
    mixings, flags = zip(*map(_in_effect, groups), strict=True)
    overlaps = [mixing @ gram @ mixing.mT for mixing, gram in zip(mixings, grams, strict=True)]
    solutions = eigenpairs(list(zip(overlaps, flags, strict=True)))
    floor = max(RANK_TOLERANCE**2, 16 * torch.finfo(bases.working_dtype).eps)
    return [
        torch.where(values > floor, values.rsqrt(), 0)[:, :, None] * (vectors @ mixing)
        for mixing, (values, vectors) in zip(mixings, solutions, strict=True)
    ]


def _partial_grams(group: Group) -> Tensor:
    grams = []
    for batch, _ in group.batches():
        pieces = (_rows(batch, start, is_partial=True) for start in batch.starts)
        grams.append(total(batch.dots(rows, rows) for rows in pieces))
    return torch.cat(grams)


def _rows(batch: Batch, start: int, is_partial: bool) -> Tensor:
    return batch.rows(start) * batch.present(start) if is_partial else batch.rows(start)


def _remove(group: Group, mixings: Tensor, is_partial: bool) -> None:
    for batch, (mixing,) in group.batches(beside_rows(group.bases, mixings)):
        _remove_from_batch(batch, mixing, is_partial)


def _remove_from_batch(batch: Batch, mixing: Tensor, is_partial: bool) -> None:
    removed: list[Tensor] = []

    def rest(start: int) -> tuple[Tensor, Tensor, Tensor]:
        given, rows = batch.vectors(start), _rows(batch, start, is_partial)
        vectors = given
        for amounts in removed:
            vectors = batch.without(vectors, amounts, rows)
        return vectors, rows, given

    for _ in range(2):  # the second round removes what rounding left of the first
        dots = total(batch.dots(vectors, rows) for vectors, rows, _ in map(rest, batch.starts))
        removed.append(dots @ mixing.mT @ mixing)
    is_finite = batch.largest() < torch.inf
    for start in batch.starts:
        vectors, _, given = rest(start)
        batch.store_vectors(start, torch.where(batch.spread(is_finite, given), vectors, given))
