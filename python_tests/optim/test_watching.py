"""Hooks and the profiler see a step as they see one of torch's."""

import pytest
import torch
from torch.optim import optimizer as torch_optimizer

from ogl_ext import OrthogonalAdamW, OrthogonalSGD


@pytest.fixture(params=[OrthogonalSGD, OrthogonalAdamW])
def optimizer(request):
    weight = torch.nn.Parameter(torch.ones(8))
    weight.grad = torch.ones(8)
    return request.param([weight])


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_runs_once_a_step_until_it_is_removed(optimizer, when, is_global):
    weight, moved = optimizer.param_groups[0]["params"][0], []
    register = (
        getattr(torch_optimizer, f"register_optimizer_step_{when}_hook")
        if is_global
        else getattr(optimizer, f"register_step_{when}_hook")
    )
    with register(lambda *_: moved.append(bool((weight != 1).any()))):
        assert optimizer.step(lambda: 7) == 7
    assert optimizer.step(closure=lambda: 8) == 8
    assert moved == [when == "post"]


def test_the_profiler_names_the_step(optimizer):
    with torch.profiler.profile() as profile:
        optimizer.step()
    names = [event.name for event in profile.events()]
    assert names.count(f"Optimizer.step#{type(optimizer).__name__}.step") == 1
