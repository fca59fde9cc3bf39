import json
import shutil

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.utils.data import TensorDataset

from ogl_ext import load_model, run_retrain
from ogl_ext.cli import main
from ogl_ext.deploy import evaluate_model
from ogl_ext.errors import InputError
from ogl_ext.runs import read_json, write_json


@pytest.fixture(scope="module")
def answers(finished_search, stripes):
    """The model's class and confidence for each image, found without `evaluate`."""
    model = load_model(finished_search)
    best = model(torch.from_numpy(stripes[0][:, None]) / 255).detach().softmax(1).max(1)
    return np.array(model.classes)[best.indices], best.values.numpy()


@pytest.fixture
def ogl(capsys):
    def call(*arguments):
        status = main(["evaluate", *map(str, arguments), "--device", "cpu"])
        return status, *capsys.readouterr()

    return call


def test_data_without_a_test_split_is_scored_whole(
    ogl, finished_search, tiny_search, stripes, answers
):
    status, printed, errors = ogl(finished_search, "--data", tiny_search["data"], "--json")
    result, labels, (predicted, confidence) = json.loads(printed), stripes[1], answers
    assert (status, result["samples"], result["split"]) == (0, 90, "all")
    assert "trained on most of these images" in errors
    assert result["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert result["interval"][0] < result["accuracy"] <= result["interval"][1]
    expected = metrics.precision_recall_fscore_support(
        labels, predicted, average=None, zero_division=0
    )
    for name, values in zip(("precision", "recall", "f1", "images"), expected, strict=True):
        assert [one[name] or 0 for one in result["per_class"]] == pytest.approx(values)
    assert result["macro_f1"] == pytest.approx(expected[2].mean())
    wrong = [int(one["file"].split()[1]) for one in result["mistakes"]]
    assert sorted(wrong) == np.flatnonzero(labels != predicted).tolist() != []
    assert [one["predicted"] for one in result["mistakes"]] == predicted[wrong].tolist()
    listed = [one["confidence"] for one in result["mistakes"]]
    assert listed == pytest.approx(sorted(confidence[wrong], reverse=True), abs=1e-5)


def test_the_runs_own_test_images_give_its_result(finished_search, tiny_search, tmp_path):
    stored = read_json(finished_search / "result.json")
    moved = shutil.copy(tiny_search["data"], tmp_path)
    run = shutil.copytree(finished_search, tmp_path / "run")
    (part := run / "frontier/1").mkdir(parents=True)
    shutil.copy(run / "model.safetensors", part)
    with pytest.raises(InputError, match="a model without its run"):
        evaluate_model(part)
    alone = evaluate_model(part, moved, split="test")
    write_json(run / "result.json", stored | {"frontier": [{"path": "frontier/1"}]})
    for result in (alone, *map(evaluate_model, (run, run / "model.safetensors", part))):
        assert (result["samples"], result["warnings"]) == (stored["data"]["test"], [])
        assert result["accuracy"] == stored["test_accuracy"]
        assert result["confusion"] == stored["confusion"]
    assert "--split test" in evaluate_model(run, moved)["warnings"][0]


def test_a_test_split_is_scored_as_its_run_scored_it(
    finished_search, stripes, write_folders, tmp_path
):
    images, labels = stripes
    write_folders(tmp_path / "data/train/site", images[:31], [*labels[:30], "every 3"])
    write_folders(tmp_path / "data/test/site", images[30:45], labels[30:45])
    (tmp_path / "data/train/site/every 2/bad.png").write_text("not scored anyway")
    flags = {"class_level": 2, "steps": 2, "device": "cpu", "quiet": True}
    stored = run_retrain(finished_search, tmp_path / "data", out=tmp_path / "run", **flags)
    result = evaluate_model(tmp_path / "run", tmp_path / "data")
    assert (result["split"], result["samples"]) == ("test", 14)
    assert result["confusion"] == stored["confusion"]
    assert result["skipped"] == [
        {
            "file": str(tmp_path / "data/test/site/every 2/0.png"),
            "reason": "the same picture has another class too",
        }
    ]
    assert evaluate_model(tmp_path / "run", tmp_path / "data/test/site")["samples"] == 15


def test_every_form_of_data_is_matched_by_name(
    finished_search, stripes, answers, write_folders, tmp_path
):
    kept = stripes[1] != "every 2"
    images, labels = (array[kept] for array in stripes)
    last = labels == "every 4"
    folder = write_folders(tmp_path / "folders", images, labels)
    wide = write_folders(tmp_path / "wide", images.astype(np.uint16) * 257, labels)
    rows = [f"folders/{label}/{index}.png,{label}" for index, label in enumerate(labels)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    np.savez(tmp_path / "reversed.npz", x=images, y=1 - last, classes=["every 4", "every 3"])
    numbered = TensorDataset(torch.from_numpy(images / 255), torch.from_numpy(1 + last))
    expected = metrics.confusion_matrix(stripes[1], answers[0])
    expected[0] = 0
    for data in (folder, wide, tmp_path / "labels.csv", tmp_path / "reversed.npz", numbered):
        result = evaluate_model(finished_search, data)
        assert result["confusion"] == expected.tolist(), data
    assert "0 is 'every 2'" in result["notes"][0]


def test_unknown_classes_and_unreadable_files_are_named(
    ogl, finished_search, stripes, write_folders, tmp_path
):
    write_folders(tmp_path, stripes[0][:4], ["every 2", "every 2", "every 2", "Every_3"])
    (tmp_path / "every 2/bad\x1b.png").write_text("text")
    status, _, errors = ogl(finished_search, "--data", tmp_path)
    assert status == 2
    assert "Is 'Every_3' meant to be 'every 3'?" in errors
    page = tmp_path / "page.html"
    status, printed, errors = ogl(
        finished_search, "--data", tmp_path, "--skip-unknown", "--report", page
    )
    assert status == 0
    assert all(text in printed for text in ("3 images, all of the data", "95% interval"))
    assert all(text in errors for text in ("not scored: 2", r"bad\x1b.png", "Every_3/3.png"))
    assert "Files skipped: 2" in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("RUN --data bands.npz", "5 channels, but the model takes 1"),
        ("RUN --data absent", "no such file or folder"),
        ("RUN --report bands.npz", "not an .html file"),
        ("RUN --skip-unknown", "needs --data"),
        ("absent.onnx --data bands.npz", "no such file"),
        ("text.onnx --data bands.npz", "cannot load it"),
    ],
)
def test_bad_input_is_named(ogl, finished_search, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    bands = np.random.default_rng(0).integers(0, 255, (2, 8, 8, 5), np.uint8)
    np.savez("bands.npz", images=bands, labels=["every 2", "every 3"])
    (tmp_path / "text.onnx").write_text("text")
    status, _, errors = ogl(*(finished_search if a == "RUN" else a for a in arguments.split()))
    assert status == 2
    assert cause in errors
