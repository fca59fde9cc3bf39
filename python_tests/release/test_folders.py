"""Folders written by release 0.1 open whole, and its runs end as they would have ended there.

A failure here means that a user's stored run has changed. Mend the code, not the archive.
"""

import csv
import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from ogl_ext import load_model, run_adapt, run_retrain, run_search
from ogl_ext.cli import main

# Wide enough for another CPU's rounding, and far below the effect of any changed rule.
TOLERANCE = 1e-3
# These describe the machine, the clock or one call's output.
LOCAL = {"backend", "seconds", "time", "threads", "versions", "quiet", "checkpoint_seconds"}
RESULTS = ("architecture", "candidates", "finalists", "history", "result", "trials")
# The runs saved at every step, so that they could be stopped anywhere.
RESUME = {"resume": True, "checkpoint_seconds": 45}


def ogl(*arguments):
    assert main([*map(str, arguments), "--device", "cpu"]) == 0


def read(file):
    if file.suffix == ".jsonl":
        return [json.loads(line) for line in file.read_text().splitlines()]
    return json.loads(file.read_text())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("?*.*")}


def data_of(run, stored):
    """The data is no longer where `config.json` says, so it must be given again."""
    return stored / "data" / Path(read(run / "config.json")["settings"]["data"]).name


def assert_holds(new, old, where):
    """`new` has all that `old` has. Objects may have gained keys."""
    if isinstance(old, dict):
        for key in old.keys() - {"format_version"}:
            assert key in new, f"{where} lacks {key}"
            if key not in LOCAL and not str(old[key]).startswith("/moved/"):
                assert_holds(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(old, float):
        assert new == pytest.approx(old, rel=TOLERANCE, abs=1e-5), where
    else:
        assert new == old, where


def assert_same_run(run, unbroken):
    for name in (*(f"{name}.json" for name in RESULTS), "metrics.jsonl"):
        if (unbroken / name).exists():
            assert_holds(read(run / name), read(unbroken / name), name)
    for file in unbroken.glob("*.safetensors"):
        new, old = load_file(run / file.name), load_file(file)
        assert_close({name: new[name] for name in old}, old, rtol=TOLERANCE, atol=TOLERANCE)


def assert_same_logits(run, home):
    model = load_model(run)
    shape = model.preprocessing
    size = (2, shape.channels, shape.height, shape.width)
    with torch.no_grad():
        logits = model((torch.arange(math.prod(size)) ** 2 % 251 / 251).view(size))
    expected = load_file(home / "logits.safetensors")["logits"]
    assert_close(logits, expected, rtol=TOLERANCE, atol=TOLERANCE)


def resume_keeping_the_log(run, resume):
    """Starting afresh would give the same results, but would lose a mark in the log."""
    log, plain, marked = run / "metrics.jsonl", b'"skipped_steps": 0', b'"skipped_steps": 9'
    if not log.exists():
        return resume()
    log.write_bytes(log.read_bytes().replace(plain, marked, 1))
    result = resume()
    assert marked in log.read_bytes(), "the run started again"
    log.write_bytes(log.read_bytes().replace(marked, plain))
    return result


@pytest.mark.parametrize(
    "name",
    [
        *(f"default/{stop}" for stop in ("config", "supernet", "candidates", "trials")),
        *("default/retraining", "darts/config", "darts/retraining", "filter/late"),
        *(f"{run}/supernet" for run in ("ogl", "di", "nsas", "wpl", "paper", "photos")),
    ],
)
def test_a_stopped_search_ends_as_the_unbroken_one(stored, copy_of, name):
    run, home = copy_of(name), (stored / name).parent
    resume_keeping_the_log(run, lambda: run_search(data_of(run, stored), out=run, **RESUME))
    assert_same_run(run, home / "finished")
    assert_holds(read(run / "config.json"), read(stored / name / "config.json"), "config.json")
    if (home / "logits.safetensors").exists():
        assert_same_logits(run, home)


def test_a_search_resumes_when_its_command_is_repeated(stored, copy_of):
    run = copy_of("ogl/supernet")
    flags = "--space nb201 --channels 2 --steps 8 --batch-size 16 --method ogl --no-retrain"
    ogl("search", *flags.split(), "--data", data_of(run, stored), "--out", run, "--resume")
    assert_same_run(run, stored / "ogl/finished")


@pytest.mark.parametrize("stop", ["config", "retraining"])
def test_a_stopped_retraining_ends_as_the_unbroken_one(stored, copy_of, stop):
    run, search = copy_of(f"retrain/{stop}"), stored / "default/finished"
    data = data_of(run, stored)
    resume_keeping_the_log(run, lambda: run_retrain(search, data, out=run, **RESUME))
    assert_same_run(run, stored / "retrain/finished")
    assert_same_logits(run, stored / "retrain")


@pytest.mark.parametrize("name", ["default", "photos"])
def test_a_finished_search_gives_its_result_and_report(stored, copy_of, name):
    run = copy_of(f"{name}/finished")
    before = contents(run)
    result = run_search(data_of(run, stored), out=run, **RESUME)
    assert_holds(result, read(stored / name / "finished/result.json"), "result")
    assert before.items() <= contents(run).items()
    assert (run / "report.html").exists()


@pytest.mark.parametrize("name", ["default", "darts", "paper", "photos", "retrain", "adapt"])
def test_a_model_gives_the_same_logits(stored, name):
    run = stored / name / "finished"
    assert (
        list(load_model(run / "model.safetensors").classes) == read(run / "result.json")["classes"]
    )
    assert_same_logits(run, stored / name)


@pytest.mark.parametrize("name", ["default", "photos"])
def test_predictions_are_the_same(stored, name, capsys):
    ogl("predict", stored / name / "finished", stored / "data/photos/wide", "--json", "--top", 2)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert_holds(lines, read(stored / name / "predictions.jsonl"), "predictions")


def assert_same_ranking(file, released):
    def rows(path):
        header, *lines = csv.reader(path.read_text().splitlines())
        return [header[:4], *([line[0], *map(float, line[1:4])] for line in lines)]

    assert_holds(rows(file), rows(released), file.name)


def test_a_ranking_keeps_its_columns(stored, copy_of):
    run, truth = copy_of("default/finished"), stored / "default/truth.csv"
    ogl("ranking", run, "--data", data_of(run, stored), "--truth", truth, "--architectures", 6)
    assert_same_ranking(run / "ranking.csv", stored / "default/ranking.csv")


def test_a_ranking_reuses_the_retrainings_in_the_folder(stored, copy_of):
    run = copy_of("default/finished")
    before = contents(run / "retrained")
    ogl("ranking", run, "--data", data_of(run, stored), "--architectures", 2)
    assert contents(run / "retrained").keys() == before.keys()
    assert_same_ranking(run / "ranking.csv", stored / "default/finished/ranking.csv")


@pytest.mark.parametrize("name", ["default", "photos"])
def test_retrain_takes_the_architecture_data_and_settings(stored, copy_of, tmp_path, name):
    run, out = copy_of(f"{name}/finished"), tmp_path / "again"
    # With --data, only the architecture would be taken. So the run is pointed at its data.
    config = read(run / "config.json")
    config["settings"]["data"] = str(data_of(run, stored))
    (run / "config.json").write_text(json.dumps(config))
    ogl("retrain", run, "--out", out)
    assert_holds(read(out / "config.json")["data"], config["data"], "data")
    assert_same_logits(out, stored / name)


def test_retrain_takes_an_architecture_to_other_data(stored, tmp_path):
    run, data = stored / "ogl/finished", stored / "data/grown.npz"
    result = run_retrain(run, data, out=tmp_path, cells=1, channels=2, steps=2, device="cpu")
    assert result["architecture"] == read(run / "result.json")["architecture"]


def test_an_adapt_folder_continues(stored, copy_of):
    run = copy_of("adapt/first")
    first = contents(run / "models/001")
    result = run_adapt(stored / "data/grown.npz", out=run, force=True, device="cpu")
    # A new call may train by newer rules, but must see the same past.
    released = read(stored / "adapt/finished/result.json")
    for key in ("model", "classes", "data", "accuracy_drop", "distances"):
        assert_holds(result[key], released[key], key)
    calls = read(run / "history.json")["calls"]
    assert calls[:-1] == read(stored / "adapt/first/history.json")["calls"]
    assert contents(run / "models/001") == first
    assert read(run / "config.json")["settings"]["retrain_steps"] == 4


def test_a_stopped_adapt_call_ends_as_the_unbroken_one(stored, copy_of):
    run, data = copy_of("adapt/retraining"), stored / "data/grown.npz"
    resume_keeping_the_log(
        run / "models/002", lambda: run_adapt(data, out=run, force=True, device="cpu", **RESUME)
    )
    assert sorted(path.name for path in (run / "models").iterdir()) == ["001", "002"]
    for part in ("", "models/002"):
        assert_same_run(run / part, stored / "adapt/finished" / part)
    assert_same_logits(run, stored / "adapt")


@pytest.mark.parametrize("stop", ["stopped", "finished"])
def test_a_forgetting_study_ends_as_the_unbroken_one(stored, copy_of, stop):
    run = copy_of(f"forgetting/{stop}")
    ogl("forgetting", "--data", data_of(run, stored), "--out", run, "--resume")
    assert_same_run(run, stored / "forgetting/finished")
