import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from ogl_ext import load_model, run_adapt
from ogl_ext.adaxpert import adjustment
from ogl_ext.adaxpert.growth import Ledger, continue_from
from ogl_ext.adaxpert.reinforce import Reinforce
from ogl_ext.adaxpert.reward import LEAST_DISTANCE, Reward
from ogl_ext.adaxpert.settings import AdaptSettings
from ogl_ext.cli import main
from ogl_ext.config.effort import GPU
from ogl_ext.config.settings import Settings
from ogl_ext.data import evaluation_batches, load_data
from ogl_ext.engine.signals import Interrupted
from ogl_ext.engine.start import prepare
from ogl_ext.errors import InputError
from ogl_ext.runs import RunFolder, latest_checkpoint, load_tensors, read_json
from ogl_ext.spaces import get_space
from ogl_ext.spaces.mobilenet import LARGEST, SMALLEST
from ogl_ext.training import DivergedError, Score, Scorer, Trainer
from ogl_ext.workflows.adapt import COMMAND

SPACE = get_space("mobilenet")
BRIEF = {"retrain_steps": 3, "quiet": True}


@pytest.fixture
def out(first_call, tmp_path):
    return shutil.copytree(first_call, tmp_path / "out")


@pytest.fixture(scope="module")
def four(write_classes, tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data") / "four.npz", [40] * 4)


@pytest.fixture(scope="module")
def grown(first_call, four, tmp_path_factory):
    folder = shutil.copytree(first_call, tmp_path_factory.mktemp("grown") / "out")
    run_adapt(four, out=folder, **BRIEF)
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def setup_for(path, tiny, **more):
    return prepare(COMMAND.invocation(data=path, backend="torch", quiet=True, **tiny | more), SPACE)


def test_the_first_call_trains_the_smallest(first_call):
    result = read_json(first_call / "result.json")
    assert result["architecture"] == SPACE.to_json(SMALLEST)
    assert (result["adapted"], result["accuracy_drop"], result["distance"]) == (True, None, None)
    assert result["test_accuracy"] > 0.9


def test_unchanged_data_leaves_the_model(out, capsys):
    models, first = contents(out / "models"), read_json(out / "result.json")
    written = (out / "model.safetensors").stat().st_mtime_ns
    assert main(["adapt", "--out", str(out), "--threshold", "0"]) == 0
    assert "no change needed" in capsys.readouterr().out
    result = read_json(out / "result.json")
    assert (result["adapted"], result["accuracy_drop"], result["distance"]) == (False, 0, 0)
    assert all(result[name] == first[name] for name in ("test_accuracy", "madds", "classes"))
    assert contents(out / "models") == models
    assert (out / "model.safetensors").stat().st_mtime_ns == written


def test_new_classes_bring_a_new_model_and_keep_the_old(grown, first_call, four):
    result, old = read_json(grown / "result.json"), load_model(first_call)
    assert (result["adapted"], result["reason"]) == (True, "accuracy dropped")
    assert 0 < result["distance"] < 1
    assert load_model(grown).classes == ("pear", "quince", "apple", "fig")
    assert contents(grown / "models/001") == contents(first_call / "models/001")
    assert [call["model"] for call in read_json(grown / "history.json")["calls"]] == [1, 2]

    data = continue_from(load_data(four), Ledger.load(grown / "splits.safetensors"), old)
    ((images, labels),) = evaluation_batches(data.train + data.valid, 1000)
    right = (old(images).argmax(1) == labels).float()
    assert result["accuracy_drop"] == pytest.approx(float(right[labels < 2].mean() - right.mean()))


def test_the_folder_serves_the_other_commands(grown, tmp_path, capsys):
    Image.new("L", (9, 9), 20).save(tmp_path / "dark.png")
    assert main(["predict", str(grown), str(tmp_path / "dark.png"), "--top", "4"]) == 0
    assert "fig" in capsys.readouterr().out
    assert main(["describe", str(grown), "--json"]) == 0
    assert "quince" in (grown / "report.html").read_text("utf-8")


def test_the_folder_exports(first_call, tmp_path):
    pytest.importorskip("onnxruntime")
    assert main(["export", str(first_call), "--onnx", str(tmp_path / "model.onnx")]) == 0
    assert (tmp_path / "model.onnx").stat().st_size > 10_000


def test_more_images_of_the_same_kind_need_no_change(out, write_classes, tmp_path):
    data = write_classes(tmp_path / "more.npz", (80, 80))
    result = run_adapt(data, out=out, distance="js", quiet=True)
    assert (result["adapted"], result["samples"]) == (False, 160)
    assert result["distance"] == result["distances"]["js"] > result["distances"]["wasserstein"] > 0


def test_growth_in_volume_fires_when_the_new_images_are_harder(out, first_call, tmp_path):
    old = np.load(first_call.parent / "two.npz")
    images = np.concatenate([old["images"], old["images"][::-1] + 1])
    np.savez(tmp_path / "harder.npz", images=images, labels=np.tile(old["labels"], 2))
    result = run_adapt(tmp_path / "harder.npz", out=out, method="ogl", **BRIEF)
    assert result["adapted"]
    assert result["accuracy_drop"] == pytest.approx(0.5, abs=0.1)


def test_a_folder_that_gains_other_sizes_and_colour(out, first_call, tmp_path):
    old = np.load(first_call.parent / "two.npz")
    for index, (image, label) in enumerate(zip(old["images"], old["labels"], strict=True)):
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / label / f"{index}.png")
    assert run_adapt(tmp_path / "photos", out=out, quiet=True)["distance"] == 0
    for shade in range(8):
        Image.new("RGB", (30, 20), (shade, 20, 30)).save(tmp_path / f"photos/pear/new{shade}.png")
    result = run_adapt(tmp_path / "photos", out=out, threshold=0.5, quiet=True)
    assert (result["samples"], result["data"]["channels"], result["data"]["width"]) == (88, 1, 4)
    assert result["distance"] > 0


