"""The kernels in plain torch: the same interface and memory, computed directly in float64."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ogl_ext.kernels.bases import RANK_TOLERANCE, Bases
from ogl_ext.kernels.rules import BUFFERS, Member, Settings

# These three are also in csrc/ogl/recipe.h.
_SMALLEST_NORM = 1e-30
_LARGEST_NORM = 1e36
_RESIDUAL_FLOOR = 1e-6

Vectors = Sequence[Tensor | None]
# Given a slot, and its active members' updates and gradients: learns from the gradients, and
# returns what to subtract from those members.
UpdateRule = Callable[[int, list[Tensor], list[Tensor]], list[Tensor]]


def learn(bases: Bases, slot: int, vector: Tensor) -> None:
    """Add one vector to a slot's streaming SVD."""
    vector = vector.to(bases.rows.device).double()
    norm = vector.norm()
    if not bases.shapes[slot].capacity or not _SMALLEST_NORM < norm < _LARGEST_NORM:
        return
    tracked = bases.tracked(slot)
    rows = bases.directions(slot, tracked)
    rows = 1.5 * rows - 0.5 * (rows @ rows.T) @ rows  # undoes the rounding to float32
    inside = rows @ vector
    residual = _outside(rows, vector)
    energies = bases.energies(slot, tracked)
    length = residual.norm()
    if length > _RESIDUAL_FLOOR * norm:
        rows = torch.cat([rows, (residual / length)[None]])
        inside = torch.cat([inside, length[None]])
        energies = torch.cat([energies, energies.new_zeros(1)])
    values, vectors = torch.linalg.eigh(energies.diag() + inside.outer(inside))
    kept = bases.shapes[slot].capacity
    bases.store(slot, vectors.T.flip(0)[:kept] @ rows, values.flip(0)[:kept].clamp(min=0))


def projected(bases: Bases, slot: int, vector: Tensor, columns: Tensor | None = None) -> Tensor:
    """`vector` without its part inside the basis. It covers only `columns`, if they are given."""
    rows = bases.directions(slot, bases.in_effect(slot))
    if not len(rows) or not vector.isfinite().all():
        return vector
    if columns is not None:
        _, values, rows = torch.linalg.svd(rows[:, columns.to(rows.device)], full_matrices=False)
        rows = rows[values > RANK_TOLERANCE]
    return _outside(rows, vector.to(rows.device).double()).float().to(vector.device)


def _outside(rows: Tensor, vector: Tensor) -> Tensor:
    for _ in range(2):  # the second round removes what rounding left of the first
        vector = vector - (rows @ vector) @ rows
    return vector


