"""Plans: tensors validated once, then run many times on the chosen back end."""

import torch

from ogl_ext.kernels.bases import Bases
from ogl_ext.kernels.twin import Member, TwinSpacePlan, TwinStepPlan


def space_plan(backend: str, bases: Bases, device: torch.device) -> TwinSpacePlan:
    return TwinSpacePlan(bases, device)


def step_plan(
    backend: str, effective: Bases, learning: Bases, slots: list[list[Member]]
) -> TwinStepPlan:
    return TwinStepPlan(effective, learning, slots)
