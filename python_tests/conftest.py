import os
import signal

# Parallel workers already fill the cores, and OpenMP threads that spin would starve each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_terminal_summary(terminalreporter):
    from ogl_ext.kernels import load

    present = module.supported_isas() if (module := load().module) else []
    if absent := [isa for isa in ("baseline", "avx2", "avx512") if isa not in present]:
        terminalreporter.write_line(f"Instruction sets that were not run: {', '.join(absent)}")


@pytest.fixture(scope="session", autouse=True)
def _no_latency_in_results():
    """Timing every tiny run's model would take minutes, and would make equal results differ."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ogl_ext.phases.result.missing_packages", lambda: ["onnxruntime"])
        yield


@pytest.fixture
def with_latency(monkeypatch):
    monkeypatch.setattr("ogl_ext.phases.result.missing_packages", list)


@pytest.fixture
def signal_at(monkeypatch):
    """Raises a signal during one call of a method. Returns a list of each call's step index."""

    def install(owner, name, call, number=signal.SIGTERM):
        original, calls = getattr(owner, name), []

        def wrapped(*arguments):
            calls.append(getattr(arguments[0], "index", None))
            if len(calls) == call:
                signal.raise_signal(number)
            return original(*arguments)

        monkeypatch.setattr(owner, name, wrapped)
        return calls

    return install


def _write_stripes(path, count=60, side=8, classes=3, seed=0):
    """An .npz whose classes differ in which rows are bright."""
    import numpy as np

    labels = np.arange(count) % classes
    images = np.random.default_rng(seed).integers(0, 100, (count, side, side), dtype=np.uint8)
    bright = np.arange(side)[None, :] % (labels[:, None] + 2) == 0
    images += (150 * bright[:, :, None]).astype(np.uint8)
    np.savez(path, images=images, labels=np.array([f"every {n + 2}" for n in labels]))
    return path


@pytest.fixture(scope="session")
def write_stripes():
    return _write_stripes


@pytest.fixture(scope="session")
def tiny_search(tmp_path_factory):
    """Arguments for `run_search` that finish in about a second."""
    return {
        "data": str(_write_stripes(tmp_path_factory.mktemp("data") / "stripes.npz", count=90)),
        "device": "cpu",
        "cells": 3,
        "channels": 2,
        "steps": 6,
        "batch_size": 16,
        "candidates": 5,
        "finalists": 2,
        "screen_images": 6,
        "retrain_cells": 3,
        "retrain_channels": 4,
        "retrain_steps": 6,
    }


@pytest.fixture(scope="session")
def timm_weights(tmp_path_factory):
    """Gives a file of random weights for one of timm's models."""
    import timm
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("weights")

    def file_of(name):
        if not (file := folder / f"{name}.safetensors").exists():
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                model = timm.create_model(name)
                for norm in model.modules():
                    if isinstance(norm, torch.nn.BatchNorm2d):  # some start at zero
                        torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
                        torch.nn.init.uniform_(norm.bias, -0.5, 0.5)
            save_file(model.state_dict(), file)
        return str(file)

    return file_of


@pytest.fixture(scope="session")
def tiny_pretrained(tiny_search, timm_weights):
    """Arguments for `run_search` in a small pretrained space."""
    model = {"pretrained": "test_efficientnet", "weights": timm_weights("test_efficientnet")}
    sizes = {"image_size": 32, "steps": 6, "retrain_steps": 6, "batch_size": 16, "candidates": 6}
    return {"data": tiny_search["data"], "device": "cpu", "quiet": True} | model | sizes


@pytest.fixture(scope="session")
def finished_search(tmp_path_factory, tiny_search):
    """The folder of a finished search. Tests share it, so they must leave it unchanged."""
    from ogl_ext import run_search

    folder = tmp_path_factory.mktemp("runs") / "search"
    run_search(out=folder, quiet=True, **tiny_search)
    return folder
