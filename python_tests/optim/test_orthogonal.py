import copy

import numpy as np
import pytest
import torch
from torch import nn

from ogl_ext.errors import InputError
from ogl_ext.kernels.bases import SlotShape
from python_tests.optim.oracle import StreamingSvd, array, share_inside
from python_tests.optim.samples import SETTINGS
from python_tests.optim.stepping import everything_in, flat, parameters_of, set_gradients, train
from python_tests.torch_helpers import assert_identical

# Both optimizers take these, and have a momentum of 0.9 by default.
EITHER = {"lr": 0.1, "weight_decay": 0.01}


@pytest.mark.parametrize(
    "options",
    [SETTINGS, SETTINGS | {"nesterov": True}, {"lr": 0.1, "momentum": 0, "weight_decay": 0}],
)
def test_rank_0_equals_torch_sgd(target, options):
    def groups(parameters):
        return [{"params": parameters[:2]}, {"params": parameters[2:], "lr": 0.03}]

    mine, theirs = (parameters_of(target, (), (3, 5), (0,), (20_000,)) for _ in range(2))
    optimizers = [target.optimizer(groups(mine), rank=0, **options)]
    optimizers.append(torch.optim.SGD(groups(theirs), **options))
    for optimizer, parameters in zip(optimizers, (mine, theirs), strict=True):
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        for seed in range(8):
            train(optimizer, [seed], parameters[1:] if seed % 3 == 0 else None)
            scheduler.step()
    torch.testing.assert_close(mine, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("rank", "commit", "nesterov", "last"),
    [
        (4, "step", False, 1100),
        (16, "step", True, 2100),
        (3, "manual", False, 50),
        (64, "manual", False, 50),
        (2, "step", False, 70_000),
        (2, "manual", True, 70_000),
    ],
)
def test_steps_follow_float64(target, rank, commit, nesterov, last):
    *slot, plain = parameters_of(target, (4, 3, 3, 3), (5,), (0,), (last,), (9,))
    optimizer = target.optimizer(
        [*slot, plain], rank=rank, slots=[slot], commit=commit, nesterov=nesterov, **SETTINGS
    )
    weights, velocity, size = flat([*slot, plain]), 0, len(flat(slot))
    learning = StreamingSvd(*SlotShape.of(size, rank))
    effective = copy.copy(learning) if commit == "manual" else learning
    for seed in range(22 if last < 10_000 else 11):
        train(optimizer, [seed])
        gradient = flat(p.grad for p in [*slot, plain])
        direction = gradient + 0.01 * weights
        velocity = 0.9 * velocity + direction
        update = 0.1 * (direction + 0.9 * velocity if nesterov else velocity)
        update[:size] = effective.project(update[:size])
        weights -= update
        learning.update(gradient[:size])
        if commit == "manual" and seed % 5 == 4:
            optimizer.commit()
            effective = copy.copy(learning)
    np.testing.assert_allclose(flat([*slot, plain]), weights, atol=3e-4)


@pytest.mark.parametrize("rank", [1, 4, 16])
@pytest.mark.parametrize("novelty", [1, 1e-2])
def test_the_weight_change_is_outside_the_basis_with_momentum_and_decay(either, rank, novelty):
    rng = np.random.default_rng(0)
    slot = parameters_of(either, (20, 30), (41,))
    optimizer = either.optimizer(slot, rank=rank, slots=[slot], **EITHER)
    usual = [rng.standard_normal(p.shape) for p in slot]
    for _ in range(24):
        for parameter, mean in zip(slot, usual, strict=True):
            parameter.grad = either.tensor(mean + novelty * rng.standard_normal(mean.shape))
            parameter.data *= 0.1  # small weights round away less of the change
        basis, before = array(optimizer.space.basis(0)), flat(slot)
        optimizer.step()
        assert share_inside(basis, flat(slot) - before) < 1e-4
    assert len(basis) == rank


