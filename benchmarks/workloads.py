"""The models whose optimizer steps are timed."""

from typing import NamedTuple

import torch
from torch import Size as Shape

from ogl_ext.spaces import Size, Task, get_space

WORKLOADS = ("one-path", "all-operations", "resnet-18")


class Workload(NamedTuple):
    slots: list[list[Shape]]
    plain: list[Shape]  # always active, and in no slot
    active: list[list[int]]  # sets of active slots, which are taken in turn

    @property
    def sizes(self) -> list[int]:
        return [sum(shape.numel() for shape in slot) for slot in self.slots]


def workload(name: str, paths: int = 12) -> Workload:
    if name == "resnet-18":
        from torchvision.models import resnet18

        with torch.device("meta"):
            slots = [[parameter.shape] for parameter in resnet18().parameters()]
        return Workload(slots, [], [list(range(len(slots)))])

    space, generator = get_space("darts"), torch.Generator().manual_seed(0)
    model = space.supernet(Task(10, 3, 32, 32), Size(8, 16))
    members = model.slots()
    in_slots = {weight for slot in members for weight in slot}
    active = [] if name == "one-path" else [list(range(len(members)))]
    for _ in range(paths if name == "one-path" else 0):
        model.zero_grad()
        model(torch.randn(2, 3, 8, 8), space.sample(generator)).sum().backward()
        active.append([index for index, slot in enumerate(members) if slot[0].grad is not None])
    return Workload(
        [[weight.shape for weight in slot] for slot in members],
        [weight.shape for weight in model.parameters() if weight not in in_slots],
        active,
    )
