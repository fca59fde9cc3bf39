import numpy as np
import pytest
import torch
from torch import nn

from ogl_ext.methods.di import Projector

KEPT = torch.tensor(False)


def patches(layer, x):
    """Per group, the vector under the filter at each position: the output's gradient by weight."""
    output = layer(x[None])[0]
    output = output.T if isinstance(layer, nn.Linear) else output.flatten(1)
    firsts = range(0, len(output), len(output) // getattr(layer, "groups", 1))
    return [
        [
            torch.autograd.grad(value, layer.weight, retain_graph=True)[0][row].flatten().numpy()
            for value in output[row]
        ]
        for row in firsts
    ]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(3, 4, 3, padding=1), (3, 4, 5)),
        (nn.Conv2d(3, 3, 3, stride=2, padding=2, dilation=2, groups=3), (3, 5, 6)),
        (nn.Conv2d(4, 6, (1, 3), padding="same", groups=2), (4, 3, 3)),
        (nn.Linear(5, 3), (1, 5)),
    ],
)
def test_the_projector_is_recursive_least_squares(layer, shape):
    layer, alpha = layer.double(), 0.3
    projector, fan_in = Projector(layer, staged=False), layer.weight[0].numel()
    expected = [np.eye(fan_in) for _ in range(getattr(layer, "groups", 1))]
    for _ in range(3):
        x = torch.randn(shape, dtype=torch.float64)
        projector.observe(x, alpha, KEPT)
        for p, vectors in zip(expected, patches(layer, x), strict=True):
            for vector in vectors:
                k = p @ vector
                p -= np.outer(k, k) / (alpha * len(vectors) + vector @ k)
    gradient = torch.randn_like(layer.weight)
    if gradient.dim() == 4:
        gradient = gradient.contiguous(memory_format=torch.channels_last)
    wanted = gradient.numpy().reshape(len(expected), -1, fan_in) @ np.array(expected)
    projector.project_(gradient)
    np.testing.assert_allclose(gradient.numpy().reshape(wanted.shape), wanted, atol=1e-9)
    assert projector.rank_share() == pytest.approx(
        np.mean([np.trace(p) for p in expected]) / fan_in
    )


@pytest.mark.parametrize("scale", [1e3, 1e15])
def test_a_projected_step_leaves_the_response_to_a_seen_input(scale):
    projector, x, gradient = Projector(nn.Linear(6, 2), False), torch.randn(6), torch.randn(2, 6)
    projector.observe(x * scale, 1.0, KEPT)
    before = (gradient @ x).norm()
    projector.project_(gradient)
    assert (gradient @ x).norm() < 1e-5 * before


def test_a_step_uses_only_the_inputs_of_earlier_steps(rig, overlapping, bare_sgd):
    run, architecture = rig("di", setup=bare_sgd), overlapping[0]
    layer = run.model.cells[0].operations["0_1_nor_conv_3x3"][1]
    seen = run.model.embed(run.batch(0)[0])[0].detach().relu().mean(0)
    steps = run.trainer(architecture, 2).run()
    next(steps)
    (gradient,) = torch.autograd.grad(run.loss(architecture, run.batch(1)), layer.weight)
    vectors = torch.tensor(np.array(patches(layer, seen)[0]))
    projector = torch.linalg.inv(torch.eye(18) + vectors.T @ vectors / len(vectors))
    wanted = layer.weight.detach().flatten(1) - 0.05 * gradient.flatten(1) @ projector
    next(steps)
    torch.testing.assert_close(layer.weight.detach().flatten(1), wanted)


def test_the_logged_rank_falls_and_scoring_does_not_move_it(rig, overlapping):
    run = rig("di")
    ranks = [1.0] + [line["projector_rank"] for line in run.train(overlapping[0], 5)]
    assert (np.diff(ranks) < 0).all()
    run.model(run.batch(9)[0], overlapping[1])
    assert run.method.metrics()["projector_rank"] == ranks[-1] > 0


def test_in_stages_the_rank_falls_at_the_stages_end(rig, overlapping):
    run = rig("di", setup={"staged": True})
    assert run.train(overlapping[0], 2)[-1]["projector_rank"] == 1
    run.method.end_stage()
    assert run.method.metrics()["projector_rank"] < 1


def test_in_stages_a_step_that_is_read_stands_for_those_before_it(rig, overlapping, monkeypatch):
    observe, reads, sums = Projector.observe, [], []
    monkeypatch.setattr(Projector, "observe", lambda *given: reads.append(observe(*given)))
    for every in (1, 3):
        run = rig("di", setup={"staged": True, "all_layers": True}, every=every)
        # The stem's input is then the same in every step.
        run.batch = lambda _, same=run.batch(0): same  # noqa: B008
        reads.clear()
        run.train(overlapping[0], 7)
        run.method.end_stage()
        sums.append((len(reads), next(iter(run.method.projectors.values())).sums[0]))
    (all_reads, exact), (fewer_reads, sampled) = sums
    assert exact.any()
    torch.testing.assert_close(sampled, exact)
    assert fewer_reads * 7 == all_reads * 3
