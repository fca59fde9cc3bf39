import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ogl_ext.methods.muon import Muon, equalised


@pytest.fixture
def muon_rig(rig):
    def build(prepare=lambda model: None):
        run = rig("none")
        prepare(run.model)
        run.method = Muon(run.model, run.space, run.method.setup, speed=0.4)
        return run

    return build


def by_svd(matrix):
    """The polynomial, applied to the singular values in float64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@given(st.integers(1, 40), st.integers(1, 40), st.integers(-8, 8), st.integers(0, 1000))
def test_equalising_keeps_the_singular_vectors_at_any_scale(rows, columns, power, seed):
    generator = torch.Generator().manual_seed(seed)
    matrices = torch.randn(2, rows, columns, generator=generator) * 10.0**power
    for matrix, found in zip(matrices, equalised(matrices), strict=True):
        torch.testing.assert_close(found.double(), by_svd(matrix), atol=2e-3, rtol=0)


def test_singular_values_that_differ_a_hundredfold_end_within_a_factor_of_two():
    values = torch.linalg.svdvals(equalised(torch.logspace(-2, 0, 16).diag()[None]))
    assert values.min() > 0.65
    assert values.max() < 1.25


def test_convolutions_turn_at_their_own_norm_and_other_weights_take_sgds_step(
    rig, muon_rig, overlapping
):
    run, plain, architecture = muon_rig(), rig("none"), overlapping[0]
    weights = list(run.model.parameters())
    loss = run.loss(architecture, run.batch(0))
    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
    before = [weight.detach().clone() for weight in weights]
    run.train(architecture, 1)
    plain.train(architecture, 1)
    turned = 0
    for old, gradient, new, sgd in zip(
        before, gradients, weights, plain.model.parameters(), strict=True
    ):
        if old.dim() < 4 or gradient is None:
            torch.testing.assert_close(new, sgd)
            continue
        direction = by_svd(gradient.flatten(1)).view(old.shape)
        wanted = old - 0.4 * 0.05 * old.norm() * direction / direction.norm()
        torch.testing.assert_close(new, (wanted * old.norm() / wanted.norm()).float())
        turned += 1
    assert turned > 3


def test_a_skipped_step_changes_nothing(muon_rig, overlapping):
    run = muon_rig()
    run.spoilt = {2}
    steps = run.trainer(overlapping[0], 10).run()
    next(steps), next(steps)
    before = run.weights(), copy.deepcopy(run.method.state_dict()["momenta"])
    next(steps)
    after = run.weights(), run.method.state_dict()["momenta"]
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_resumed_training_ends_with_the_same_weights(muon_rig, overlapping):
    whole, second = muon_rig(), muon_rig()
    trainer, resumed = whole.trainer(overlapping[0], 6), second.trainer(overlapping[0], 6)
    for _ in trainer.run():
        if trainer.index == 3:
            resumed.load_state_dict(copy.deepcopy(trainer.state_dict()))
    list(resumed.run())
    assert second.weights().equal(whole.weights())


def test_a_frozen_convolution_stays_and_one_that_starts_at_zero_trains(muon_rig, overlapping):
    def convolutions(model):
        operations = model.cells[0].operations
        return [operations[key][1].weight for key in ("0_1_nor_conv_3x3", "2_3_nor_conv_3x3")]

    def prepare(model):
        frozen, zero = convolutions(model)
        frozen.requires_grad_(False)
        torch.nn.init.zeros_(zero)

    run = muon_rig(prepare)
    frozen, zero = convolutions(run.model)
    before = frozen.clone()
    run.train(overlapping[0], 2)
    assert frozen.equal(before)
    assert zero.any()
