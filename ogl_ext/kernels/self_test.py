"""Compares the native kernels with their twin on a device, before they are first trusted there."""

import torch
from torch import Tensor

from ogl_ext.kernels import plans
from ogl_ext.kernels.bases import Bases
from ogl_ext.kernels.twin import Member, Settings

# A slot of two tensors that overflows its rank, one that is spread over blocks, and plain SGD.
_SLOTS = ([30, 7], [66_000], [50])
_RANK = 2
_STEPS = 12
_LARGE_STEPS = 3  # the twin is slow on the large slot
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
    generator = torch.Generator().manual_seed(0)

    def random(size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").to(device)

    slots = [
        [Member(random(size), {"momentum_buffer": random(size)}, 0) for size in sizes]
        for sizes in _SLOTS
    ]
    weights = [member.parameter for members in slots for member in members]
    bases = Bases([sum(sizes) for sizes in _SLOTS[:-1]], _RANK, device)
    plan = plans.step_plan(backend, bases, bases, slots)
    for step in range(_STEPS):
        for weight in weights:
            idle = len(weight) > 1000 and step >= _LARGE_STEPS
            weight.grad = None if idle else random(len(weight))
        plan.step([Settings(0.5, 0.9, 0.01, False)], None, None)
    energies = [bases.energies(slot, _RANK) for slot in range(len(bases.shapes))]
    return [tensor.cpu() for tensor in weights + energies]
