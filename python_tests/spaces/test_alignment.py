import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ogl_ext import run_search
from ogl_ext.layers import FactorizedReduce
from ogl_ext.spaces import Choice, Size, Task, get_space
from ogl_ext.spaces.alignment import align_options
from ogl_ext.spaces.choice import ChoiceNetwork
from ogl_ext.studies.reopen import reopen_search
from ogl_ext.studies.truth import sample_space


def added(option):
    """What alignment adds to each weight, once the random part is scaled."""
    before = [weight.detach().clone() for weight in option.parameters()]
    choice = Choice("site", {"option": option})
    align_options(ChoiceNetwork(choice, (choice.decision,), None))
    return [new.detach() - 0.3 * old for new, old in zip(option.parameters(), before, strict=True)]


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.sampled_from([1, 3, 5]))
def test_a_convolution_gains_torchs_identity(inputs, outputs, groups, kernel):
    layer = nn.Conv2d(inputs * groups, outputs * groups, kernel, groups=groups, bias=False)
    identity = nn.init.dirac_(torch.empty_like(layer.weight), groups)
    torch.testing.assert_close(added(layer)[0], 0.6 * identity)


def test_a_linear_layer_and_both_halves_of_a_reduction_keep_the_channels_in_order():
    torch.testing.assert_close(added(nn.Linear(3, 5))[0], 0.6 * torch.eye(5, 3))
    even, odd = added(FactorizedReduce(5, 5, affine=False))
    torch.testing.assert_close(torch.cat([even, odd]).flatten(1), 0.6 * torch.eye(5))


def test_weights_that_were_set_on_purpose_are_left_alone():
    frozen, zero, outside = (nn.Conv2d(2, 2, 3) for _ in range(3))
    frozen.requires_grad_(False)
    nn.init.zeros_(zero.weight)
    derived = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 3))
    choice = Choice("site", {"frozen": frozen, "zero": zero, "derived": derived})
    custom = ChoiceNetwork(nn.Sequential(outside, choice), (choice.decision,), None)
    for supernet in (custom, get_space("mobilenet").supernet(Task(3, 1, 8, 8), Size(5, 1))):
        before = [weight.detach().clone() for weight in supernet.parameters()]
        align_options(supernet)
        assert all(map(torch.equal, before, supernet.parameters(), strict=True))


@pytest.mark.parametrize("space", ["darts", "nb201"])
def test_the_default_supernet_learns_because_it_is_aligned(space, tmp_path):
    def inherited(**settings):
        run = tmp_path / str(len(settings))
        sizes = {"cells": 3 if space == "darts" else 2, "steps": 150, "candidates": 1}
        run_search(out=run, space=space, device="cpu", retrain=False, **sizes, **settings)
        search = reopen_search(run)
        return sum(map(search.supernet_score, sample_space(search.setup.space, 10, 0))) / 10

    assert inherited() > max(0.7, inherited(align=False) + 0.2)


def test_plain_pools_are_the_stand_alone_networks():
    space, task, size = get_space("darts"), Task(3, 1, 8, 8), Size(3, 4)
    supernet, pools = space.supernet(task, size), space.smallest(len)
    parameters = len(list(supernet.parameters()))
    supernet.remove_pool_norms()
    assert len(list(supernet.parameters())) == parameters
    for ours, theirs in zip(supernet.cells, space.network(pools, task, size).cells, strict=True):
        for key, operation in theirs.operations.items():
            maps = torch.randn(2, 4, 8, 8)
            assert torch.equal(ours.operations[key](maps), operation(maps))
