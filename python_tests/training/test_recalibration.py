import math

import pytest
import torch
from torch import nn
from torchvision.ops import StochasticDepth

from ogl_ext import run_retrain
from ogl_ext.training.recalibration import recalibrate


def test_only_norms_that_train_are_in_training_mode():
    norm, frozen = nn.BatchNorm2d(1), nn.BatchNorm2d(1).eval()
    network = nn.Sequential(nn.Dropout(1.0), StochasticDepth(1.0, "row"), norm, frozen)
    frozen.running_mean += 7
    recalibrate(network, [torch.full((4, 1, 2, 2), value) for value in (2.0, 4.0)])
    assert (norm.running_mean.item(), norm.momentum, frozen.running_mean.item()) == (3, 0.1, 7)
    assert [layer.training for layer in network] == [True, True, True, False]


@pytest.fixture(scope="module")
def retrain(tiny_search, tmp_path_factory):
    def run(**given):
        out, size = tmp_path_factory.mktemp("run"), {"cells": 1, "channels": 4, "steps": 40}
        result = run_retrain(
            "DARTS_V2", tiny_search["data"], out=out, device="cpu", **size, **given
        )
        return result["valid_accuracy"], (out / "model.safetensors").read_bytes()

    return run


@pytest.fixture(scope="module")
def trained(retrain):
    return retrain(recalibrate=False)


def spoil_with(monkeypatch, mean):
    def spoil(network, batches):
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.fill_(mean)

    monkeypatch.setattr("ogl_ext.phases.standalone.recalibrate", spoil)


@pytest.mark.parametrize("mean", [1e3, math.nan])
def test_a_harmful_recalibration_is_undone(retrain, trained, mean, monkeypatch, capsys):
    spoil_with(monkeypatch, mean)
    assert retrain() == trained
    assert "so it is undone" in capsys.readouterr().out


def test_a_harmless_one_stays(retrain, trained):
    accuracy, model = retrain()
    assert accuracy >= trained[0]
    assert model != trained[1]


def test_harm_that_is_not_undone_is_reported(retrain, trained, monkeypatch, capsys):
    spoil_with(monkeypatch, 1e3)
    assert retrain(undo_harm=False)[0] < trained[0]
    assert "retrain with --undo-harm" in capsys.readouterr().err
