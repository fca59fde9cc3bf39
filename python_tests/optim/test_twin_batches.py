"""The twin's results, however its work is cut up and whatever the device can do."""

import contextlib
import copy

import numpy as np
import pytest
import torch

from ogl_ext import FilteredSGD, GradientSpace, OrthogonalAdamW, OrthogonalSGD
from ogl_ext.kernels import tiles, twin
from ogl_ext.kernels.bases import Bases, SlotShape
from python_tests.optim import test_orthogonal, test_space
from python_tests.optim.conftest import Target
from python_tests.optim.oracle import AdamW, StreamingSvd, array, share_inside
from python_tests.optim.stepping import flat, set_gradients, train
from python_tests.optim.watched_device import DEVICE, WatchedDevice
from python_tests.torch_helpers import assert_identical, rng

# Slots of several ranks and sizes, and then a plain tensor.
SLOTS = [[(5,)], [(6, 4, 3, 3), (7,)], [(300,), (0,), (900,)], [(1300,)], [(257,)], [(9,)]]
ADAMW = {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.1}


@pytest.fixture
def device(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(tiles, "_LOADED_VALUES", 6000)
        monkeypatch.setattr(tiles, "_SOLVED_SLOTS", 4)
        monkeypatch.setattr(twin, "_JOINED_WEIGHTS", 1500)
    with contextlib.ExitStack() as stack:
        if request.param in ("watched", "no float64"):
            stack.enter_context(WatchedDevice(has_float64=request.param == "watched"))
        yield {"in pieces": "cpu", "cuda": "cuda"}.get(request.param, DEVICE)


on_each_device = pytest.mark.parametrize(
    "device",
    ["in pieces", "watched", "no float64", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)


def new_slots(device):
    generator = rng()
    slots = [[torch.randn(shape, generator=generator) for shape in slot] for slot in SLOTS]
    slots[1][0] = slots[1][0].contiguous(memory_format=torch.channels_last)
    slots = [[weight.to(device) for weight in slot] for slot in slots]
    return slots, [weight for slot in slots for weight in slot]


def snapshot(optimizer):
    def copied(entry):
        if isinstance(entry, dict):
            return {key: copied(value) for key, value in entry.items() if key != "uses"}
        return entry.cpu().clone() if torch.is_tensor(entry) else entry

    weights = dict(enumerate(optimizer.param_groups[0]["params"]))
    return copied({"weights": weights, "state": optimizer.state_dict()["state"]})


@on_each_device
@pytest.mark.parametrize(("rank", "steps"), [(4, 14), (33, 4)])
def test_changing_slots_with_scaled_and_skipped_steps_follow_float64(device, rank, steps):
    slots, weights = new_slots(device)
    optimizer = OrthogonalAdamW(weights, rank=rank, slots=slots[:-1], backend="torch", **ADAMW)
    optimizer.grad_scale = torch.full((), 3.0, device=device)
    expected, rules = list(map(flat, slots)), [AdamW(**ADAMW) for _ in slots]
    oracles = [StreamingSvd(*SlotShape.of(len(values), rank)) for values in expected[:-1]]
    for step in range(steps):
        active = [index for index in range(len(slots)) if index != step % 9]
        optimizer.found_inf = torch.full((), step == 2, device=device)
        train(optimizer, [step], [weight for index in active for weight in slots[index]])
        for index in active if step != 2 else ():
            gradient = flat(weight.grad for weight in slots[index]) / 3
            update = rules[index].update(expected[index], gradient)
            if index < len(oracles):
                update = oracles[index].project(update)
                oracles[index].update(gradient)
            expected[index] -= update
    np.testing.assert_allclose(flat(weights), np.concatenate(expected), atol=1e-5)
    for index, oracle in enumerate(oracles):
        values = array(optimizer.space.singular_values(index))
        np.testing.assert_allclose(values, oracle.values[: oracle.limit], rtol=1e-4)


@on_each_device
def test_slots_with_a_frozen_tensor_stay_orthogonal(device):
    slots, weights = new_slots(device)
    optimizer = OrthogonalSGD(weights, lr=1, slots=slots, backend="torch")
    train(optimizer, range(5))
    bases = [array(optimizer.space.basis(index)) for index in range(len(slots))]
    starts, frozen = list(map(flat, slots)), [slots[1][0], slots[2][0]]
    before = flat(frozen)
    train(optimizer, [5], [weight for weight in weights if all(weight is not f for f in frozen)])
    assert np.array_equal(flat(frozen), before)
    for slot, start, basis in zip(slots, starts, bases, strict=True):
        assert share_inside(basis, flat(slot) - start) < 1e-4


@on_each_device
@pytest.mark.parametrize("kind", [OrthogonalSGD, OrthogonalAdamW, FilteredSGD])
def test_a_skipped_step_changes_no_bit(device, kind):
    _, weights = new_slots(device)
    optimizer = kind(weights, backend="torch", commit="manual")
    train(optimizer, range(2), weights[1:])
    optimizer.commit()
    before = snapshot(optimizer)
    set_gradients(weights, 2)
    weights[3].grad.fill_(torch.inf)
    optimizer.found_inf = torch.ones((), device=device)
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


@on_each_device
def test_a_vector_that_is_not_finite_does_not_touch_the_rest_of_its_batch(device):
    results, stream = [], torch.randn(3, 4, 40, generator=rng())
    spoiled = stream[2].clone()
    spoiled[:2, 7] = torch.tensor([torch.nan, torch.inf])
    for last in (spoiled, stream[2]):
        space = GradientSpace([40] * 4, 4, device, "torch")
        for vectors in stream[:2]:
            space.update(vectors.to(device).unbind())
        projected = last.to(device, copy=True)
        space.project_(projected.unbind())
        space.update(last.to(device).unbind())
        results.append((projected.cpu(), [space.basis(slot).cpu() for slot in range(4)]))
    (projected, bases), (usual, usual_bases) = results
    np.testing.assert_array_equal(projected[:2], spoiled[:2])
    assert [len(basis) for basis in bases] == [2, 2, 3, 3]
    torch.testing.assert_close([projected[2:], bases[2:]], [usual[2:], usual_bases[2:]])


@on_each_device
@pytest.mark.parametrize("commit", ["step", "manual"])
def test_stacked_layers_are_filtered_as_they_are_alone(device, commit):
    shapes = [(6, 5), (6, 5), (6, 5), (3, 5), (4, 1, 3, 3), (4, 1, 3, 3), (6,), (6,)]
    alone = [torch.ones(shape) for shape in shapes]
    stacked = [weight.to(device, copy=True) for weight in alone]

    def filtered(weights):
        groups = {weight: 4 for weight in weights if weight.dim() == 4}
        return FilteredSGD(weights, groups=groups, commit=commit, refresh=2, backend="torch")

    optimizers = [filtered(stacked), *(filtered([weight]) for weight in alone)]
    for step in range(4):
        for weights in (stacked, alone):
            set_gradients(weights, step)
            weights[1].grad *= 100 * (step % 2)
            weights[-1].grad *= step // 2
        for optimizer in optimizers:
            optimizer.step()
            if step == 1:
                optimizer.commit()
    torch.testing.assert_close([weight.cpu() for weight in stacked], alone)


def test_a_space_whose_rows_an_older_release_left_on_the_host_still_works():
    vectors = torch.randn(2, 50, generator=rng())
    usual = GradientSpace([50], 2, backend="torch")
    with WatchedDevice(has_float64=False):
        old = GradientSpace([50], 2, DEVICE, "torch")
        old._bases = copy.deepcopy(usual._bases)
        results = [vectors.to(space.device, copy=True) for space in (old, usual)]
        for space, (learned, probe) in zip((old, usual), results, strict=True):
            space.update([learned])
            space.project_([probe])
        assert_identical(results[0].cpu(), results[1])
    assert not torch.equal(results[1], vectors)


@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        (test_space.test_a_stream_of_low_rank_gives_the_exact_svd, (2100, 16, 16)),
        (test_space.test_a_stream_of_low_rank_gives_the_exact_svd, (70_001, 3, 3)),
        (test_space.test_the_basis_stays_orthonormal_over_100_000_updates, (16, "growing")),
        (test_space.test_the_basis_stays_orthonormal_over_100_000_updates, (4, "nearly inside")),
        (test_space.test_zero_repeated_and_opposite_vectors_give_the_right_rank, (1e-15,)),
        (test_space.test_mixed_scales_keep_the_strongest_directions, ((0, -15, 15, 0, 15),)),
        (test_space.test_a_non_finite_vector_changes_no_basis, (3e38,)),
        (test_space.test_projection_removes_even_a_dominant_part_inside, (70_001, 1e-5, 1e15)),
        (
            test_orthogonal.test_the_weight_change_is_outside_the_basis_with_momentum_and_decay,
            (16, 1e-2),
        ),
    ],
)
def test_the_hardest_cases_hold_in_float32_too(monkeypatch, case, arguments):
    monkeypatch.setattr(Bases, "working_dtype", torch.float32)
    with torch.autocast("cpu"):  # which float64 would be safe from
        case(Target("twin"), *arguments)
