import json
import shutil

import pytest
from PIL import Image

from ogl_ext.cli import run_command
from ogl_ext.methods import METHODS
from ogl_ext.training import Trainer
from ogl_ext.workflows import forgetting

SIZES = "--space nb201 --channels 2 --stages 2 --steps 3 --points 1 --batch-size 16 --rank 2"
TINY = [*SIZES.split(), "--final-images", "50", "--device", "cpu"]


def study(out, *flags):
    return run_command("forgetting", ["--out", str(out), *flags])


def read(folder, name="result.json"):
    return json.loads((folder / name).read_text())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("forgetting") / "study"
    assert study(out, *TINY, "--methods", "all", "--seeds", "2", "--quiet") == 0
    return out


@pytest.fixture(autouse=True)
def no_plots(finished, monkeypatch):
    monkeypatch.setattr(forgetting, "plot_study", lambda *_: [])


def test_every_method_and_the_control_are_reported_and_drawn(finished):
    result, trials = read(finished), read(finished, "trials.json")["seeds"]
    assert set(result["methods"]) == {*METHODS, "low-rate"}
    for name, entry in result["methods"].items():
        curves = [trial["curves"][name] for trial in trials.values()]
        lost = [curve[1]["accuracy"][0] - curve[2]["accuracy"][0] for curve in curves]
        assert entry["forgetting"] == pytest.approx(sum(lost) / 2)
        for key in ("new_accuracy", "final_accuracy"):
            low, high = entry["intervals"][key]
            assert 0 <= low <= entry[key] <= high <= 1
    assert trials["0"]["architectures"] != trials["1"]["architectures"]
    ranks = [point["metrics"]["projector_rank"] for point in trials["0"]["curves"]["di"]]
    assert 1 == ranks[0] > ranks[1] > ranks[2]
    for name in ("forgetting.png", "order.png", "projector.png"):
        assert Image.open(finished / name).width > 400


def test_an_interrupted_and_extended_study_equals_an_unbroken_one(
    finished, tmp_path, signal_at, capsys
):
    taken = signal_at(Trainer, "_step", 11)
    assert study(tmp_path, *TINY, "--methods", "ogl", "--seeds", "1") == 143
    assert "--resume" in capsys.readouterr().err
    assert study(tmp_path, "--resume") == 0
    assert len(taken) == 11 + 6
    assert "Training 6/6" in capsys.readouterr().out
    assert list(read(tmp_path)["methods"]) == ["low-rate", "ogl"]

    assert study(tmp_path, "--resume", "--methods", "none,ogl", "--seeds", "2") == 0
    assert len(taken) == 17 + 6 + 18
    printed = capsys.readouterr().out
    assert "Training 24/24" in printed
    assert "Minus none, paired by seed" in printed
    for name, entry in read(tmp_path)["methods"].items():
        assert entry == read(finished)["methods"][name]


def test_darts_and_a_methods_options(tmp_path):
    flags = ["--space", "darts", "--seeds", "1", "--methods", "di:alpha=100, di:alpha=0.01"]
    assert study(tmp_path, *TINY, *flags) == 0
    curves = read(tmp_path, "trials.json")["seeds"]["0"]["curves"]
    weak, strong = (curves[f"di:alpha={a}"][-1]["metrics"]["projector_rank"] for a in (100, 0.01))
    assert weak > strong
    assert read(tmp_path)["methods"]["low-rate"]["intervals"]["forgetting"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods ogl,olg", "--methods: 'olg' is unknown"),
        ("--methods ogl:alpha=1", "no option 'alpha'"),
        ("--methods di:alpha=-1", "alpha above 0"),
        ("--seeds 0", "--seeds is 0"),
        ("--stages 1", "--stages is 1"),
        ("--lr fast", "--lr is 'fast'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, capsys, flags, message):
    assert study(tmp_path / "out", *TINY, *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (TINY, "never overwritten"),
        (["--resume", "--steps", "4"], "--steps was 3"),
        (["--resume", "--stages", "3"], "--stages was 2"),
    ],
)
def test_a_study_is_never_mixed_with_another(finished, tmp_path, capsys, flags, message):
    out = shutil.copytree(finished, tmp_path / "copy")
    assert study(out, *flags) == 2
    assert message in capsys.readouterr().err
    assert read(out, "trials.json") == read(finished, "trials.json")


def test_divergence_names_the_trial(tmp_path, capsys):
    assert study(tmp_path, *TINY, "--lr", "1e30") == 2
    assert "none, seed 0" in capsys.readouterr().err
    assert not (tmp_path / "result.json").exists()