def test_test_images_take_no_part(out, first_call, write_classes, tmp_path):
    swapped = write_classes(tmp_path / "test.npz", (60, 60), names=("quince", "pear"), side=5)
    result = run_adapt(first_call.parent / "two.npz", swapped, out=out, quiet=True)
    assert result["test_accuracy"] < 0.3
    assert (result["adapted"], result["accuracy_drop"], result["distance"]) == (False, 0, 0)


def test_a_rare_new_class_waits_for_force(out, write_classes, tmp_path, capsys):
    data = write_classes(tmp_path / "rare.npz", (40, 40, 3))
    result = run_adapt(data, out=out, threshold=0.1)
    assert (result["adapted"], result["unlearnt_classes"]) == (False, ["apple"])
    assert "--force" in capsys.readouterr().err
    result = run_adapt(data, out=out, threshold=0.1, force=True, **BRIEF)
    assert (result["reason"], result["classes"][-1]) == ("forced", "apple")


def test_the_supernet_and_controller_persist(grown, tmp_path):
    folder = shutil.copytree(grown, tmp_path / "out")
    result = run_adapt(out=folder, force=True, lr=0, controller_lr=0, quiet=True)
    assert (result["model"], result["distance"]) == (3, 0)
    for kind in ("supernet", "controller"):
        old, new = (
            load_tensors(folder / "models" / model / f"{kind}.safetensors", kind)[0]
            for model in ("002", "003")
        )
        weights = [name for name in old if "weight" in name]
        assert weights
        assert all(torch.equal(old[name], new[name]) for name in weights)


def test_new_classes_widen_the_classifier(first_call, four, tiny):
    supernet = setup_for(four, tiny).new_supernet()
    adjustment.inherit_weights(supernet, first_call / "models/001")
    old, _ = load_tensors(first_call / "models/001/supernet.safetensors", "supernet")
    assert len(supernet.classifier.weight) == 4
    assert torch.equal(supernet.classifier.weight[:2], old["classifier.weight"])


@pytest.mark.parametrize("distance", [0.0, 0.01, 0.5])
def test_the_reward_is_equation_5(four, tiny, distance):
    setup = setup_for(four, tiny)
    reward = Reward(setup, setup.new_supernet(), LARGEST, distance, trade_off=0.003)
    small, large = reward.on_batch([SMALLEST, LARGEST], step=1)
    saved = large.madds / small.madds - 1
    price = 0.003 / max(distance, LEAST_DISTANCE)
    assert large.reward == 0
    assert small.reward == pytest.approx(small.accuracy - large.accuracy + price * saved)


def test_a_limit_holds_even_against_the_previous_architecture(four, tiny, tmp_path, capsys):
    first = run_adapt(four, out=tmp_path, start=SPACE.to_text(LARGEST), quiet=True, **tiny)
    assert first["architecture"] == SPACE.to_json(LARGEST)
    limit = first["madds"] // 4
    assert not run_adapt(out=tmp_path, max_madds=limit)["adapted"]
    assert "over --max-madds" in capsys.readouterr().err
    assert run_adapt(out=tmp_path, force=True, max_madds=limit, quiet=True)["madds"] <= limit


def interrupted(**arguments):
    with pytest.raises(Interrupted, match="repeat the command"):
        run_adapt(**arguments, **BRIEF)


