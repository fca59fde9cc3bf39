"""Each test here runs on the simulated GPU and, marked `cuda`, on a real one."""

import contextlib
import warnings

import pytest
import torch

from ogl_ext.kernels import backend
from ogl_ext.replay import capture
from ogl_ext.spaces import mobilenet_network
from ogl_ext.training import Trainer
from python_tests.gpu.simulated import simulated_gpu


class RealGpu:
    """Torch itself reports each wait, as a warning."""

    def __init__(self):
        self.waits = []

    @contextlib.contextmanager
    def watching(self):
        def note(message, category, file, line, *_):
            if "called a synchronizing" in str(message):
                self.waits.append(f"{file}:{line}")

        with warnings.catch_warnings(action="always"):
            warnings.showwarning = note
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    """Within `gpu.watching()`, `gpu.waits` gets an entry whenever the host waits for the device."""
    if request.param == "real":
        yield RealGpu()
        return
    problem = backend.native_problem
    monkeypatch.setattr(
        backend,
        "native_problem",
        lambda device: "the GPU is simulated" if device.type == "cuda" else problem(device),
    )
    monkeypatch.setattr(backend, "_warned", {"the GPU is simulated"})
    monkeypatch.setattr(capture, "is_available", lambda _: False)  # python_tests/replay has those
    with simulated_gpu(monkeypatch) as simulated:
        yield simulated


@pytest.fixture
def without_gpu(gpu, monkeypatch):
    """Within it, this is a machine that has none."""

    @contextlib.contextmanager
    def hidden():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            yield

    return hidden


@pytest.fixture
def trainers(monkeypatch):
    """Every trainer that is run."""
    run, seen = Trainer.run, []
    monkeypatch.setattr(Trainer, "run", lambda self: seen.append(self) or run(self))
    return seen


@pytest.fixture(autouse=True)
def _no_drawings(monkeypatch):
    """They take longer than these runs do, and no tensor goes into them."""
    monkeypatch.setattr("ogl_ext.engine.run.write_report", lambda *_: None)
    monkeypatch.setattr("ogl_ext.workflows.forgetting.plot_study", lambda *_: [])


@pytest.fixture(autouse=True)
def _one_block_a_layer(monkeypatch):
    """MobileNet's nine blocks differ only in size, and building them all takes seconds."""
    monkeypatch.setattr(mobilenet_network, "BLOCKS", mobilenet_network.BLOCKS[:1])
    monkeypatch.setattr(mobilenet_network, "_key", lambda stage, layer, _: f"{stage}_{layer}")


@pytest.fixture(scope="session")
def tiny(tiny_search):
    """Arguments for the smallest search that has every phase, on whichever device there is."""
    sizes = {"cells": 1, "channels": 2, "retrain_cells": 1, "retrain_channels": 2, "rank": 2}
    lengths = {"steps": 3, "retrain_steps": 3, "trial_steps": 1, "batch_size": 32}
    selection = {"candidates": 3, "finalists": 2, "calibration_batches": 1}
    space = "python_tests.gpu.samples:factory"
    return (
        {"data": tiny_search["data"], "space": space, "quiet": True} | sizes | lengths | selection
    )


@pytest.fixture
def pretrained(request):
    pytest.importorskip("timm")
    flags = request.getfixturevalue("tiny_pretrained")
    return flags | {"device": "cuda", "steps": 1, "retrain_steps": 1, "candidates": 2}


@pytest.fixture
def tiny_adapt():
    sizes = {"channels": 1, "retrain_channels": 1, "steps": 1, "retrain_steps": 1, "batch_size": 64}
    return sizes | {"candidates": 1, "controller_batch": 1, "finalists": 1, "quiet": True}
