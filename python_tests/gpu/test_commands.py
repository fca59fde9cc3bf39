"""Every command on a GPU. A tensor that is left on the CPU makes torch refuse an operation."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

from ogl_ext import load_model, run_adapt, run_retrain, run_search
from ogl_ext.deploy import latency_estimate
from ogl_ext.methods import METHODS
from ogl_ext.runs import RunFolder, read_json
from ogl_ext.samplers import SAMPLERS
from ogl_ext.selection import SELECTORS
from ogl_ext.workflows import budget
from python_tests.gpu.samples import FAST, REGULARISED, devices_of, ogl

SEARCHES = {
    "darts": {"space": "darts", "cells": 2, "retrain_cells": 3, "sampler": "gdas", "muon": 0.2}
    | {"preset": "paper", "steps": 1, "retrain_steps": 2, "candidates": 1, "method": "none"}
    | REGULARISED
    | FAST,
    "nb201": {"space": "nb201", "sampler": "tournament", "method": "ogl", "selection": "loss"}
    | {"half_resolution": True, "steps": 2, "retrain_steps": 2, "drop_path": 0.2},
    "mobilenet": {"space": "mobilenet", "channels": 1, "retrain_channels": 1, "sampler": "random"}
    | {"preset": "paper", "method": "none", "steps": 1, "retrain_steps": 1, "candidates": 1},
    "filter": {"method": "ogl-filter", "method_options": "refresh=1", "selection": "combined"}
    | {"playoff": 2}
    | FAST,
    "di": {"method": "di", "sampler": "within-limits", "selection": "supernet"} | FAST,
    "nsas": {"method": "nsas", "sampler": "gdas", "selection": "inherited", "muon": 0.2},
    "wpl": {"method": "wpl", "method_options": "batches=2", "optimizer": "adamw"} | FAST,
    "paper": {"preset": "paper", "method_options": "shared=true", "flip": True} | FAST,
    "crops": {"resized_crops": True, "image_size": 8, "retrain_optimizer": "adamw"},
}


@pytest.fixture(autouse=True)
def _no_checkpoints(monkeypatch):
    """They take a third of a run this short. test_moving.py has them."""
    monkeypatch.setattr(RunFolder, "save_checkpoint", lambda *_: None)


def assert_trained_on_gpu(trainers, result):
    assert devices_of(trainers) == {"cuda"}
    assert 0 <= result["test_accuracy"] <= 1


@pytest.mark.parametrize(
    ("flag", "table"), [("sampler", SAMPLERS), ("method", METHODS), ("selection", SELECTORS)]
)
def test_the_searches_leave_nothing_out(flag, table):
    assert {flags.get(flag) for flags in SEARCHES.values()} >= set(table)


@pytest.mark.parametrize("name", SEARCHES)
def test_search(gpu, tiny, trainers, tmp_path, name):
    assert_trained_on_gpu(trainers, run_search(out=tmp_path, **tiny | SEARCHES[name]))
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert all(math.isfinite(line["loss"]) for line in lines)


def test_a_pretrained_search(gpu, pretrained, trainers, tmp_path):
    assert_trained_on_gpu(trainers, run_search(out=tmp_path, method="ogl", **pretrained | FAST))


def test_minutes_and_a_frontier(gpu, tiny, trainers, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_PROBE_CALLS", 2)
    result = run_search(out=tmp_path, minutes=10, frontier=2, **tiny | {"candidates": None})
    assert_trained_on_gpu(trainers, result)
    assert read_json(tmp_path / "config.json")["settings"]["candidates"] >= 8
    assert len(result["frontier"]) == 2


def test_limits_that_are_measured_on_the_cpu(gpu, tiny, trainers, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    monkeypatch.setattr(latency_estimate, "_PROBES", 2)
    monkeypatch.setattr(latency_estimate, "_SECONDS_A_PROBE", 0)
    limits = {"max_latency": 1000, "max_cost": 3, "cost": lambda net, image: net(image).numel()}
    result = run_search(out=tmp_path, **tiny | limits | {"finalists": 1})
    assert_trained_on_gpu(trainers, result)


def test_a_run_serves_every_later_command(gpu, tiny, trainers, tmp_path, capsys):
    run, space = tmp_path / "run", ("--space", tiny["space"])
    result = run_search(out=run, **tiny)
    again = run_retrain(run, out=tmp_path / "again", space=tiny["space"], quiet=True)
    assert again["architecture"] == result["architecture"]
    ogl("ranking", run, *space, "--architectures", 2, "--no-cuda-graphs", "--quiet")
    assert len((run / "ranking.csv").read_text().splitlines()) == 3
    assert_trained_on_gpu(trainers, again)

    def printed(*arguments):
        capsys.readouterr()
        ogl(*arguments, "--json")
        return json.loads(capsys.readouterr().out)

    Image.fromarray(np.load(tiny["data"])["images"][0]).save(image := tmp_path / "one.png")
    on_gpu, on_cpu = (
        printed("predict", run, image, *space, "--device", d) for d in ("cuda", "cpu")
    )
    assert on_gpu["probability"] == pytest.approx(on_cpu["probability"], abs=0.01)
    # Another memory layout may round a near tie the other way.
    accuracy = printed("evaluate", run, *space)["accuracy"]
    assert accuracy == pytest.approx(result["test_accuracy"], abs=0.1)
    assert printed("describe", run, *space)["params"] == result["params"]
    assert printed("info")["device"] == "cuda:0"
    model = load_model(run, "cuda", space=tiny["space"])
    assert model(torch.zeros(1, 1, 8, 8, device="cuda")).is_cuda


def test_export(gpu, tiny, tmp_path):
    for package in ("onnx", "onnxscript", "onnxruntime"):
        pytest.importorskip(package)
    run_search(out=tmp_path, **tiny | FAST | {"finalists": 1})
    ogl("export", tmp_path, "--space", tiny["space"], "--onnx", tmp_path / "model.onnx", "--int8")
    ogl("evaluate", tmp_path / "model.onnx", "--data", tiny["data"])


def test_forgetting(gpu, tiny, trainers, tmp_path):
    sizes = "--channels 2 --stages 2 --steps 2 --points 1 --seeds 1 --rank 2 --image-size 8"
    own = "--data", tiny["data"], "--space", tiny["space"], "--out", tmp_path
    ogl("forgetting", *own, *sizes.split(), "--methods", "all", "--quiet")
    assert set(read_json(tmp_path / "result.json")["methods"]) > set(METHODS)
    assert devices_of(trainers) == {"cuda"}


@pytest.mark.parametrize("space", ["mobilenet", "pretrained"])
def test_adapt(gpu, request, tiny_adapt, write_stripes, trainers, tmp_path, space):
    flags = tiny_adapt
    if space == "pretrained":
        flags = (
            request.getfixturevalue(space) | flags | {"channels": None, "retrain_channels": None}
        )
    first, grown = (write_stripes(tmp_path / f"{n}.npz", 10 * n, classes=n) for n in (2, 3))
    results = [
        run_adapt(**flags | {"data": data, "out": tmp_path / "out", "force": force})
        for data, force in ((first, False), (grown, True), (grown, False))
    ]
    assert [result["adapted"] for result in results] == [True, True, False]
    assert_trained_on_gpu(trainers, results[-1])
