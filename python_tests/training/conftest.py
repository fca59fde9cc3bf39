import pytest
import torch

from ogl_ext.methods import METHODS, MethodSetup
from ogl_ext.samplers import RandomSampler
from ogl_ext.spaces import Size, Task, get_space
from ogl_ext.training import Feed, Recipe, Trainer, seeded
from python_tests.torch_helpers import random_batch


def _trainer(
    method="ogl", train=random_batch, seed=0, setup=None, sampler=None, device="cpu", **recipe
):
    space = get_space("darts")
    with seeded(0):
        supernet = space.supernet(Task(3, 1, 8, 8), Size(3, 2)).to(device)
    return Trainer(
        sampler or RandomSampler(space, torch.device(device)),
        METHODS[method](supernet, space, setup or MethodSetup()),
        Recipe(**{"steps": 6, "steps_per_epoch": 3, "lr": 0.05} | recipe),
        Feed(train, lambda step: train(1000 + step), 8, 3),
        seed,
    )


@pytest.fixture
def batch():
    return random_batch


@pytest.fixture
def new_trainer():
    return _trainer
