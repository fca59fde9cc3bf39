import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ogl_ext import load_model, run_adapt, run_retrain, run_search
from ogl_ext.cli import main
from ogl_ext.config.presets import tuning_balance
from ogl_ext.engine.signals import Interrupted
from ogl_ext.errors import InputError
from ogl_ext.runs import load_tensors, read_json
from ogl_ext.studies.reopen import reopen_search
from ogl_ext.training import Trainer

LIMIT = 30_000


@pytest.fixture(scope="module")
def finished(tiny_pretrained, tmp_path_factory):
    out = tmp_path_factory.mktemp("pretrained") / "run"
    run_search(out=out, max_params=LIMIT, method="ogl", **tiny_pretrained)
    return out


def test_the_model_meets_the_limit_and_needs_no_pretrained_weights(finished, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)
    model, result = load_model(finished), read_json(finished / "result.json")
    assert LIMIT / 2 < sum(p.numel() for p in model.parameters()) == result["params"] <= LIMIT
    assert model(torch.rand(2, 1, 32, 32)).shape == (2, 3)
    assert "Hidden channels kept" in (finished / "report.html").read_text()


@pytest.mark.parametrize(("method", "warns"), [(None, True), ("ogl", False), ("none", False)])
def test_a_rank_alone_does_not_turn_ogl_on(tiny_pretrained, tmp_path, capsys, method, warns):
    run_search(out=tmp_path, rank=2, method=method, **tiny_pretrained | {"quiet": False})
    assert ("Also give --method ogl" in " ".join(capsys.readouterr().err.split())) == warns


@pytest.mark.parametrize("params_an_image", [10, 10**6])
def test_size_earns_credit_as_far_as_the_images_can_use_it(
    tiny_pretrained, tmp_path, monkeypatch, params_an_image
):
    monkeypatch.setattr("ogl_ext.selection.evidence._USABLE_PARAMS_AN_IMAGE", params_an_image)
    result = run_search(out=tmp_path, retrain=False, **tiny_pretrained)
    candidates = read_json(tmp_path / "candidates.json")["candidates"]
    for each in candidates:
        size = min(each["params"], params_an_image * result["data"]["train"])
        assert each["score"] == pytest.approx(np.log(np.cbrt(1 + size) / each["loss"]))
    assert max(candidates, key=lambda each: each["score"])["selected"]


@pytest.mark.parametrize(("common", "balance"), [(4, 0), (40, 0), (160, 0.38), (1600, 0.5)])
def test_fine_tuning_repeats_only_very_rare_classes(common, balance):
    labels = torch.tensor([0] * common + [2] * 4)
    assert tuning_balance(SimpleNamespace(train=SimpleNamespace(labels=labels))) == balance


def test_ogl_runs_only_on_request(finished, tiny_pretrained, tmp_path):
    assert run_search(out=tmp_path, max_params=LIMIT, **tiny_pretrained)["method"] == "none"
    plain, protected = (
        load_tensors(run / "supernet.safetensors", "supernet")[0] for run in (tmp_path, finished)
    )
    assert plain.keys() == protected.keys()
    assert not all(torch.equal(plain[name], protected[name]) for name in plain)


def test_even_classes_are_not_balanced(finished):
    assert read_json(finished / "config.json")["settings"]["balance"] == 0


def test_the_winner_starts_from_the_supernets_weights(tiny_pretrained, tmp_path):
    run_search(out=tmp_path, retrain_lr=0, **tiny_pretrained)
    supernet = load_tensors(tmp_path / "supernet.safetensors", "supernet")[0]
    for name, weight in load_model(tmp_path).network.named_parameters():
        assert torch.equal(weight, supernet[name]), name


