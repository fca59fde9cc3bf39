"""Plans: tensors validated once, then run many times on the chosen back end."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ogl_ext.kernels.bases import Bases
from ogl_ext.kernels.loader import native
from ogl_ext.kernels.twin import (
    Member,
    Settings,
    TorchStepPlan,
    TwinSpacePlan,
    TwinStepPlan,
    Vectors,
)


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


class NativeStepPlan:
    """Orthogonal steps, with the arguments of `TwinStepPlan`.

    The twin takes the rare slots that the kernels leave: one where only some tensors have a
    gradient, or with a tensor in an unusual order in memory.
    """

    def __init__(self, effective: Bases, learning: Bases, slots: list[list[Member]]) -> None:
        self._device = effective.rows.device
        self._twin = TwinStepPlan(effective, learning, slots)
        ranks = [(shape.limit, shape.capacity) for shape in effective.shapes]
        ranks += [(0, 0)] * (len(slots) - len(ranks))
        tensors = {bases: tuple(bases.tensors().values()) for bases in (effective, learning)}
        with on_device(self._device):
            self._plan = native().StepPlan(
                [(*rank, members) for rank, members in zip(ranks, slots, strict=True)],
                tensors[effective],
                tensors[learning],
            )

    def step(
        self, groups: list[Settings], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> bool:
        """Returns False, having changed nothing, if a tensor was replaced and the plan is stale."""
        with on_device(self._device):
            outcome = self._plan.step(groups, grad_scale, found_inf)
        if outcome is not None and outcome[0]:
            self._twin.step_slots(outcome[0], groups, grad_scale, found_inf)
        return outcome is not None


class NativeFilterPlan:
    """Steps of ogl-filter, one tensor per slot. `twin` takes the large layers and the vectors.

    `filters` has the covariance and the filter of each of the first slots, or an empty tuple to
    leave that slot to the twin. `on_filtered` is told of each slot that the kernels have filtered.
    """

    def __init__(
        self,
        twin: TorchStepPlan,
        filters: list[tuple[Tensor, ...]],
        decay: float,
        keeps_norm: bool,
        on_filtered: Callable[[int], None],
        device: torch.device,
    ) -> None:
        self._twin = twin
        self._on_filtered = on_filtered
        self._device = device
        slots = [(0, 0, members) for members in twin.slots]
        no_bases = tuple(Bases([], 0, device).tensors().values())
        with on_device(device):
            self._plan = native().StepPlan(slots, no_bases, no_bases, filters, decay, keeps_norm)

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
        if found_inf is None or not (found_inf.is_cpu and found_inf):  # as the twin counts
            for slot in filtered:
                self._on_filtered(slot)
        return True


def space_plan(backend: str, bases: Bases, device: torch.device) -> NativeSpacePlan | TwinSpacePlan:
    return (TwinSpacePlan if backend == "torch" else NativeSpacePlan)(bases, device)


def step_plan(
    backend: str, effective: Bases, learning: Bases, slots: list[list[Member]]
) -> NativeStepPlan | TwinStepPlan:
    return (TwinStepPlan if backend == "torch" else NativeStepPlan)(effective, learning, slots)
