import pytest
import torch
from torch import nn
from torchvision.ops import StochasticDepth

from ogl_ext.spaces import Choice, Size, Task
from ogl_ext.spaces.choice_space import ChoiceSpace
from ogl_ext.training import Scorer, seeded
from ogl_ext.training.buffers import BufferBlocks

CONSTANTS = [-torch.inf, torch.nan, torch.finfo(torch.float32).min, 0.1]


def with_constant(value):
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("mask", torch.full((2, 2), value))
    return norm


@pytest.mark.parametrize("constant", CONSTANTS)
@pytest.mark.parametrize(("written", "kept"), [(3e38, 3e38), (torch.inf, 0), (torch.nan, 0)])
def test_only_changed_statistics_are_judged(constant, written, kept):
    norm = with_constant(constant)
    buffers = BufferBlocks(norm)
    before = buffers.snapshot()
    norm.running_mean.fill_(written)
    buffers.restore_if_spoilt(before, torch.tensor(False))
    assert norm.running_mean.equal(torch.full((2,), float(kept)))


def test_a_buffer_that_is_assigned_is_guarded_and_saved():
    module = nn.Module()
    module.register_buffer("mean", torch.zeros(2))
    buffers = BufferBlocks(module)
    for added in (1, torch.inf, 2):
        before = buffers.snapshot()
        module.mean = module.mean + added
        buffers.restore_if_spoilt(before, torch.tensor(False))
    assert module.mean.tolist() == buffers.blocks[0].tolist() == [3, 3]


class FrozenNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def scorer_with(layer, batch):
    def factory(task, size):
        choice = Choice("a", {"it": layer, "skip": nn.Identity()})
        head = nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(64, 3)
        return nn.Sequential(choice, *head)

    with seeded(0):
        supernet = ChoiceSpace("mine", factory).supernet(Task(3, 1, 8, 8), Size(1, 1))
    calibration = [batch(step)[0] + 5 for step in range(3)]
    return Scorer(supernet, calibration, lambda start: [batch(9)][start // 8 :], 3)


@pytest.mark.parametrize(
    "layer",
    [StochasticDepth(0.5, "row"), nn.AlphaDropout(0.5), nn.Dropout2d(), FrozenNorm(1, 1e-12)],
)
def test_only_learning_batch_norm_is_in_training_mode(layer, batch):
    scorer = scorer_with(layer, batch)
    assert scorer.score((0,)) == pytest.approx(scorer.score((1,)))


@pytest.mark.parametrize("constant", CONSTANTS)
def test_scoring_leaves_constants_exact(constant, batch):
    layer, seen = nn.Identity(), []
    layer.register_buffer("mask", torch.tensor(constant))
    layer.register_forward_hook(lambda *_: seen.append(layer.mask.clone()))
    scorer_with(layer, batch).score((0,))
    torch.testing.assert_close(seen[-1], torch.tensor(constant), rtol=0, atol=0, equal_nan=True)
