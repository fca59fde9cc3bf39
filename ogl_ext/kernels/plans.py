"""Plans: tensors validated once, then run many times on the chosen back end."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ogl_ext.kernels.bases import Bases
from ogl_ext.kernels.loader import native
from ogl_ext.kernels.rules import Member, Settings
from ogl_ext.kernels.twin import TwinStepPlan, Vectors, orthogonal


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` the current one, as a CUDA launch needs."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class NativeSpacePlan:
    """Updates and projections of free-standing vectors."""

    def __init__(self, bases: Bases, device: torch.device) -> None:
        self._bases = bases
        self._device = device
        self._plan = self._planned()

    def update(self, vectors: Vectors) -> None:
        self._run("update", tuple(vectors))

    def project(self, vectors: Vectors) -> None:
        self._run("project", tuple(vectors))

    def _run(self, operation: str, vectors: Vectors) -> None:
        with on_device(self._device):
            while not getattr(self._plan, operation)(vectors):  # the bases have moved in memory
                self._plan = self._planned()

    def _planned(self) -> Any:
        with on_device(self._device):
            return native().SpacePlan(self._bases.shapes, tuple(self._bases.tensors().values()))


class FilterSetup(NamedTuple):
    """What a step of ogl-filter adds to a plan. Each of its slots is one tensor."""

    # Of each of the first slots: the covariance and the filter, or () to leave it to the twin.
    matrices: list[tuple[Tensor, ...]]
    decay: float
    keeps_norm: bool
    on_filtered: Callable[[int], None]  # is told of each slot that the kernels have filtered


class NativeStepPlan:
    """The steps of `twin`, on the kernels.

    The twin takes the slots that they leave: one where only some tensors have a gradient, one with
    a tensor in an unusual order in memory, and the large layers and the vectors of ogl-filter.
    """

    def __init__(
        self,
        effective: Bases,
        learning: Bases,
        twin: TwinStepPlan,
        rule: str,
        filters: FilterSetup | None = None,
    ) -> None:
        self._device, self._twin, self._filters = effective.rows.device, twin, filters
        ranks = [(shape.limit, shape.capacity) for shape in effective.shapes]
        ranks += [(0, 0)] * (len(twin.slots) - len(ranks))
        slots = [(*rank, members) for rank, members in zip(ranks, twin.slots, strict=True)]
        tensors = {bases: tuple(bases.tensors().values()) for bases in (effective, learning)}
        filtering = (filters.matrices, filters.decay, filters.keeps_norm) if filters else ()
        with on_device(self._device):
            self._plan = native().StepPlan(
                slots, tensors[effective], tensors[learning], *filtering, rule=rule
            )
        self.same_objects = native().same_objects

    def step(
        self, groups: list[Settings], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> bool:
        """Returns False, having changed nothing, if a tensor was replaced and the plan is stale."""
        with on_device(self._device):
            outcome = self._plan.step(groups, grad_scale, found_inf)
        if outcome is None:
            return False
        left, filtered = outcome
        if left:
            self._twin.step_slots(left, groups, grad_scale, found_inf)
        # Counted as the twin counts, which sees a skipped step only on the CPU.
        if self._filters and (found_inf is None or not (found_inf.is_cpu and found_inf)):
            for slot in filtered:
                self._filters.on_filtered(slot)
        return True


StepPlan = NativeStepPlan | TwinStepPlan


def step_plan(
    backend: str, effective: Bases, learning: Bases, slots: list[list[Member]], rule: str
) -> StepPlan:
    """Orthogonal steps. `rule` is `sgd` or `adamw`, and each step takes that kind of settings."""
    twin = TwinStepPlan(slots, orthogonal(effective, learning))
    return twin if backend == "torch" else NativeStepPlan(effective, learning, twin, rule)
