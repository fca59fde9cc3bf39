"""Compares the native kernels with their twin on a device, before they are first trusted there."""

import torch
from torch import Tensor

from ogl_ext.kernels import plans
from ogl_ext.kernels.bases import Bases
from ogl_ext.kernels.rules import AdamWSettings, Member, Settings, SgdSettings

# A slot of two tensors that overflows its rank, one that is spread over blocks, and a plain one.
_SLOTS = ([30, 7], [66_000], [50])
_RANK = 2
# Each rule's settings, its steps, and those of the large slot, on which the twin is slow. The
# rules share all the work on the bases, so one long run is enough.
_RUNS: dict[str, tuple[Settings, int, int]] = {
    "sgd": (SgdSettings(0.5, 0.9, 0.01, False), 12, 3),
    "adamw": (AdamWSettings(0.5, (0.9, 0.99), 1e-3, 0.01), 3, 2),
}
_TOLERANCE = 1e-4


def self_test_problem(device: torch.device) -> str | None:
    """What went wrong, or None. Random generators are left alone."""
    try:
        results = _train(device.type, device)
    except RuntimeError as error:  # a binary for another GPU, or for a newer driver
        cause = str(error).splitlines()[0]
    else:
        pairs = zip(results, _train("torch", torch.device("cpu")), strict=True)
        if all((mine - twin).norm() <= _TOLERANCE * twin.norm() for mine, twin in pairs):
            return None
        cause = "their results are wrong"
    remedy = "reinstall ogl_ext on this machine"
    if device.type == "cuda":
        remedy += ", with an nvcc that its driver supports and TORCH_CUDA_ARCH_LIST unset"
    return f"the native kernels failed their self-test on {device} ({cause}); {remedy}"


def _train(backend: str, device: torch.device) -> list[Tensor]:
    return [tensor.cpu() for rule in _RUNS for tensor in _train_with(rule, backend, device)]


def _train_with(rule: str, backend: str, device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    settings, steps, large_steps = _RUNS[rule]

    def random(size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").to(device)

    def new_member(size: int) -> Member:
        weight, moment = random(size), random(size)
        if rule == "sgd":
            return Member(weight, {"momentum_buffer": moment}, 0)
        count = weight.new_full((), size % 4)  # differs within the first slot
        return Member(weight, {"exp_avg": moment, "exp_avg_sq": moment.square(), "step": count}, 0)

    slots = [list(map(new_member, sizes)) for sizes in _SLOTS]
    members = [member for slot in slots for member in slot]
    weights = [member.parameter for member in members]
    bases = Bases([sum(sizes) for sizes in _SLOTS[:-1]], _RANK, device)
    plan = plans.step_plan(backend, bases, bases, slots, rule)
    for step in range(steps):
        for weight in weights:
            idle = len(weight) > 1000 and step >= large_steps
            weight.grad = None if idle else random(len(weight))
        plan.step([settings], None, None)
    energies = [bases.energies(slot, _RANK) for slot in range(len(bases.shapes))]
    return weights + energies + [buffer for member in members for buffer in member.state.values()]
