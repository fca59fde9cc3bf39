"""Every case runs on every back end: the twin, each instruction set, emulated CUDA, and a GPU."""

import contextlib
from dataclasses import dataclass, replace

import pytest
import torch

from ogl_ext import FilteredSGD, GradientSpace, OrthogonalAdamW, OrthogonalSGD
from ogl_ext.kernels import instruction_set, native
from python_tests.kernels.emulator import emulated


@dataclass(frozen=True)
class Target:
    name: str
    rule: str = "sgd"

    @property
    def backend(self):
        return "torch" if self.name == "twin" else "native"

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def is_slow(self):
        return self.name in ("twin", "emulated")

    def tensor(self, values):
        return torch.as_tensor(values).to(self.device, torch.float32, copy=True)

    def parameter(self, values):
        return torch.nn.Parameter(self.tensor(values))

    def space(self, sizes, rank):
        return GradientSpace(sizes, rank, self.device, self.backend)

    def optimizer(self, parameters, **options):
        kind = OrthogonalAdamW if self.rule == "adamw" else OrthogonalSGD
        return kind(parameters, backend=self.backend, **options)

    def filtered(self, parameters, *settings, **options):
        return FilteredSGD(parameters, *settings, backend=self.backend, **options)


@pytest.fixture(
    scope="module",
    params=[
        "twin",
        "baseline",
        "avx2",
        "avx512",
        "emulated",
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
)
def target(request):
    with contextlib.ExitStack() as stack:
        if request.param in ("baseline", "avx2", "avx512"):
            if request.param not in native().supported_isas():
                pytest.skip(f"this processor has no {request.param}")
            stack.enter_context(instruction_set(request.param))
        if request.param == "emulated":
            stack.enter_context(emulated())
        yield Target(request.param)


@pytest.fixture(params=["sgd", "adamw"])
def either(request, target):
    """The target, once with each orthogonal optimizer."""
    return replace(target, rule=request.param)
