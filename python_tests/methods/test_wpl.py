import pytest
import torch


def test_the_step_descends_the_loss_with_its_penalty(rig, overlapping, bare_sgd):
    run, architecture = rig("wpl", setup=bare_sgd, alpha=3.0), overlapping[0]
    method, weights = run.method, list(run.model.parameters())
    for weight, anchor in method.anchors.items():
        anchor += torch.randn_like(weight)
        method.fisher[weight].uniform_()
    loss = run.loss(architecture, run.batch(0))
    used = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
    sampled = [
        w for w, g in zip(weights, used, strict=True) if g is not None and w in method.fisher
    ]
    penalty = sum((method.fisher[w] * (w - method.anchors[w]) ** 2).sum() for w in sampled)
    gradients = torch.autograd.grad(loss + 3.0 / 2 * penalty, weights, materialize_grads=True)
    wanted = run.weights() - 0.05 * torch.cat([gradient.flatten() for gradient in gradients])
    run.train(architecture, 1)
    torch.testing.assert_close(run.weights(), wanted)


@pytest.mark.parametrize("old", [0.01, 1000.0])
def test_a_turn_ends_by_anchoring_and_by_averaging_in_the_validation_gradient(
    rig, overlapping, old
):
    run, architecture = rig("wpl", alpha=0.0, batches=2), overlapping[0]
    operations, method = run.model.cells[0].operations, run.method
    used, idle = (operations[key][1].weight for key in ("0_1_nor_conv_3x3", "0_1_nor_conv_1x1"))
    for fisher in method.fisher.values():
        fisher.fill_(old)
    steps = run.trainer(architecture, 2).run()
    next(steps)
    assert not method.anchors[used].equal(used)
    next(steps)
    assert method.anchors[used].equal(used)
    (gradient,) = torch.autograd.grad(run.loss(architecture, run.valid(1)), used)
    wanted = 0.1 * old + 0.9 * gradient**2
    torch.testing.assert_close(method.fisher[used], wanted * min(1, 10 / wanted.norm()))
    assert (method.fisher[idle] == old).all()


def test_a_sampled_architecture_is_kept_for_its_turn(rig):
    run, trained = rig("wpl", batches=3), []
    for _ in run.trainer("random", 6).run():
        trained.append({n for n, weight in run.model.named_parameters() if weight.grad is not None})
    assert trained[0] == trained[1] == trained[2] != trained[3] == trained[4] == trained[5]
