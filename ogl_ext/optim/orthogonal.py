"""SGD whose weight changes are orthogonal to the leading directions of earlier gradients."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ogl_ext.kernels import plans
from ogl_ext.kernels.twin import Member, Settings
from ogl_ext.optim.base import ProtectingSGD
from ogl_ext.optim.space import GradientSpace


class OrthogonalSGD(ProtectingSGD):
    """SGD that projects each slot's final update away from its basis, then extends the basis.

    Args:
        params, lr, momentum, weight_decay, nesterov: as for `torch.optim.SGD`.
        rank: directions protected per slot; 0 gives plain SGD.
        slots: lists of tensors that share one basis; by default each tensor has its own.
            Parameters in no slot get plain SGD.
        commit: `step`, or `manual` for new gradients to take effect only at `commit()`.
        backend: `auto`, `native` or `torch`.
    """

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
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay, nesterov, commit)
        self._slots = None if slots is None else _checked_slots(slots, self._parameters())
        device = next((parameter.device for parameter in self._parameters()), "cpu")
        self._space = GradientSpace([], rank, device, backend)
        manual = commit == "manual"
        self._pending = GradientSpace([], rank, device, backend) if manual else self._space
        self._prepare()

    @property
    def space(self) -> GradientSpace:
        """The bases in effect. A slot's vector is its tensors' `reshape(-1)`, concatenated."""
        self._prepare_if_changed()
        return self._space

    @property
    def nbytes(self) -> int:
        """The fixed memory of the bases. Manual commits need two sets."""
        return sum(space.nbytes for space in self._spaces().values())

    def commit(self) -> None:
        """Let every gradient seen so far take effect. With `commit="step"` they already have."""
        if self._pending is not self._space:
            self._space._bases.copy_from(self._pending._bases)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_slots", "_space", "_pending")}
        return super().__getstate__() | own

    def _spaces(self) -> dict[str, GradientSpace]:
        pending = {} if self._pending is self._space else {"pending": self._pending}
        return {"space": self.space} | pending

    def _plan_step(self, members: dict[Tensor, Member]) -> None:
        slots = [[parameter] for parameter in members] if self._slots is None else self._slots
        sizes = [sum(tensor.numel() for tensor in slot) for slot in slots]
        self._space._refit(sizes, self._device)
        self._pending._refit(sizes, self._device)
        effective, learning = self._space._bases, self._pending._bases
        plain = dict(members)
        protected = [
            [plain.pop(tensor) for tensor in slot] if shape.capacity else []
            for slot, shape in zip(slots, effective.shapes, strict=True)
        ]
        every_slot = protected + [[member] for member in plain.values()]
        self._plan = plans.step_plan(self._space.backend, effective, learning, every_slot)

    def _run_step(
        self, groups: list[Settings], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> bool:
        return self._plan.step(groups, grad_scale, found_inf)

    def _protection_state(self) -> dict[str, Any]:
        return {name: space.state_dict() for name, space in self._spaces().items()}

    def _check_protection(self, saved: Mapping[str, Any]) -> None:
        for name, space in self._spaces().items():
            space._check_saved(saved.get(name))

    def _load_protection(self, saved: Mapping[str, Any]) -> None:
        for name, space in self._spaces().items():
            space.load_state_dict(saved[name])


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
