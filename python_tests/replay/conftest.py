"""Every case runs with the stand-in for capture, and with real graphs if there is a GPU."""

import warnings
from collections import Counter

import pytest
import torch

from ogl_ext.layers import set_backend
from ogl_ext.methods import METHODS, MethodSetup
from ogl_ext.methods.muon import Muon
from ogl_ext.replay import capture, checks
from ogl_ext.samplers import SAMPLERS, FixedSampler
from ogl_ext.spaces import Size, Task, get_space
from ogl_ext.training import Feed, Recipe, Trainer, seeded
from python_tests.replay import stand_in
from python_tests.torch_helpers import random_batch, rng

SIZES = {"darts": Size(3, 4), "nb201": Size(1, 4), "mobilenet": Size(5, 4)}


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        stand_in.install(monkeypatch)
    monkeypatch.setattr(checks, "_warned", False)
    # With these, a GPU repeats its results as closely as a CPU does.
    with (
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "Training without CUDA graphs")
        yield torch.device(request.param)


@pytest.fixture
def counts(device, monkeypatch):
    """How many graphs were recorded, and how often any was replayed."""
    counts, record = Counter(), capture.record

    def counting(*arguments):
        replay = record(*arguments)
        counts["recorded"] += 1
        return lambda: (counts.update(["replayed"]), replay())

    monkeypatch.setattr(capture, "record", counting)
    return counts


@pytest.fixture
def new_trainer(device):
    def build(
        graphs=True,
        space="darts",
        sampler="fixed",
        method="none",
        setup=None,
        change=lambda network: None,
        batch=random_batch,
        **recipe,
    ):
        size, space, task = SIZES[space], get_space(space), Task(3, 1, 8, 8)
        path = space.sample(rng(3))
        with seeded(0):
            if sampler == "fixed" and method != "ogl":
                network = space.network(path, task, size, auxiliary="auxiliary" in recipe)
            else:
                network = space.supernet(task, size)
            change(network)
        set_backend(network, "torch")
        parts = network.to(device), space, setup or MethodSetup()
        if isinstance(sampler, str):
            fixed = sampler == "fixed"
            sampler = (
                FixedSampler(space, device, path) if fixed else SAMPLERS[sampler](space, device)
            )

        def train(step):
            return tuple(tensor.to(device) for tensor in batch(step))

        return Trainer(
            sampler,
            Muon(*parts, speed=0.2) if method == "muon" else METHODS[method](*parts),
            Recipe(**{"steps": 6, "steps_per_epoch": 3, "lr": 0.02} | recipe),
            Feed(train, lambda step: train(1000 + step), 8, 3),
            seed=0,
            cuda_graphs=graphs,
        )

    return build


@pytest.fixture
def assert_trains_as_eager(new_trainer):
    """Gives the trainer that had graphs on."""

    def check(tolerance=1e-3, **options):
        trainers = new_trainer(graphs=True, **options), new_trainer(graphs=False, **options)
        start = trainers[0].state_dict()["weights"]
        found, wanted = ([line["loss"] or 0 for line in trainer.run()] for trainer in trainers)
        assert found == pytest.approx(wanted, rel=tolerance)
        found, wanted = (trainer.state_dict() for trainer in trainers)
        moved = wanted["weights"] - start
        assert (found["weights"] - wanted["weights"]).norm() < 10 * tolerance * moved.norm()
        assert torch.equal(found["weights"] == start, moved == 0) or tolerance > 1e-3
        for name in ("buffers", "skips", "sampler"):
            near = {"rtol": 10 * tolerance, "atol": tolerance}
            torch.testing.assert_close(found[name], wanted[name], **near)
        return trainers[0]

    return check
