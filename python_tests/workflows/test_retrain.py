import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from ogl_ext import load_model, run_retrain
from ogl_ext.cli import main
from ogl_ext.data import evaluation_batches, load_data
from ogl_ext.errors import InputError
from ogl_ext.phases import standalone
from ogl_ext.runs import load_tensors, read_metrics, save_tensors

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

    def evaluate(network, batches, *rest, original=standalone.evaluate):
        batches = list(batches)
        outputs.append(network.eval()(batches[0][0]))
        return original(network, batches, *rest)

    monkeypatch.setattr(standalone, "evaluate", evaluate)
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
    torch.testing.assert_close(torch.tensor(json.loads(printed)), outputs[-1], rtol=1e-4, atol=1e-5)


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


@pytest.fixture(scope="module")
def unusual(tmp_path_factory, write_stripes):
    """A run in which each setting that a CPU takes is not its preset's."""
    root = tmp_path_factory.mktemp("unusual")
    settings = {
        "seed": 3, "backend": "torch", "checkpoint_seconds": 9, "image_size": 6, "flip": True,
        "resized_crops": True, "shift": 0.3, "steps": 3, "lr": 0.03, "warmup": 0.4,
        "nesterov": False, "weight_decay": 0.01, "grad_clip": 0.5, "retrain_on_valid": True,
        "epoch_decay": 0.5, "cutout": 0.4, "drop_path": 0.3, "auxiliary": 0.2,
        "recalibrate": False, "label_smoothing": 0.3,
    }  # fmt: skip
    run_retrain("DARTS_V2", write_stripes(root / "d.npz"), out=root / "run", **settings, **TINY)
    return root / "run"


def settings_of(run):
    return json.loads((run / "config.json").read_text())["settings"]


@pytest.mark.parametrize("data", ["unnamed", "named again", "moved"])
def test_the_command_repeats_a_run_exactly(unusual, tmp_path, data, capsys):
    path = settings_of(unusual)["data"]
    path = str(shutil.copy(path, tmp_path)) if data == "moved" else path
    flags = [] if data == "unnamed" else ["--data", path]
    assert main(["retrain", str(unusual), "--out", str(tmp_path / "again"), *flags]) == 0
    assert settings_of(tmp_path / "again") == settings_of(unusual) | {"quiet": False, "data": path}
    name = "model.safetensors"
    assert (tmp_path / "again" / name).read_bytes() == (unusual / name).read_bytes()
    assert "repeat" not in capsys.readouterr().err


def test_another_preset_keeps_how_the_data_is_read(unusual, tmp_path):
    run_retrain(unusual, out=tmp_path, preset="paper", steps=1, **TINY)
    now = settings_of(tmp_path)
    assert (now["resized_crops"], now["image_size"], now["label_smoothing"]) == (True, 6, 0)


def test_a_dataset_that_is_passed_again_keeps_the_settings(tmp_path):
    first, other = (
        torch.utils.data.TensorDataset(torch.rand(30, 1, 8, 8), torch.arange(30) % 2) for _ in "ab"
    )
    run_retrain("DARTS_V2", first, out=tmp_path / "run", steps=1, lr=0.03, **TINY)
    run_retrain(tmp_path / "run", first, out=tmp_path / "same", quiet=True)
    assert settings_of(tmp_path / "same")["retrain_lr"] == 0.03
    run_retrain(tmp_path / "run", other, out=tmp_path / "other", steps=1, **TINY)
    assert settings_of(tmp_path / "other")["retrain_lr"] != 0.03


def test_what_cannot_be_repeated_is_said(write_stripes, tmp_path, capsys):
    run = tmp_path / "run"
    run_retrain("DARTS_V2", write_stripes(tmp_path / "d.npz"), out=run, steps=1, **TINY)
    write_stripes(tmp_path / "d.npz", seed=1)
    stored = json.loads((run / "config.json").read_text())
    stored["settings"]["bf16"] = True
    (run / "config.json").write_text(json.dumps(stored))
    run_retrain(run, out=tmp_path / "again")
    warned = capsys.readouterr().err
    assert "not an exact repeat" in warned
    assert "bfloat16" in warned
