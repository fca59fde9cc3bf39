"""What is particular to OrthogonalAdamW. test_orthogonal.py has what it shares with SGD."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ogl_ext import OrthogonalAdamW, OrthogonalSGD
from ogl_ext.errors import InputError
from ogl_ext.kernels.bases import SlotShape
from ogl_ext.kernels.rules import AdamWSettings, Member
from python_tests.optim.oracle import AdamW, StreamingSvd, array, share_inside
from python_tests.optim.stepping import everything_in, flat, parameters_of, set_gradients, train
from python_tests.torch_helpers import assert_identical

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.1}
any_settings = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([1e-3, 0.05, 0.0]),
        "betas": st.tuples(st.sampled_from([0.9, 0.3, 0.0]), st.sampled_from([0.999, 0.9, 0.0])),
        "eps": st.sampled_from([1e-8, 1e-2]),
        "weight_decay": st.sampled_from([0.01, 0.5, 0.0]),
    }
)


@pytest.fixture(scope="module")
def adamw(target):
    return dataclasses.replace(target, rule="adamw")


def assert_same_as_torch(optimizer, reference, tolerance=1e-6):
    found, expected = (everything_in(each)[:2] for each in (optimizer, reference))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.parametrize("options", [{}, SETTINGS])
def test_rank_0_equals_torch_adamw_with_groups_a_scheduler_and_idle_steps(adamw, options):
    def groups(parameters):
        return [{"params": parameters[:2]}, {"params": parameters[2:], "betas": (0.5, 0.9)}]

    mine, theirs = (parameters_of(adamw, (3, 5), (), (0,), (20_000,)) for _ in range(2))
    pair = (
        adamw.optimizer(groups(mine), rank=0, **options),
        torch.optim.AdamW(groups(theirs), **options),
    )
    for optimizer, parameters in zip(pair, (mine, theirs), strict=True):
        # This one changes the first beta too.
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], total_steps=8)
        for seed in range(8):
            train(optimizer, [seed], [parameters[1:], parameters[:3], parameters][seed % 3])
            scheduler.step()
    assert_same_as_torch(*pair)
    assert [pair[0].state[parameter]["step"] for parameter in mine] == [5, 8, 8, 5]


@pytest.mark.parametrize(
    ("rank", "commit", "last"), [(4, "step", 2100), (16, "manual", 50), (2, "step", 70_000)]
)
def test_adamw_steps_follow_float64(adamw, rank, commit, last):
    *slot, plain = parameters = parameters_of(adamw, (4, 3, 3, 3), (5,), (0,), (last,), (9,))
    optimizer = adamw.optimizer(parameters, rank=rank, slots=[slot], commit=commit, **SETTINGS)
    weights, size = flat(parameters), len(flat(slot))
    rules, ends = [AdamW(**SETTINGS) for _ in parameters], np.cumsum([p.numel() for p in slot])
    for parameter, rule, steps in zip(parameters, rules, [0, 3, 0, 40, 1], strict=True):
        optimizer.state[parameter]["step"] = rule.steps = steps  # as if they had been idle in turn
    learning = StreamingSvd(*SlotShape.of(size, rank))
    effective = copy.copy(learning) if commit == "manual" else learning
    for seed in range(20 if last < 10_000 else 4):
        train(optimizer, [seed])
        gradient = flat(p.grad for p in [*slot, plain])
        pieces = zip(rules, np.split(weights, ends), np.split(gradient, ends), strict=True)
        update = np.concatenate([rule.update(w, g) for rule, w, g in pieces])
        update[:size] = effective.project(update[:size])
        weights -= update
        learning.update(gradient[:size])
        if commit == "manual" and seed % 5 == 4:
            optimizer.commit()
            effective = copy.copy(learning)
    np.testing.assert_allclose(flat(parameters), weights, atol=1e-5)
    assert [optimizer.state[p]["step"] for p in parameters] == [rule.steps for rule in rules]


@settings(max_examples=10)
@given(
    options=any_settings,
    sizes=st.lists(st.integers(0, 70), min_size=3, max_size=3),
    turns=st.lists(st.sets(st.integers(0, 2), min_size=1), max_size=5),
)
def test_rank_0_equals_torch_adamw_for_any_settings_and_turns(adamw, options, sizes, turns):
    mine, theirs = (parameters_of(adamw, *sizes) for _ in range(2))
    pair = adamw.optimizer(mine, rank=0, **options), torch.optim.AdamW(theirs, **options)
    for optimizer, parameters in zip(pair, (mine, theirs), strict=True):
        for seed, turn in enumerate([*turns, range(3)]):
            train(optimizer, [seed], [parameters[index] for index in turn])
    assert_same_as_torch(*pair, tolerance=1e-5)


@settings(max_examples=8)
@given(
    options=any_settings,
    rank=st.integers(1, 6),
    sizes=st.lists(st.integers(8, 70), min_size=3, max_size=3),
    turns=st.lists(st.sets(st.integers(0, 2), min_size=1), min_size=3, max_size=6),
)
def test_any_step_is_orthogonal_and_leaves_idle_tensors_alone(adamw, options, rank, sizes, turns):
    parameters = parameters_of(adamw, *sizes)
    slots = [parameters[:2], parameters[2:]]
    optimizer = adamw.optimizer(parameters, rank=rank, slots=slots, **options)
    for seed, turn in enumerate(turns):
        for parameter in parameters:
            parameter.data *= options["lr"]  # small weights round away less of the change
        before, starts = everything_in(optimizer), [flat(slot) for slot in slots]
        bases = [array(optimizer.space.basis(index)) for index in range(2)]
        train(optimizer, [seed], [parameters[index] for index in turn])
        after = everything_in(optimizer)
        for idle in {0, 1, 2} - turn:
            assert_identical([after[0][idle], after[1][idle]], [before[0][idle], before[1][idle]])
        for slot, start, basis in zip(slots, starts, bases, strict=True):
            change = flat(slot) - start
            assert change.any() == (options["lr"] > 0 and any(p.grad is not None for p in slot))
            assert not change.any() or share_inside(basis, change) < 1e-4


def test_the_basis_is_that_of_sgd_since_both_learn_the_raw_gradients(target, adamw):
    pair = [each.optimizer(parameters_of(target, (60,))) for each in (target, adamw)]
    for optimizer in pair:
        train(optimizer, range(6))
    assert_identical(pair[0].space.basis(0), pair[1].space.basis(0))


def test_a_rate_in_a_tensor_is_read_at_each_step(adamw):
    rate, rates = adamw.tensor(0.0), [0.5, 0.125]
    pair = [adamw.optimizer(parameters_of(adamw, (30,)), lr=lr) for lr in (rate, 0.0)]
    for seed, lr in enumerate(rates):
        rate.fill_(lr)
        pair[1].param_groups[0]["lr"] = lr
        for optimizer in pair:
            train(optimizer, [seed])
    assert_identical(everything_in(pair[0]), everything_in(pair[1]))


@pytest.mark.parametrize("skip", [False, True])
def test_the_twin_obeys_a_flag_that_it_cannot_read(skip):
    """As on a GPU, where reading `found_inf` would wait for the device."""
    state = {"exp_avg": torch.ones(3), "exp_avg_sq": torch.ones(3), "step": torch.tensor(2.0)}
    members = [Member(torch.ones(3), copy.deepcopy(state), 0) for _ in range(2)]
    for member, flag in zip(members, (torch.tensor(skip), None), strict=True):
        AdamWSettings(**SETTINGS).update(member, torch.full((3,), 5.0), flag)
    assert_identical(members[0].state, state if skip else members[1].state)


def test_rank_0_continues_from_a_state_of_torch_adamw(adamw):
    theirs = parameters_of(adamw, (4, 5), (6,), (7,))
    reference = torch.optim.AdamW(theirs, **SETTINGS)
    train(reference, range(2), theirs[:2])  # the last one has no state yet
    train(reference, [2], theirs[:1])
    optimizer = adamw.optimizer(copy.deepcopy(theirs), rank=0)
    optimizer.load_state_dict(reference.state_dict())
    for each in (optimizer, reference):
        train(each, range(3, 6))
    assert_same_as_torch(optimizer, reference)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["state"][0].update(step=torch.tensor(-1.0)), "count of steps"),
        (lambda saved: saved["state"][0].update(step=torch.tensor(torch.nan)), "count of steps"),
        (lambda saved: saved["state"][0].update(step=torch.ones(2)), "count of steps"),
        (lambda saved: saved["state"][0].update(exp_avg_sq=torch.ones(3)), "shape"),
        (lambda saved: saved["param_groups"][0].update(amsgrad=True), "amsgrad"),
    ],
)
def test_a_bad_saved_state_is_refused_and_changes_nothing(spoil, message):
    optimizer = OrthogonalAdamW([torch.ones(20)])
    saved = copy.deepcopy(optimizer.state_dict())
    spoil(saved)
    train(optimizer, range(2))
    before = everything_in(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(everything_in(optimizer), before)


def test_sgd_refuses_a_state_of_adamw():
    weights = [torch.ones(20)]
    with pytest.raises(InputError, match="has no momentum, which OrthogonalSGD needs"):
        OrthogonalSGD(weights).load_state_dict(OrthogonalAdamW(weights).state_dict())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1),
        ("eps", -1e-8),
        ("weight_decay", float("nan")),
        ("betas", (1, 0.9)),
        ("betas", (0.9, -0.1)),
        ("betas", (0.9,)),
        ("betas", 0.9),
        ("amsgrad", True),
        ("maximize", True),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        OrthogonalAdamW([{"params": [torch.ones(4)], name: value}])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda optimizer, _: optimizer.param_groups[0].update(betas=(0.9, 1.0)), "betas"),
        (lambda _, state: state["exp_avg_sq"].untyped_storage().resize_(8), "storage"),
        (lambda _, state: state["step"].untyped_storage().resize_(0), "storage"),
        (lambda _, state: state.update(exp_avg=torch.ones(3)), "size"),
    ],
)
def test_a_bad_change_between_steps_raises_before_anything_moves(adamw, spoil, message):
    parameters = parameters_of(adamw, (8,), (8,))
    optimizer = adamw.optimizer(parameters)
    train(optimizer, [0])
    before = flat(parameters)
    spoil(optimizer, optimizer.state[parameters[1]])
    set_gradients(parameters, 1)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert np.array_equal(flat(parameters), before)