def _check_storage(tensor: Tensor, name: str) -> None:
    """Torch's own operations crash on a storage that was shrunk or freed."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = 4 * (int(tensor.storage_offset()) + last + 1)
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed:
        raise ValueError(f"{name} reaches past the end of its storage")


def _refuse_overlaps(active: list[tuple[int, Tensor]]) -> None:
    spans = sorted((v.data_ptr(), v.nbytes, slot) for slot, v in active if len(v) and v.data_ptr())
    for (start, length, one), (following, _, other) in itertools.pairwise(spans):
        if start + length > following:
            low, high = sorted((one, other))
            raise ValueError(
                f"the vectors of slots {low} and {high} share memory; clone one of them"
            )


def _unscaled_gradient(member: Member, grad_scale: Tensor | None) -> Tensor:
    parameter, gradient = member.parameter, member.parameter.grad
    assert gradient is not None
    if gradient.layout != torch.strided:
        raise ValueError(f"a gradient must be a dense tensor, not {gradient.layout}")
    if gradient.dtype != torch.float32:
        raise TypeError(f"a gradient must be float32, not {gradient.dtype}")
    if gradient.shape != parameter.shape:
        shapes = tuple(parameter.shape), tuple(gradient.shape)
        raise ValueError("a gradient must have shape {}, not {}".format(*shapes))
    _check_storage(parameter, "a parameter")
    _check_storage(gradient, "a gradient")
    for buffer in map(member.state.get, BUFFERS):
        if isinstance(buffer, Tensor):
            _check_storage(buffer, "a tensor of the optimizer's state")
    return gradient if grad_scale is None else gradient / grad_scale


class TwinSpacePlan:
    """Updates and projections of free-standing vectors."""

    def __init__(self, bases: Bases, device: torch.device) -> None:
        self._bases = bases
        self._device = device

    @torch.no_grad()
    def update(self, vectors: Vectors) -> None:
        for slot, vector in self._active(vectors):
            learn(self._bases, slot, vector)

    @torch.no_grad()
    def project(self, vectors: Vectors) -> None:
        active = self._active(vectors)
        _refuse_overlaps(active)
        for slot, vector in active:
            vector.copy_(projected(self._bases, slot, vector))

    def _active(self, vectors: Vectors) -> list[tuple[int, Tensor]]:
        shapes = self._bases.shapes
        if len(vectors) != len(shapes):
            raise ValueError(f"expected {len(shapes)} vectors, one per slot, not {len(vectors)}")
        active = [(slot, vector) for slot, vector in enumerate(vectors) if vector is not None]
        for slot, vector in active:
            name, size = f"the vector of slot {slot}", shapes[slot].size
            if not isinstance(vector, Tensor):
                raise TypeError(f"{name} must be a torch.Tensor, not {type(vector).__name__}")
            if vector.device != self._device:
                raise ValueError(f"{name} must be on {self._device}, not {vector.device}")
            if vector.dtype != torch.float32:
                raise TypeError(f"{name} must be float32, not {vector.dtype}")
            if vector.shape != (size,):
                raise ValueError(f"{name} must have shape ({size},), not {tuple(vector.shape)}")
            if vector.layout != torch.strided or not vector.is_contiguous():
                raise ValueError(f"{name} must be dense and contiguous")
            _check_storage(vector, name)
        return active


class TwinStepPlan:
    """Steps over slots of members, in which `protect` changes each slot's final update."""

    def __init__(self, slots: list[list[Member]], protect: UpdateRule) -> None:
        self.slots = slots
        self._protect = protect
        self._planned = [(member, self._facts(member)) for members in slots for member in members]

    def step(
        self, groups: list[Settings], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> bool:
        """Returns False, having changed nothing, if a tensor was replaced and the plan is stale."""
        for member, facts in self._planned:
            if member.parameter.grad is not None and self._facts(member) != facts:
                return False
        self.step_slots(range(len(self.slots)), groups, grad_scale, found_inf)
        return True

    @torch.no_grad()
    def step_slots(
        self,
        slots: Iterable[int],
        groups: list[Settings],
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> None:
        skip = None if found_inf is None else found_inf != 0
        if skip is not None and skip.is_cpu:  # where reading the flag costs nothing
            if skip:
                return
            skip = None
        work = []
        for slot in slots:  # every gradient is checked before anything changes
            active = [member for member in self.slots[slot] if member.parameter.grad is not None]
            if active:
                gradients = [_unscaled_gradient(member, grad_scale) for member in active]
                work.append((slot, active, gradients))
        for slot, active, gradients in work:
            updates = [
                groups[member.group].update(member, gradient, skip)
                for member, gradient in zip(active, gradients, strict=True)
            ]
            if skip is not None:  # nothing is learned from a zero gradient
                gradients = [gradient.masked_fill(skip, 0) for gradient in gradients]
            updates = self._protect(slot, updates, gradients)
            for member, update in zip(active, updates, strict=True):
                member.parameter.sub_(update if skip is None else update.masked_fill(skip, 0))

    @staticmethod
    def _facts(member: Member) -> tuple[Any, ...]:
        parameter, buffers = member.parameter, map(member.state.get, BUFFERS)
        return parameter.device, parameter.dtype, parameter.shape, *map(id, buffers)


def orthogonal(effective: Bases, learning: Bases, slots: list[list[Member]]) -> UpdateRule:
    """OGL. `slots` lists the members of each slot of the bases, then plain ones."""

    def protect(slot: int, updates: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        if slot >= len(effective.shapes):
            return updates
        update = torch.cat([tensor.reshape(-1) for tensor in updates])
        gradient = torch.cat([tensor.reshape(-1) for tensor in gradients])
        columns = None
        if len(updates) < len(slots[slot]):
            # Members without a gradient must not move, so the rest is made orthogonal on its own.
            parameters = [member.parameter for member in slots[slot]]
            columns = torch.cat([torch.full((p.numel(),), p.grad is not None) for p in parameters])
            gradient = gradient.new_zeros(len(columns)).masked_scatter(
                columns.to(gradient.device), gradient
            )
        update = projected(effective, slot, update, columns)
        learn(learning, slot, gradient)
        pieces = update.split([tensor.numel() for tensor in updates])
        return [piece.view(like.shape) for piece, like in zip(pieces, updates, strict=True)]

    return protect
