import pytest
import torch

from ogl_ext.methods import METHODS, MethodSetup
from ogl_ext.samplers import SAMPLERS, FixedSampler
from ogl_ext.spaces import Size, Task, get_space
from ogl_ext.training import Feed, Recipe, Trainer, seeded
from python_tests.torch_helpers import random_batch

CPU = torch.device("cpu")


class Rig:
    """A method on a tiny supernet, with random images. The batches in `spoilt` hold NaN."""

    def __init__(self, method, space="nb201", setup=None, **options):
        self.space = get_space(space)
        with seeded(0):
            size = Size(3, 4) if space == "darts" else Size(1, 2)
            self.model = self.space.supernet(Task(3, 1, 8, 8), size)
        setup = MethodSetup(**setup or {})
        self.method = METHODS[method](self.model, self.space, setup, **options)
        self.spoilt = set()

    def batch(self, index):
        images, labels = random_batch(index)
        return images * (torch.nan if index in self.spoilt else 1), labels

    def valid(self, index):
        return self.batch(1000 + index)

    def trainer(self, sampler, steps):
        """`sampler` is a name, or the one architecture to train."""
        if isinstance(sampler, str):
            sampler = SAMPLERS[sampler](self.space, CPU)
        else:
            sampler = FixedSampler(self.space, CPU, sampler)
        recipe = Recipe(steps, steps, lr=0.05, min_lr=0.05, grad_clip=0)
        return Trainer(sampler, self.method, recipe, Feed(self.batch, self.valid, 8, steps), 0)

    def train(self, sampler, steps):
        return list(self.trainer(sampler, steps).run())

    def loss(self, architecture, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0], architecture), batch[1])

    def weights(self):
        return torch.cat([weight.detach().flatten() for weight in self.model.parameters()])


@pytest.fixture
def rig():
    return Rig


@pytest.fixture
def overlapping():
    """Three nb201 cells, each one edge from the last."""
    rows = ([3, 1, 3, 2, 0, 3], [3, 1, 3, 2, 2, 3], [3, 4, 3, 2, 2, 3])
    return [get_space("nb201").decode(row) for row in rows]


@pytest.fixture
def bare_sgd():
    """Settings under which a step is exactly −0.05 times the gradient."""
    return {"momentum": 0.0, "weight_decay": 0.0}