def test_idle_slots_do_not_move(either):
    busy, idle = parameters_of(either, (40,), (40,))
    optimizer = either.optimizer([busy, idle], **EITHER)
    train(optimizer, range(3))

    def state():
        return copy.deepcopy([idle.data, optimizer.state[idle], optimizer.space.basis(1)])

    before, busy_before = state(), busy.clone()
    train(optimizer, range(3, 6), [busy])
    assert_identical(state(), before)
    assert not torch.equal(busy, busy_before)


def test_a_tensor_without_a_gradient_stays_while_its_slot_stays_orthogonal(either):
    slot = parameters_of(either, (30,), (20,))
    optimizer = either.optimizer(slot, slots=[slot], **EITHER)
    train(optimizer, range(5))
    for active in (slot[:1], slot):
        basis, before = array(optimizer.space.basis(0)), flat(slot)
        train(optimizer, [4 + len(active)], active)
        change = flat(slot) - before
        assert share_inside(basis, change) < 1e-4
        assert change[30:].any() == (len(active) == 2)


LAYOUTS = {
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "innermost first": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
    "reversed": lambda t: t.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "with gaps": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rank", [0, 4])
def test_the_order_in_memory_changes_nothing_even_in_mid_training(either, layout, rank):
    usual, moved = (parameters_of(either, (7,), (12, 19, 3, 5)) for _ in range(2))
    optimizers = [either.optimizer(p, rank=rank, slots=[p], **EITHER) for p in (usual, moved)]
    for optimizer, parameters in zip(optimizers, (usual, moved), strict=True):
        train(optimizer, range(2))
        if parameters is moved:
            moved[1].data = LAYOUTS[layout](moved[1].data)
        train(optimizer, range(2, 5))
        parameters[1].grad = parameters[1].grad.contiguous()  # not the order of its parameter
        optimizer.step()
    torch.testing.assert_close(moved, usual)


def test_replaced_storages_and_buffers_are_noticed(either):
    usual, moved = (parameters_of(either, (50,)) for _ in range(2))
    reference, optimizer = (either.optimizer(p, **EITHER) for p in (usual, moved))
    state = optimizer.state[moved[0]]
    changes = [
        lambda: setattr(moved[0], "data", moved[0].data.clone()),
        lambda: moved[0].untyped_storage().resize_(4000),
    ]
    for key in state.keys() - {"protection"}:
        changes.append(lambda key=key: state.update({key: state[key].clone()}))
        changes.append(lambda key=key: setattr(state[key], "data", state[key].clone()))
    changes.append(lambda: optimizer.load_state_dict(optimizer.state_dict()))
    for seed, change in enumerate(changes):
        train(optimizer, [seed])
        change()
    train(optimizer, [len(changes)])
    train(reference, range(len(changes) + 1))
    assert_identical(everything_in(optimizer), everything_in(reference))


def test_groups_can_be_added_and_momentum_switched_on(target):
    mine, theirs = (parameters_of(target, (5,), (6,)) for _ in range(2))
    options = SETTINGS | {"momentum": 0}
    pair = target.optimizer(mine[:1], rank=0, **options), torch.optim.SGD(theirs[:1], **options)
    for optimizer, parameters in zip(pair, (mine, theirs), strict=True):
        train(optimizer, range(2))
        optimizer.add_param_group({"params": parameters[1:], "lr": torch.tensor(0.5)})
        train(optimizer, range(2))
        optimizer.param_groups[0]["momentum"] = 0.5
        train(optimizer, range(3))
    torch.testing.assert_close(mine, theirs)


@pytest.mark.parametrize("commit", ["step", "manual"])
def test_resumes_bit_for_bit(either, commit):
    first = parameters_of(either, (6, 7), (9,))
    optimizer = either.optimizer(first, commit=commit)
    train(optimizer, range(12))
    optimizer.commit()
    train(optimizer, range(12, 14))
    resumed = either.optimizer(copy.deepcopy(first), commit=commit)
    resumed.load_state_dict(optimizer.state_dict())
    copied = copy.deepcopy(optimizer)
    for each in (optimizer, resumed, copied):
        train(each, range(14, 18))
        each.commit()
        train(each, [18])
    assert_identical(everything_in(resumed), everything_in(optimizer))
    assert_identical(everything_in(copied), everything_in(optimizer))
    with pytest.raises(InputError, match="rank"):
        either.optimizer(first, commit=commit, rank=5).load_state_dict(optimizer.state_dict())


def test_grad_scaler_and_autocast_work_and_an_overflow_changes_nothing(either):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 8, 3), nn.Flatten(), nn.Linear(32, 3))
    model = model.to(either.device, memory_format=torch.channels_last)
    images, results = either.tensor(torch.randn(4, 2, 16, 4, 4)), []
    for enabled in (False, True):
        network = copy.deepcopy(model)
        optimizer = either.optimizer(network.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler(either.device, init_scale=1024, enabled=enabled)
        for batch in [*images[:2], *([None] if enabled else []), *images[2:]]:
            optimizer.zero_grad()
            before = everything_in(optimizer)
            with torch.autocast(either.device, torch.bfloat16):
                loss = network(images[0] if batch is None else batch).float().square().mean()
            scaler.scale(loss).backward()
            if batch is None:
                network[2].bias.grad[0] = float("inf")
            with torch.autocast(either.device, torch.bfloat16):
                scaler.step(optimizer)
            scaler.update()
            if batch is None:
                assert_identical(everything_in(optimizer), before)
        assert optimizer.space.basis(0).dtype == torch.float32
        results.append([*network.parameters(), optimizer.space.singular_values(0)])
    assert scaler.get_scale() == 512
    torch.testing.assert_close(*results)


def test_a_step_divides_by_grad_scale_and_is_skipped_for_found_inf(either):
    usual, scaled = (parameters_of(either, (40,), (7,)) for _ in range(2))
    reference, optimizer = (either.optimizer(p, slots=[p[:1]]) for p in (usual, scaled))
    train(reference, [0, 2])
    for seed in range(3):
        set_gradients(scaled, seed)
        for parameter in scaled:
            parameter.grad *= 1024
        optimizer.grad_scale, optimizer.found_inf = either.tensor(1024), either.tensor(seed == 1)
        optimizer.step()
    assert_identical(everything_in(optimizer), everything_in(reference))


def test_a_non_finite_gradient_changes_no_basis_without_a_scaler(either):
    parameters = parameters_of(either, (40,))
    optimizer = either.optimizer(parameters)
    train(optimizer, range(3))
    before = everything_in(optimizer)[2]
    parameters[0].grad[7] = float("nan")
    optimizer.step()
    assert_identical(everything_in(optimizer)[2], before)


def test_a_step_is_noticed_by_autograd(either):
    parameters = parameters_of(either, (4,))
    loss = parameters[0].square().sum()
    train(either.optimizer(parameters), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: setattr(p, "grad", p.grad.to_sparse()), "dense"),
        (lambda p: setattr(p.grad, "data", p.grad.double()), "float32"),
        (lambda p: setattr(p.grad, "data", p.grad[:3]), "shape"),
        (lambda p: p.grad.untyped_storage().resize_(8), "storage"),
        (lambda p: p.untyped_storage().resize_(0), "storage"),
        (lambda p: setattr(p, "data", p.data.half()), "float32"),
        (lambda p: setattr(p, "data", p.data[:3]), "size"),
    ],
)
def test_a_bad_tensor_raises_before_anything_changes(either, spoil, message):
    good, bad = parameters_of(either, (8,), (8,))
    optimizer = either.optimizer([good, bad])
    train(optimizer, [0])
    before = good.clone()
    spoil(bad)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert_identical(good, before)


def test_bad_arguments_raise(target):
    a, b = parameters_of(target, (4,), (4,))
    for options, message in [
        ({"lr": -1}, "lr"),
        ({"nesterov": True, "momentum": 0}, "nesterov"),
        ({"commit": "never"}, "commit"),
        ({"slots": [[b]]}, "not among the parameters"),
        ({"slots": [[a], [a]]}, "already in a slot"),
    ]:
        with pytest.raises(ValueError, match=message):
            target.optimizer([a], **options)
    with pytest.raises(ValueError, match="one optimizer per device"):
        target.optimizer([a, nn.Parameter(torch.zeros(2, device="meta"))])
