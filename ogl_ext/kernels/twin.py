"""The kernels in plain torch: the same interface and memory, in a few batched operations."""

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ogl_ext.kernels.bases import Bases
from ogl_ext.kernels.flat import copy_each, joined, portions, split_like, subtract_each
from ogl_ext.kernels.learning import learn
from ogl_ext.kernels.projection import project_
from ogl_ext.kernels.rules import BUFFERS, Member, Settings
from ogl_ext.kernels.tiles import Vector

# Updates are computed for about this many weights at a time, which bounds their memory.
_JOINED_WEIGHTS = 2**20

Vectors = Sequence[Tensor | None]


class Protection(NamedTuple):
    """What a step does beyond its rule, in its first `slots` slots."""

    slots: int
    # Changes the final updates of some slots, in place.
    apply: Callable[[Mapping[int, Vector]], None]
    # Then takes all their gradients, and what to divide those by: NaN in a skipped step.
    learn: Callable[[Mapping[int, Vector], Tensor | None], None]


def orthogonal(effective: Bases, learning: Bases) -> Protection:
    """OGL."""
    return Protection(len(effective.shapes), partial(project_, effective), partial(learn, learning))


@contextlib.contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Neither autograd nor the caller's autocast."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def _check_storage(tensor: Tensor, name: str) -> None:
    """Torch's own operations crash on a storage that was shrunk or freed."""
    reach = tensor.numel()
    if not reach:
        return
    if not tensor.is_contiguous():
        reach = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    if tensor.untyped_storage().nbytes() < 4 * (tensor.storage_offset() + reach):
        raise ValueError(f"{name} reaches past the end of its storage")


def _refuse_overlaps(active: list[tuple[int, Tensor]]) -> None:
    spans = sorted((v.data_ptr(), v.nbytes, slot) for slot, v in active if len(v) and v.data_ptr())
    for (start, length, one), (following, _, other) in itertools.pairwise(spans):
        if start + length > following:
            low, high = sorted((one, other))
            raise ValueError(
                f"the vectors of slots {low} and {high} share memory; clone one of them"
            )


def _checked_gradient(member: Member) -> Tensor:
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
    return gradient


class TwinSpacePlan:
    """Updates and projections of free-standing vectors."""

    def __init__(self, bases: Bases, device: torch.device) -> None:
        self._bases = bases
        self._device = device

    def update(self, vectors: Vectors) -> None:
        with plain_arithmetic(self._device):
            learn(self._bases, {slot: [vector] for slot, vector in self._active(vectors)})

    def project(self, vectors: Vectors) -> None:
        active = self._active(vectors)
        _refuse_overlaps(active)
        with plain_arithmetic(self._device):
            project_(self._bases, {slot: [vector] for slot, vector in active})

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


class _Active(NamedTuple):
    slot: int
    member: Member
    gradient: Tensor


class TwinStepPlan:
    """Steps over slots of members, in which `protection` changes each slot's final update."""

    def __init__(self, slots: list[list[Member]], protection: Protection) -> None:
        self.slots = slots
        self._protection = protection
        self._planned = [(member, self._facts(member)) for members in slots for member in members]

    @staticmethod
    def same_objects(parts: list[Sequence[Tensor]], whole: list[Tensor]) -> bool:
        """Whether `parts`, joined, hold the very tensors of `whole`, which is as long."""
        return all(map(operator.is_, itertools.chain.from_iterable(parts), whole, strict=True))

    def step(
        self, groups: list[Settings], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> bool:
        """Returns False, having changed nothing, if a tensor was replaced and the plan is stale."""
        for member, facts in self._planned:
            if member.parameter.grad is not None and self._facts(member) != facts:
                return False
        self.step_slots(range(len(self.slots)), groups, grad_scale, found_inf)
        return True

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
        # Every gradient is checked before anything changes.
        active = [
            _Active(slot, member, _checked_gradient(member))
            for slot in slots
            for member in self.slots[slot]
            if member.parameter.grad is not None
        ]
        if not active:
            return
        by_slot = [list(same) for _, same in itertools.groupby(active, lambda one: one.slot)]
        with plain_arithmetic(active[0].gradient.device):
            for portion in portions(by_slot, _weights, _JOINED_WEIGHTS):
                self._move(itertools.chain.from_iterable(portion), groups, grad_scale, skip)
            if gradients := self._vectors(active, [one.gradient for one in active]):
                divisor = grad_scale
                if skip is not None:
                    divisor = active[0].gradient.new_ones(()) if divisor is None else divisor
                    divisor = divisor.masked_fill(skip, torch.nan)
                self._protection.learn(gradients, divisor)

    def _move(
        self,
        active: Iterable[_Active],
        groups: list[Settings],
        grad_scale: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        by_group = defaultdict(list)
        for one in active:
            by_group[one.member.group].append(one)
        ordered = list(itertools.chain.from_iterable(by_group.values()))
        weights = [one.member.parameter for one in ordered]
        update = joined(
            [_update(groups[i], same, grad_scale, skip) for i, same in by_group.items()]
        )
        updates = split_like(update, weights)
        self._protection.apply(self._vectors(ordered, updates))
        if skip is not None:
            update.masked_fill_(skip, 0)
        subtract_each(weights, updates)

    def _vectors(self, active: list[_Active], tensors: Sequence[Tensor]) -> dict[int, Vector]:
        """A tensor for each active member, arranged as the vectors of the protected slots."""
        parts = {id(one.member): tensor for one, tensor in zip(active, tensors, strict=True)}
        slots = dict.fromkeys(one.slot for one in active if one.slot < self._protection.slots)
        return {
            slot: [parts.get(id(member), member.parameter.numel()) for member in self.slots[slot]]
            for slot in slots
        }

    @staticmethod
    def _facts(member: Member) -> tuple[Any, ...]:
        parameter, buffers = member.parameter, map(member.state.get, BUFFERS)
        return parameter.device, parameter.dtype, parameter.shape, *map(id, buffers)


def _weights(active: list[_Active]) -> int:
    return sum(one.gradient.numel() for one in active)


def _update(
    settings: Settings, active: list[_Active], grad_scale: Tensor | None, skip: Tensor | None
) -> Tensor:
    """Apply the rule to members of one group as if they were one tensor."""
    members = [one.member for one in active]
    gradient = joined([one.gradient for one in active])
    if grad_scale is not None:
        gradient = gradient / grad_scale
    buffers = {key: [member.state[key] for member in members] for key in settings.buffers}
    state = {key: joined(tensors) for key, tensors in buffers.items()}
    weights = joined([member.parameter for member in members])
    sizes = [member.parameter.numel() for member in members]
    update = settings.update(Member(weights, state, members[0].group), gradient, skip, sizes)
    for key, tensors in buffers.items():
        copy_each(tensors, split_like(state[key], tensors))
    return update
