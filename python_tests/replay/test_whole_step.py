import copy
import gc
import math
import random
import weakref

import pytest
import torch
from torch import nn

from ogl_ext.methods import MethodSetup
from ogl_ext.replay import capture
from ogl_ext.replay.checks import check_agreement
from ogl_ext.replay.whole_step import CHECKED_STEPS, WholeStep
from ogl_ext.training import Trainer
from python_tests.torch_helpers import random_batch

CASES = {
    "regularised": {"drop_path": 0.3, "auxiliary": 0.4, "label_smoothing": 0.1, "warmup": 0.4},
    "adamw": {"setup": MethodSetup(optimizer="adamw"), "lr": 1e-3, "space": "nb201"},
    "muon": {"method": "muon"},
    "ogl in stages": {"method": "ogl", "space": "nb201", "setup": MethodSetup(staged=True)},
    "bf16": {"bf16": True, "space": "nb201", "tolerance": 1e-2},
    "mobilenet": {"space": "mobilenet", "lr": 1e-3},
}


class Before(nn.Module):
    """Applies a user's function, which also gets the number of its call, before a layer."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function, self.calls = layer, function, 0
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        return self.layer(self.function(x, self.calls))


def with_function(function):
    def change(network):
        network.classifier = Before(network.classifier, function)

    return {"change": change, "space": "nb201"}


@pytest.mark.parametrize("case", CASES)
def test_replayed_steps_train_as_eager_ones(assert_trains_as_eager, counts, case):
    assert_trains_as_eager(**CASES[case])
    assert counts == {"recorded": 1, "replayed": 5}


def test_each_replay_draws_the_dropout_of_its_own_step(assert_trains_as_eager, counts):
    assert_trains_as_eager(**with_function(lambda x, _: nn.functional.dropout(x)))
    assert counts["replayed"] == 5


def test_a_replayed_step_is_skipped_when_its_loss_is_not_finite(assert_trains_as_eager):
    def batch(step):
        images, labels = random_batch(step)
        return images * (math.nan if step in (2, 4) else 1), labels

    trainer = assert_trains_as_eager(batch=batch, space="nb201")
    assert trainer._whole().is_replaying
    assert trainer.state_dict()["last_skipped_step"] == 5


def test_a_batch_of_another_size_runs_eagerly(assert_trains_as_eager, counts):
    def batch(step):
        return tuple(part[: 5 if step == 4 else 8] for part in random_batch(step))

    assert_trains_as_eager(batch=batch, space="nb201")
    assert counts == {"recorded": 1, "replayed": 4}


def test_a_resumed_training_goes_on_as_the_whole_one(new_trainer):
    whole, resumed = (new_trainer(space="nb201", steps=10) for _ in range(2))
    steps = whole.run()
    for _ in range(5):
        next(steps)
    saved = copy.deepcopy(whole.state_dict())
    assert isinstance(saved["method"]["optimizer"]["param_groups"][0]["lr"], float)
    list(steps)
    for _ in range(2):  # the second time, it has a graph of the state that is replaced
        resumed.load_state_dict(copy.deepcopy(saved))
        list(resumed.run())
        torch.testing.assert_close(resumed.state_dict()["weights"], whole.state_dict()["weights"])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, _: x * (1 + 0 * x.sum().item()), "waits for the GPU"),
        (lambda x, _: x * (1 + 0 * random.random()), "random numbers on the CPU"),
    ],
)
def test_a_network_that_cannot_be_recorded_trains_eagerly(assert_trains_as_eager, function, cause):
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        trainers = [assert_trains_as_eager(**with_function(function)) for _ in range(2)]
    assert len(warned) == 1
    assert not any(trainer._whole().is_replaying for trainer in trainers)


def test_a_number_fixed_in_the_graph_is_caught(new_trainer):
    trainer = new_trainer(**with_function(lambda x, calls: x * calls))
    with pytest.warns(RuntimeWarning, match="other results"):
        list(trainer.run())
    assert not trainer._whole().is_replaying


def test_a_fixed_rate_is_caught_and_leaves_no_trace(assert_trains_as_eager, monkeypatch):
    def set_rate(trainer, _):
        trainer.method.optimizer.param_groups[0]["lr"] = trainer.recipe.rate(trainer.index)

    monkeypatch.setattr(Trainer, "_set_rate", set_rate)
    with pytest.warns(RuntimeWarning, match="other results"):
        assert_trains_as_eager(space="nb201")


def test_a_stale_input_is_caught(new_trainer, monkeypatch):
    load = WholeStep._load

    def into_new_tensors(whole, *arguments):
        kept.append(whole._inputs)
        whole._inputs = []
        load(whole, *arguments)

    kept = []
    monkeypatch.setattr(WholeStep, "_load", into_new_tensors)
    with pytest.warns(RuntimeWarning, match="other results"):
        list(new_trainer(space="nb201").run())


def test_a_finished_trainer_frees_its_graph_at_once(new_trainer):
    trainer = new_trainer(space="nb201", steps=CHECKED_STEPS + 2)
    list(trainer.run())
    whole = weakref.ref(trainer._whole())
    gc.disable()
    try:
        del trainer
        assert whole() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("replayed", "eager"),
    [(math.nan, 1.0), (1.0, math.nan), (1.0, math.inf), (1e-9, 0.0), (1.1, 1.0)],
)
def test_the_comparison_lets_no_difference_pass(replayed, eager):
    check_agreement([torch.tensor([eager])], [torch.tensor([eager])])
    with pytest.raises(capture.ReplayError):
        check_agreement([torch.tensor([replayed])], [torch.tensor([eager])])


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
def test_training_and_later_graphs_survive_a_capture_that_cuda_ends(assert_trains_as_eager):
    def waiting(x, _):
        torch.cuda.synchronize()
        return nn.functional.dropout(x)

    with pytest.warns(RuntimeWarning, match="without CUDA graphs"):
        assert_trains_as_eager(**with_function(waiting))
    torch.cuda.empty_cache()
    assert assert_trains_as_eager(drop_path=0.3)._whole().is_replaying
