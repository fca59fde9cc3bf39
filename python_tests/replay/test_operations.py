import pytest
import torch
from torch import nn

from ogl_ext.layers import Branch, Cell, Chain, Zero, set_backend
from ogl_ext.layers.modules import running_cells_with
from ogl_ext.replay import capture
from ogl_ext.replay.cells import OperationGraphs
from python_tests.torch_helpers import rng

CASES = {
    "darts": {"space": "darts", "method": "ogl", "steps": 2},
    "nb201": {"method": "ogl", "steps": 8},
    "mobilenet": {"space": "mobilenet", "steps": 2, "lr": 1e-3},
    "gdas": {"sampler": "gdas", "steps": 3},
    "nsas": {"method": "nsas", "steps": 3},
    "wpl": {"method": "wpl", "steps": 8},
    "ogl-filter": {"method": "ogl-filter", "steps": 3},
    "bf16": {"bf16": True, "steps": 3, "tolerance": 2e-2},
}


@pytest.mark.parametrize("case", CASES)
def test_changing_paths_train_as_they_do_eagerly(assert_trains_as_eager, counts, case):
    assert_trains_as_eager(**{"space": "nb201", "sampler": "random"} | CASES[case])
    assert counts["replayed"] >= 2 * counts["recorded"] > 0


def test_a_method_that_watches_layers_gets_no_graphs(new_trainer, counts):
    list(new_trainer(space="nb201", sampler="random", method="di", steps=2).run())
    assert not counts


class Small(Cell):
    """The second input reaches the output only through `Zero`, and `idle` not at all."""

    def __init__(self, extra):
        super().__init__()
        self.first, self.second, self.idle = (
            Chain(nn.Conv2d(2, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2), extra)
            for _ in range(3)
        )
        self.zero, self.skip = Zero(), nn.Identity()

    def forward(self, x, y, scale=None):
        nodes = [
            [Branch(0, self.first, scale), Branch(1, self.zero)],
            [Branch(1, self.idle)],
            [Branch(2, self.second), Branch(0, self.skip)],
        ]
        return self.run([x, y], nodes, [2, 4])


def results(device, runner, use, extra=None):
    """The gradients and statistics after `use(cell, x, y)`, done twice on other values."""
    torch.manual_seed(0)
    cell, found = Small(extra or nn.Tanh()).to(device), []
    set_backend(cell, "torch")
    for seed in range(2):
        inputs = [
            x.to(device).requires_grad_() for x in torch.randn(2, 3, 2, 4, 4, generator=rng(seed))
        ]
        with running_cells_with(runner):
            found.append(use(cell, *inputs))
        found += [x.grad for x in inputs]
    return found, [weight.grad for weight in cell.parameters()], list(cell.buffers())


def once(cell, x, y):
    (output := cell(x, y)).square().sum().backward()
    return output


def gated(cell, x, y):
    gate = x.detach().mean().requires_grad_()
    cell(x, y, gate).square().sum().backward()
    return gate.grad


def twice_before_backward(cell, x, y):
    (cell(x, y) * cell(y, x)).sum().backward()


def abandoned_first(cell, x, y):
    cell(y, x)
    return once(cell, x, y)


def with_a_hook(cell, x, y):
    seen = []
    with cell.second[0].register_forward_hook(lambda *_: seen.append(1)):
        once(cell, x, y)
    return len(seen)


@pytest.mark.parametrize("use", [once, gated, twice_before_backward, abandoned_first, with_a_hook])
def test_a_cell_gives_eager_gradients_and_leaves_idle_weights_none(device, counts, use):
    found, wanted = (results(device, runner, use) for runner in (OperationGraphs(), None))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert 0 < counts["recorded"] <= 10


def test_dropout_draws_what_it_draws_eagerly(device):
    found, wanted = (
        results(device, each, once, nn.Dropout()) for each in (OperationGraphs(), None)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_a_second_backward_pass_is_refused(device):
    def retaining(cell, x, y):
        loss = cell(x, y).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    with pytest.raises(RuntimeError, match="--no-cuda-graphs"):
        results(device, OperationGraphs(), retaining)


def test_a_wrong_graph_is_dropped_with_a_warning(device, monkeypatch):
    record, made = capture.record, []

    def third_does_nothing(*arguments):
        made.append(record(*arguments))
        return (lambda: None) if len(made) == 6 else made[-1]

    monkeypatch.setattr(capture, "record", third_does_nothing)
    with pytest.warns(RuntimeWarning, match="other results"):
        found = results(device, OperationGraphs(), once)
    torch.testing.assert_close(found, results(device, None, once), rtol=1e-4, atol=1e-4)
    assert len(made) == 6


def test_no_graph_is_added_to_a_full_gpu(device, counts, monkeypatch):
    monkeypatch.setattr(capture, "has_room", lambda _: False)
    results(device, OperationGraphs(), once)
    assert not counts
