"""Optimizers whose weight changes are orthogonal to the main directions of earlier gradients."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ogl_ext.kernels import plans
from ogl_ext.kernels.bases import Bases, copy_tensors
from ogl_ext.kernels.rules import AdamWSettings, Member, Settings, SgdSettings
from ogl_ext.optim.base import RESIZED, ProtectingOptimizer
from ogl_ext.optim.rules import AdamW, Sgd
from ogl_ext.optim.saved_state import (
    Protections,
    check_counts,
    check_entries,
    check_spare,
    check_tensor,
    spare_entry,
)
from ogl_ext.optim.space import GradientSpace

# A slot's tensors, in order, with their sizes.
_Sizes = dict[Tensor, int]


class OrthogonalOptimizer(ProtectingOptimizer):
    """The slots and their bases, under any rule."""

    _PICKLED = "_slots", "_held", "_space", "_pending"

    def __init__(
        self,
        params: ParamsT,
        defaults: Settings,
        rank: int,
        slots: Iterable[Iterable[Tensor]] | None,
        commit: str,
        backend: str,
        spare: int | None = None,
    ) -> None:
        super().__init__(params, defaults, commit)
        self._slots = None if slots is None else _checked_slots(slots, self._parameters())
        device = next((parameter.device for parameter in self._parameters()), "cpu")
        self._space = GradientSpace([], rank, device, backend, spare)
        manual = commit == "manual"
        self._pending = GradientSpace([], rank, device, backend, spare) if manual else self._space
        # Whose bases the spaces hold. Wrappers such as Lightning's share it: change it in place.
        self._held: list[_Sizes] = []
        self._prepare()

    @property
    def space(self) -> GradientSpace:
        """The bases in effect. A slot's vector is its tensors' `reshape(-1)`, concatenated."""
        self._prepare_if_changed()
        return self._space

    @property
    def nbytes(self) -> int:
        """The fixed memory of the bases. Manual commits need two sets."""
        self._prepare_if_changed()
        return sum(space.nbytes for space in self._spaces().values())

    def commit(self) -> None:
        """Let every gradient seen so far take effect. With `commit="step"` they already have."""
        if self._pending is not self._space:
            copy_tensors(self._space._bases.tensors(), self._pending._bases.tensors())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_held"):  # pickled by release 0.1
            slots = self._current_slots(dict.fromkeys(self._parameters()))
            self._held = list(map(_sizes, slots[: len(self._space)]))

    def _spaces(self) -> dict[str, GradientSpace]:
        pending = {} if self._pending is self._space else {"pending": self._pending}
        return {"space": self._space} | pending

    def _current_slots(self, members: Collection[Tensor]) -> list[list[Tensor]]:
        if self._slots is None:
            return [[parameter] for parameter in members]
        slots = [[tensor for tensor in slot if tensor in members] for slot in self._slots]
        return [now for now, given in zip(slots, self._slots, strict=True) if now or not given]

    def _check_sizes(self, parameters: set[Tensor]) -> None:
        held = (item for slot in self._held for item in slot.items())
        if any(tensor in parameters and tensor.numel() != size for tensor, size in held):
            raise ValueError(RESIZED)

    def _follow(self, slots: list[_Sizes]) -> None:
        """Give each slot what was learned about its tensors, wherever they were until now."""
        unchanged = list(map(_identity, slots)) == list(map(_identity, self._held))
        if unchanged and self._device == self._space.device:
            return
        places = {tensor: index for index, slot in enumerate(self._held) for tensor in slot}
        for space in self._spaces().values():
            previous = space._bases
            space._allocate([sum(slot.values()) for slot in slots], self._device)
            for index, slot in enumerate(slots):
                source = next((places[tensor] for tensor in slot if tensor in places), None)
                if source is None:
                    continue
                if _identity(slot) == _identity(self._held[source]):
                    copy_tensors(space._bases.slot_tensors(index), previous.slot_tensors(source))
                else:
                    columns = _columns(slot, among=self._held[source])
                    space._bases.take_columns(index, previous, source, columns)
        self._held[:] = slots

    def _plan_step(self, members: dict[Tensor, Member]) -> plans.StepPlan:
        slots = self._current_slots(members)
        self._follow(list(map(_sizes, slots)))
        effective, learning = self._space._bases, self._pending._bases
        plain = dict(members)
        protected = [
            [plain.pop(tensor) for tensor in slot] if shape.capacity else []
            for slot, shape in zip(slots, effective.shapes, strict=True)
        ]
        every_slot = protected + [[member] for member in plain.values()]
        return plans.step_plan(
            self._space.backend, effective, learning, every_slot, self._RULE.name
        )

    def _learning_slots(self) -> list[int]:
        return [slot for slot, shape in enumerate(self._space._bases.shapes) if shape.capacity]

    def _protections(self) -> Protections:
        bases = {name: space._bases for name, space in self._spaces().items()}
        slots = self._learning_slots()
        return {next(iter(self._held[slot])): self._saved_slot(slot, bases) for slot in slots}

    def _saved_slot(self, slot: int, bases: Mapping[str, Bases]) -> dict[str, Any]:
        tensors = {name: each.slot_tensors(slot) for name, each in bases.items()}
        return (
            {"rank": self._space.rank, "size": self._space.sizes[slot]}
            | spare_entry(self._space.spare)
            | tensors
        )

    def _protections_of_format_1(self, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
        bases = {}
        for name, space in self._spaces().items():
            loaded = GradientSpace(space.sizes, space.rank, "cpu", "torch", space.spare)
            loaded.load_state_dict(saved.get(name, {}))
            bases[name] = loaded._bases
        return [self._saved_slot(slot, bases) for slot in self._learning_slots()]

    def _check_protections(self, saved: list[dict[str, Any]]) -> None:
        for slot, entry in zip(self._learning_slots(), saved, strict=True):
            expected = {"rank": self._space.rank, "size": self._space.sizes[slot]}
            check_entries(entry, f"basis of slot {slot}", **expected)
            check_spare(
                entry, [self._space._bases.shapes[slot]], self._space.rank, self._space.spare
            )
            for name, space in self._spaces().items():
                for key, tensor in space._bases.slot_tensors(slot).items():
                    check_tensor(entry.get(name, {}).get(key), tensor, f"{key!r} of slot {slot}")
                check_counts(entry[name]["counts"].tolist(), space._bases.shapes[slot])

    def _load_protections(self, saved: list[dict[str, Any]]) -> None:
        for slot, entry in zip(self._learning_slots(), saved, strict=True):
            for name, space in self._spaces().items():
                copy_tensors(space._bases.slot_tensors(slot), entry[name])


class OrthogonalSGD(OrthogonalOptimizer):
    """SGD that projects each slot's final update away from its basis, then extends the basis.

    Args:
        params, lr, momentum, weight_decay, nesterov: as for `torch.optim.SGD`.
        rank: directions protected per slot; 0 gives plain SGD.
        slots: lists of tensors that share one basis; by default each tensor has its own.
            Parameters in no slot get plain SGD.
        commit: `step`, or `manual` for new gradients to take effect only at `commit()`.
        backend: `auto`, `native` or `torch`.
        spare: directions tracked beyond `rank`, as for `GradientSpace`.
    """

    _RULE = Sgd()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.025,
        momentum: float = 0.9,
        weight_decay: float = 3e-4,
        nesterov: bool = False,
        rank: int = 4,
        slots: Iterable[Iterable[Tensor]] | None = None,
        commit: str = "step",
        backend: str = "auto",
        spare: int | None = None,
    ) -> None:
        defaults = SgdSettings(lr, momentum, weight_decay, nesterov)
        super().__init__(params, defaults, rank, slots, commit, backend, spare)


class OrthogonalAdamW(OrthogonalOptimizer):
    """AdamW that projects each slot's final update away from its basis, then extends the basis.

    The final update includes Adam's scaling and the decay. The basis learns the raw gradient.

    Args:
        params, lr, betas, eps, weight_decay: as for `torch.optim.AdamW`.
        rank, slots, commit, backend, spare: as for `OrthogonalSGD`. Rank 0 gives plain AdamW,
            which is also what parameters in no slot get.
    """

    _RULE = AdamW()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        rank: int = 4,
        slots: Iterable[Iterable[Tensor]] | None = None,
        commit: str = "step",
        backend: str = "auto",
        spare: int | None = None,
    ) -> None:
        defaults = AdamWSettings(lr, betas, eps, weight_decay)
        super().__init__(params, defaults, rank, slots, commit, backend, spare)


def _sizes(slot: list[Tensor]) -> _Sizes:
    return {tensor: tensor.numel() for tensor in slot}


def _identity(slot: _Sizes) -> list[int]:
    return list(map(id, slot))


def _columns(slot: _Sizes, among: _Sizes) -> Tensor:
    """For each value of `slot`, its position in the vector of `among`, or -1."""
    pieces = torch.arange(sum(among.values())).split(list(among.values()))
    known = dict(zip(among, pieces, strict=True))
    return torch.cat([known.get(tensor, torch.full((size,), -1)) for tensor, size in slot.items()])


def _checked_slots(
    slots: Iterable[Iterable[Tensor]], parameters: list[Tensor]
) -> list[list[Tensor]]:
    # Iterating over a tensor would give its rows, so a bare one is a slot of its own.
    lists = [[slot] if isinstance(slot, Tensor) else list(slot) for slot in slots]
    known, seen = set(parameters), set()
    for index, slot in enumerate(lists):
        for tensor in slot:
            if tensor not in known:
                raise ValueError(f"slot {index} has a tensor that is not among the parameters")
            if tensor in seen:
                raise ValueError(f"slot {index} has a tensor that is already in a slot")
            seen.add(tensor)
    return lists