def test_an_interrupted_call_resumes_exactly(out, grown, four, signal_at):
    deployed = (out / "model.safetensors").read_bytes()
    stops = [(Trainer, "_step", "trainer"), (Reinforce, "step", "policy")]
    for owner, name, running in (*stops, stops[0]):
        signal_at(owner, name, 2)
        interrupted(data=four, out=out)
        assert latest_checkpoint(out / "models/002")[running]["index"] == 2
        assert (out / "model.safetensors").read_bytes() == deployed
    run_adapt(out=out, resume=True, quiet=True)
    for name in ("model", "supernet", "controller", "survey"):
        file = f"models/002/{name}.safetensors"
        assert (out / file).read_bytes() == (grown / file).read_bytes(), name
    log = "models/002/metrics.jsonl"
    assert (out / log).read_bytes() == (grown / log).read_bytes()


def test_data_that_grows_during_a_pause_starts_again(out, four, signal_at, capsys):
    signal_at(Trainer, "_step", 1)
    interrupted(out=out, force=True)
    assert len(run_adapt(four, out=out, retrain_steps=3)["classes"]) == 4
    assert "002-abandoned" in capsys.readouterr().err
    assert latest_checkpoint(out / "models/002-abandoned")


@pytest.mark.parametrize(
    ("counts", "names", "message"),
    [
        ((40, 0, 40), ("pear", "quince", "apple"), r"'quince' are missing\. Classes can be added"),
        ((40, 40), ("Pear", "quince"), "images of 'pear' are now under 'Pear'"),
    ],
)
def test_removed_and_renamed_classes(out, write_classes, tmp_path, counts, names, message):
    before = contents(out)
    with pytest.raises(InputError, match=message):
        run_adapt(write_classes(tmp_path / "d.npz", counts, names), out=out, force=True)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--threshold 2", "--threshold is 2.0, but must be at most 1"),
        ("--threshold nan", "a finite number"),
        ("--distance euclid", "wasserstein, js"),
        ("--space darts", "mobilenet only"),
        ("--method ewc", "ogl-filter"),
        ("--channels 3", "has 1, and it persists"),
        ("--image-size 8", "fixed the input at 4×4"),
        ("--max-madds 10", "cannot be met"),
        ("--data nowhere", "no such file"),
        ("--growth 2 4", "need --scenario"),
        ("--scenario classes", "two or more rising sizes"),
        ("--scenario volume --growth 50 20", "two or more rising sizes"),
        ("--scenario volume", "holds other models"),
    ],
)
def test_bad_input_changes_nothing(out, flags, message, capsys):
    before = contents(out)
    assert main(["adapt", "--out", str(out), *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert contents(out) == before


def test_folders_that_are_not_ours_or_not_whole(out, tmp_path):
    with RunFolder(out, resume=True), pytest.raises(InputError, match="another process"):
        run_adapt(out=out)
    (out / "history.json").write_text('{"calls": [1]}')
    with pytest.raises(InputError, match=r"history\.json: has no list of calls"):
        run_adapt(out=out)
    (out / "config.json").write_text('{"command": "search"}')
    with pytest.raises(InputError, match="holds a run of `ogl search`"):
        run_adapt(out=out)
    with pytest.raises(InputError, match="no call to resume"):
        run_adapt(out=tmp_path / "new", resume=True)
    assert not (tmp_path / "new").exists()


def test_the_paper_preset_is_the_supplements():
    values = COMMAND.invocation(preset="paper", epochs=60).fitted_to(
        SPACE, load_data("digits"), GPU
    )
    settings, options = Settings.of(values), AdaptSettings.of(values)
    assert (settings.supernet.epochs, settings.supernet.lr) == (60, 0.045)
    assert settings.selection.candidates == 6000
    assert (options.controller_batch, options.controller_lr, options.threshold) == (1, 2e-4, 0.02)


@pytest.mark.parametrize("rate", [1e9, 1e30])
def test_a_supernet_that_overflows_in_its_last_step_is_not_kept(out, four, rate):
    before = contents(out)
    with pytest.raises(DivergedError, match="lower --lr"):
        run_adapt(four, out=out, lr=rate, steps=1, **BRIEF)
    after = contents(out)
    assert all(after[path] == content for path, content in before.items())
    assert not [path for path in after.keys() - before.keys() if path.suffix == ".safetensors"]


def test_an_architecture_that_overflows_never_wins_by_being_cheap(four, tiny, monkeypatch):
    setup = setup_for(four, tiny)
    scores = {SMALLEST: Score(math.nan, math.nan), LARGEST: Score(0.1, 2.0)}
    monkeypatch.setattr(Scorer, "score", lambda _, architecture: scores[architecture])
    reward = Reward(setup, setup.new_supernet(), LARGEST, distance=0, trade_off=1)
    overflowed, previous = reward.on_images([SMALLEST, LARGEST], 0, 8)
    assert overflowed.reward < previous.reward
    assert (overflowed.allowed, previous.allowed) == (False, True)
