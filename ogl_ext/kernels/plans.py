"""Plans: tensors validated once, then run many times on the chosen back end."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ogl_ext.kernels.bases import Bases
from ogl_ext.kernels.loader import native
from ogl_ext.kernels.twin import Member, Settings, TwinSpacePlan, TwinStepPlan, Vectors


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
            left = self._plan.step(groups, grad_scale, found_inf)
        if left:
            self._twin.step_slots(left, groups, grad_scale, found_inf)
        return left is not None


def space_plan(backend: str, bases: Bases, device: torch.device) -> NativeSpacePlan | TwinSpacePlan:
    return (TwinSpacePlan if backend == "torch" else NativeSpacePlan)(bases, device)


def step_plan(
    backend: str, effective: Bases, learning: Bases, slots: list[list[Member]]
) -> NativeStepPlan | TwinStepPlan:
    return (TwinStepPlan if backend == "torch" else NativeStepPlan)(effective, learning, slots)
