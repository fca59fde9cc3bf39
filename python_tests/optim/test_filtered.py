import copy

import numpy as np
import pytest
import torch
from torch import nn

from ogl_ext import FilteredSGD
from ogl_ext.errors import InputError
from python_tests.optim.oracle import array
from python_tests.optim.samples import SETTINGS
from python_tests.torch_helpers import assert_identical, rng


def random(shape, seed):
    return torch.randn(shape, generator=rng(seed))


def steps(optimizer, seeds):
    for seed in seeds:
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = random(parameter.shape, seed).to(parameter.device)
        optimizer.step()


def filters_of(covariance, alpha):
    identity = np.eye(covariance.shape[1])
    return np.stack(
        [np.linalg.inv(identity + c / (alpha * c.diagonal().mean())) for c in covariance]
    )


def protection(optimizer):
    layers = [entry.get("protection", {}) for entry in optimizer.state_dict()["state"].values()]
    return [value.clone() for layer in layers for value in layer.values() if torch.is_tensor(value)]


@pytest.mark.parametrize("commit", ["step", "manual"])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((5, 7), 1),
        ((6, 3, 3, 3), 1),
        ((4, 1, 3, 3), 4),
        ((6, 2, 1, 3), 2),
        ((41, 35), 1),
        ((130, 129), 1),
    ],
)
def test_follows_its_equations_in_float64(target, shape, groups, commit):
    weight = target.parameter(random(shape, 99))
    if len(shape) == 4:
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    optimizer = target.filtered(
        [weight],
        **SETTINGS,
        alpha=0.3,
        groups={weight: groups},
        commit=commit,
        decay=0.9,
        refresh=3,
    )
    expected = array(weight).reshape(groups, shape[0] // groups, -1).copy()
    fan_in = expected.shape[2]
    velocity, covariance = np.zeros_like(expected), np.zeros((groups, fan_in, fan_in))
    filters = np.eye(fan_in)
    for seed in range(1, 13):
        steps(optimizer, [seed])
        gradient = array(weight.grad).reshape(expected.shape)
        velocity = 0.9 * velocity + gradient + 0.01 * expected
        update = velocity @ filters
        if commit == "step":
            update *= np.linalg.norm(velocity) / np.linalg.norm(update)
            covariance *= 0.9
        expected -= 0.1 * update
        covariance += gradient.transpose(0, 2, 1) @ gradient
        if commit == "manual" and seed % 5 == 0:
            optimizer.commit()
        if seed % (3 if commit == "step" else 5) == 0:
            filters = filters_of(covariance, 0.3)
    np.testing.assert_allclose(array(weight).reshape(expected.shape), expected, atol=2e-5)


def test_each_depthwise_channel_keeps_its_response_to_its_own_earlier_input(target):
    def drift(groups):
        weight = target.parameter(torch.zeros(9, 1, 3, 3))
        optimizer = target.filtered(
            [weight], 1, 0, 0, alpha=0.01, groups={weight: groups}, commit="manual"
        )
        patches = target.tensor(torch.eye(9)).view(9, 1, 3, 3)  # every channel saw another patch
        weight.grad = patches.clone()
        optimizer.step()
        optimizer.commit()
        before = weight.detach().clone()
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        change = (weight.detach() - before).abs()
        return change[patches == 1].max(), change[patches == 0].min()

    protected, free = drift(groups=9)
    assert protected < 0.002
    assert free == 1
    assert drift(groups=1)[1] < 0.02  # one shared filter would stop all learning here


def test_vectors_are_held_after_a_manual_commit_only_if_used(target):
    used, unused, unprotected = (target.parameter(torch.ones(3)) for _ in range(3))
    optimizer = target.filtered(
        [used, unused, unprotected], protected=[used, unused], commit="manual"
    )
    used.grad = unprotected.grad = torch.ones_like(used)
    optimizer.step()
    optimizer.commit()
    before = [parameter.detach().clone() for parameter in (used, unused, unprotected)]
    assert (before[0] < 1).all()
    steps(optimizer, [0])
    assert torch.equal(used, before[0])
    assert not torch.equal(unused, before[1])
    assert not torch.equal(unprotected, before[2])


def test_idle_and_skipped_steps_change_nothing(target):
    weight, bias = target.parameter(random((4, 5), 0)), target.parameter(random(4, 0))
    optimizer = target.filtered([weight, bias], refresh=2)
    steps(optimizer, range(3))
    before = copy.deepcopy([weight, bias, optimizer.state_dict()["state"], protection(optimizer)])
    optimizer.zero_grad()
    optimizer.step()
    optimizer.found_inf = torch.tensor(1.0)
    steps(optimizer, [7])
    after = [weight, bias, optimizer.state_dict()["state"], protection(optimizer)]
    assert_identical(after, before)


@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf"), 1e30])
def test_an_unusable_gradient_changes_no_filter(target, value):
    weight = target.parameter(random((4, 5), 0))
    optimizer = target.filtered([weight], refresh=1)
    steps(optimizer, range(3))
    before = protection(optimizer)
    weight.grad = torch.full_like(weight, value)
    optimizer.step()
    assert_identical(protection(optimizer), before)


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_the_filter_ignores_the_scale_of_the_gradients(target, scale):
    results = []
    for factor in (1, scale):
        weight = target.parameter(torch.zeros(3, 6))
        optimizer = target.filtered([weight], refresh=1)
        weight.grad = target.tensor(random((3, 6), 0) * factor)
        with torch.autocast(target.device):
            optimizer.step()
        results.append(protection(optimizer)[1])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("commit", ["step", "manual"])
def test_resumes_bit_for_bit(target, commit):
    def build(model):
        return target.filtered(model.parameters(), commit=commit, refresh=3)

    model = nn.Conv2d(3, 4, 3).to(target.device)
    optimizer = build(model)
    steps(optimizer, range(2))
    optimizer.commit()
    steps(optimizer, range(2, 4))
    other_model = copy.deepcopy(model)
    other = build(other_model)
    other.load_state_dict(optimizer.state_dict())
    for each in (optimizer, other):
        steps(each, range(4, 7))
        each.commit()
        steps(each, range(7, 9))
    assert_identical(other_model.state_dict(), model.state_dict())


def test_bad_arguments_and_states_are_refused():
    weight = nn.Parameter(torch.zeros(4, 3))
    for name, value in [("alpha", 0), ("decay", 1.5), ("refresh", 0)]:
        with pytest.raises(InputError, match=name):
            FilteredSGD([weight], **{name: value})
    with pytest.raises(ValueError, match="3 groups do not divide"):
        FilteredSGD([weight], groups={weight: 3})
    with pytest.raises(ValueError, match="not among the parameters"):
        FilteredSGD([weight], protected=[torch.zeros(2, 2)])
    with pytest.raises(InputError, match="covariance of layer 0"):
        FilteredSGD([weight]).load_state_dict(
            FilteredSGD([weight], groups={weight: 2}).state_dict()
        )


def test_a_filter_that_was_resized_is_refused():
    weight = nn.Parameter(torch.zeros(4, 3))
    optimizer = FilteredSGD([weight], backend="native")
    optimizer.state_dict()["state"][0]["protection"]["filter"].resize_(1, 2, 2)
    with pytest.raises(ValueError, match="no longer fit"):
        steps(optimizer, [0])
