"""A small model and each kind of optimizer for it, for tests of what they all promise."""

import copy
import itertools

import pytest
import torch
from torch import nn

from ogl_ext import FilteredSGD, OrthogonalAdamW, OrthogonalSGD
from python_tests.torch_helpers import rng

SETTINGS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


def adamw(parameters, momentum=None, **options):
    """`momentum=0` asks for steps that do not depend on the state."""
    return OrthogonalAdamW(parameters, **options | ({"betas": (0, 0)} if momentum == 0 else {}))


# A short `refresh` lets the filters take effect within a few steps.
KINDS = {
    "orthogonal": (OrthogonalSGD, {}),
    "filtered": (FilteredSGD, {"refresh": 2}),
    "adamw": (adamw, {}),
}


def maker(name, commit="step", backend="auto"):
    kind, usual = KINDS[name]
    usual = usual | {"lr": 0.1, "commit": commit, "backend": backend}
    return lambda parameters, **options: kind(parameters, **usual | options)


def for_each_optimizer(*backends):
    cases = list(itertools.product(KINDS, ["step", "manual"], backends or ["auto"]))
    cases = [case for case in cases if case[:2] != ("adamw", "manual")]  # commits are shared code
    return pytest.mark.parametrize("make", [maker(*c) for c in cases], ids=map("-".join, cases))


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 9), nn.Linear(9, 3))


def train(optimizer, seeds=range(3)):
    """Steps, then a commit. A gradient depends only on the seed and on its parameter's shape."""
    for seed in seeds:
        for parameter in parameters_of(optimizer):
            if parameter.requires_grad:
                generator = rng(seed)
                parameter.grad = torch.randn(parameter.shape, generator=generator)
        optimizer.step()
        optimizer.zero_grad()
    optimizer.commit()


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer):
    """A copy of each parameter's momentum and protection."""
    state = copy.deepcopy(optimizer.state_dict()["state"])
    return {parameter: state[index] for index, parameter in enumerate(parameters_of(optimizer))}
