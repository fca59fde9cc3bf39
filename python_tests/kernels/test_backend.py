import subprocess
import sys
import warnings

import pytest
import torch

from ogl_ext import GradientSpace, OrthogonalAdamW, OrthogonalSGD
from ogl_ext.errors import InputError
from ogl_ext.kernels import backend, backend_info, loader, plans
from python_tests.torch_helpers import assert_identical, torch_threads


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setattr(backend, "_warned", set())
    for cached in (backend.native_problem, loader.load):
        cached.cache_clear()
    yield
    for cached in (backend.native_problem, loader.load):
        cached.cache_clear()


def refuse_to_launch(monkeypatch):
    def step(*_):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(plans.NativeStepPlan, "step", step)


def change_the_rate(factor):
    real = plans.NativeStepPlan.step

    def step(plan, groups, *rest):
        return real(plan, [group._replace(lr=factor * group.lr) for group in groups], *rest)

    return lambda monkeypatch: monkeypatch.setattr(plans.NativeStepPlan, "step", step)


def count_no_steps(monkeypatch):
    real = plans.NativeStepPlan.step

    def step(plan, *arguments):
        real(plan, *arguments)
        state = plan._twin.slots[-1][0].state
        if "step" in state:
            state["step"] -= 1

    monkeypatch.setattr(plans.NativeStepPlan, "step", step)


def change_the_sources(monkeypatch):
    monkeypatch.setattr(loader, "_expected_hash", lambda: "other")


def lose_the_binary(monkeypatch):
    monkeypatch.setitem(sys.modules, "_ogl_native", None)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (refuse_to_launch, "self-test.*no kernel image"),
        (change_the_rate(1.01), "self-test.*results are wrong"),
        (change_the_rate(torch.nan), "self-test.*results are wrong"),
        (count_no_steps, "self-test.*results are wrong"),
        (change_the_sources, "built from other sources"),
        (lose_the_binary, "could not be loaded"),
    ],
)
def test_unusable_kernels_warn_once_and_torch_takes_over(first_use, monkeypatch, damage, cause):
    damage(monkeypatch)
    weight = torch.nn.Parameter(torch.ones(4))
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        optimizers = [OrthogonalSGD([weight], lr=1, weight_decay=0) for _ in range(2)]
    assert len(caught) == 1
    weight.grad = torch.ones(4)
    optimizers[0].step()
    assert not weight.any()
    assert optimizers[0].space.backend == backend_info("cpu")["backend"] == "torch"
    with pytest.raises(InputError, match=cause):
        GradientSpace([4], 1, backend="native")


def test_the_self_test_passes_whatever_the_callers_state_and_leaves_it_alone(first_use):
    random_state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings(action="error"), torch.inference_mode(), torch.autocast("cpu"):
            assert GradientSpace([4], 1).backend == "cpu"
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.skipif(sys.platform != "linux", reason="uses ldd")
def test_the_binary_links_neither_torch_nor_cuda():
    binary = loader.native().__file__
    lines = subprocess.run(["ldd", binary], capture_output=True, text=True, check=True).stdout
    libraries = [line.split()[0] for line in lines.splitlines()]
    assert any(name.startswith("libc.") for name in libraries)
    assert not [name for name in libraries if name.startswith(("libtorch", "libc10", "libcud"))]


@pytest.mark.parametrize(
    ("kind", "rank"), [(OrthogonalSGD, 4), (OrthogonalAdamW, 4), (OrthogonalAdamW, 0)]
)
def test_results_do_not_depend_on_the_number_of_threads(kind, rank):
    results = []
    for count in (1, 3):
        with torch_threads(count):
            torch.manual_seed(0)
            weights = [torch.nn.Parameter(torch.randn(size)) for size in (9000, 70_000, 5000, 33)]
            optimizer = kind(weights, rank=rank, backend="native")
            for _ in range(12):
                for weight in weights:
                    weight.grad = torch.randn_like(weight)
                optimizer.step()
            results.append(weights)
    assert_identical(*results)
