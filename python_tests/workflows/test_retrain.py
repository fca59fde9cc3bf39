import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from ogl_ext import load_model, run_retrain
from ogl_ext.data import evaluation_batches, load_data
from ogl_ext.errors import InputError
from ogl_ext.runs import load_tensors, read_metrics, save_tensors
from ogl_ext.workflows import retraining

TINY = {"cells": 3, "channels": 4, "batch_size": 4, "device": "cpu", "quiet": True}


@pytest.fixture(scope="module")
def class_folders(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name in ("cat", "[red]dog"):
        (root / name).mkdir()
        for index in range(4):
            pixels = generator.integers(0, 256, (32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def test_a_run_folder_brings_its_data_and_settings(finished_search, tmp_path):
    run_retrain(finished_search, out=tmp_path, device="cpu")
    name = "model.safetensors"
    assert (tmp_path / name).read_bytes() == (finished_search / name).read_bytes()


def test_a_found_cell_transfers_with_the_cifar_recipe(finished_search, class_folders, tmp_path):
    result = run_retrain(
        finished_search, class_folders, out=tmp_path, preset="paper", epochs=2, **TINY
    )
    found = json.loads((finished_search / "result.json").read_text())
    assert result["architecture"] == found["architecture"]
    assert result["classes"] == ["[red]dog", "cat"]
    assert result["valid_accuracy"] is None
    assert [line["lr"] for line in read_metrics(tmp_path)] == pytest.approx([0.025, 0.0125])


def test_the_imagenet_recipe_streams_class_folders(class_folders, tmp_path):
    result = run_retrain(
        "DARTS_V2", class_folders, out=tmp_path, preset="paper", image_size=224, epochs=2, **TINY
    )
    assert any("streamed" in note for note in result["data"]["notes"])
    assert [line["lr"] for line in read_metrics(tmp_path)] == pytest.approx([0.1, 0.097])
    assert load_model(tmp_path).preprocessing.centre_crop == 0.875


@pytest.mark.parametrize("regulariser", ["cutout", "drop_path", "auxiliary"])
def test_each_regulariser_changes_the_loss(tiny_search, tmp_path, regulariser):
    losses = []
    for value in (0.3, 0.6):
        out, chosen = tmp_path / str(value), {regulariser: value, "recalibrate": False}
        run_retrain("DARTS_V2", tiny_search["data"], out=out, steps=2, **chosen, **TINY)
        losses.append(read_metrics(out)[-1]["loss"])
    assert losses[0] != losses[1]


def test_the_saved_model_is_the_tested_network(tiny_search, tmp_path, monkeypatch):
    outputs = []

    def evaluate(network, batches, *rest, original=retraining.evaluate):
        batches = list(batches)
        outputs.append(network.eval()(batches[0][0]))
        return original(network, batches, *rest)

    monkeypatch.setattr(retraining, "evaluate", evaluate)
    data, out = tiny_search["data"], tmp_path / "run"
    run_retrain("DARTS_V2", data, out=out, steps=3, retrain_on_valid=True, auxiliary=0.4, **TINY)
    alone = (out / "model.safetensors").rename(tmp_path / "alone.safetensors")
    images, _ = next(evaluation_batches(load_data(data).test, 256))
    torch.save(images, tmp_path / "images.pt")
    program = (
        "import sys, torch, ogl_ext;"
        "print(ogl_ext.load_model(sys.argv[1])(torch.load(sys.argv[2])).tolist())"
    )
    command = [sys.executable, "-c", program, alone, tmp_path / "images.pt"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    torch.testing.assert_close(torch.tensor(json.loads(printed)), outputs[0], rtol=1e-4, atol=1e-5)


def test_the_model_has_affine_batch_norm_and_checks_its_input(finished_search):
    model = load_model(finished_search)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    assert norms
    assert all(norm.affine and not norm.training for norm in norms)
    with pytest.raises(ValueError, match="N×1×H×W"):
        model(torch.zeros(1, 1, 8, 8, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"space": "absent_module:build"}, "never causes an import"), ({"size": {}}, "do not fit")],
)
def test_a_model_file_is_not_trusted(finished_search, tmp_path, change, message):
    tensors, metadata = load_tensors(finished_search / "model.safetensors", "model")
    save_tensors(tmp_path / "model.safetensors", tensors, "model", metadata | change)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)


def test_clear_refusals(tmp_path):
    with pytest.raises(InputError, match="ogl retrain"):
        load_model(tmp_path)
    with pytest.raises(InputError, match="--candidates belongs to a search"):
        run_retrain("DARTS_V2", candidates=3)