@pytest.mark.parametrize("step", [3, 9])
def test_resuming_needs_no_weights_and_changes_nothing(
    finished, tiny_pretrained, tmp_path, signal_at, step
):
    copy = shutil.copy(tiny_pretrained["weights"], tmp_path / "copy.safetensors")
    signal_at(Trainer, "_step", step)
    flags = tiny_pretrained | {"weights": copy, "method": "ogl"}
    with pytest.raises(Interrupted):
        run_search(out=tmp_path / "run", max_params=LIMIT, **flags)
    copy.unlink()
    run_search(out=tmp_path / "run", resume=True, quiet=True)
    file = "model.safetensors"
    assert (tmp_path / "run" / file).read_bytes() == (finished / file).read_bytes()


def test_the_supernet_opens_again(finished):
    search, result = reopen_search(finished), read_json(finished / "result.json")
    winner = search.setup.space.from_json(result["architecture"])
    assert search.supernet_score(winner) == result["supernet_accuracy"]


def test_retraining_on_images_with_many_bands(finished, tmp_path):
    labels = np.arange(60) % 2
    images = np.random.default_rng(0).integers(0, 100, (60, 12, 12, 5), dtype=np.uint8)
    images[labels == 1, :, :, 4] += 150
    np.savez(tmp_path / "bands.npz", images=images, labels=labels)
    flags = {"steps": 20, "image_size": 32, "device": "cpu", "quiet": True}
    result = run_retrain(finished, tmp_path / "bands.npz", out=tmp_path / "run", **flags)
    assert result["architecture"] == read_json(finished / "result.json")["architecture"]
    assert (result["data"]["channels"], result["test_accuracy"]) == (5, 1.0)


@pytest.mark.parametrize(
    "flags", [{"sampler": "gdas"}, {"selection": "loss", "finalists": 2, "trial_steps": 2}]
)
def test_other_samplers_and_selectors(tiny_pretrained, tmp_path, flags):
    assert run_search(out=tmp_path, max_params=LIMIT, **tiny_pretrained | flags)["params"] <= LIMIT


def test_adapt_keeps_its_supernet_and_learns_a_class(tiny_pretrained, write_stripes, tmp_path):
    flags, out = {n: v for n, v in tiny_pretrained.items() if n != "data"}, tmp_path / "run"
    run_adapt(write_stripes(tmp_path / "two.npz", classes=2), out=out, **flags)
    more = write_stripes(tmp_path / "three.npz", classes=3)
    with pytest.raises(InputError, match="it persists"):
        run_adapt(more, out=out, space="mobilenet")
    result = run_adapt(more, out=out, force=True, lr=0, quiet=True)
    assert (result["model"], len(load_model(out).classes)) == (2, 3)
    old, new = (load_tensors(f, "supernet")[0] for f in sorted(out.glob("models/*/supernet.*")))
    name = next(name for name in old if name.startswith("blocks."))
    assert torch.equal(old[name], new[name])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"space": "darts"}, "cannot go with --space darts"),
        ({"pretrained": None}, "Add --pretrained"),
        ({"preset": "paper"}, "trains from scratch"),
        ({"max_params": 10}, "the minimum"),
        ({"pretrained": "test_resnet"}, "does not fit test_resnet"),
        ({"pretrained": ""}, "not one of timm's models"),
        ({"pretrained": "os:getcwd"}, "not one of timm's models"),
    ],
)
def test_bad_requests_leave_no_folder(tiny_pretrained, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        run_search(out=tmp_path / "run", **tiny_pretrained | flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("in_a_file", [False, True])
def test_the_flag_alone_means_the_default_model(tmp_path, capsys, in_a_file):
    (tmp_path / "s.json").write_text(json.dumps({"pretrained": True}))
    torch.save({}, tmp_path / "w.pth")
    flag = ["--settings", str(tmp_path / "s.json")] if in_a_file else ["--pretrained"]
    assert main(["search", *flag, "--weights", str(tmp_path / "w.pth"), "--image-size", "8"])
    assert "does not fit tf_efficientnet_lite0" in " ".join(capsys.readouterr().err.split())
