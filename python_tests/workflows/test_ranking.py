import csv
import json
import math
import shutil
import signal

import pytest
import torch
from PIL import Image
from scipy.stats import kendalltau

from ogl_ext import run_retrain, run_search
from ogl_ext.cli import run_command
from ogl_ext.spaces import get_space
from ogl_ext.studies import intervals, ranking_report
from ogl_ext.studies.reopen import reopen_search
from ogl_ext.studies.truth import read_truth, sample_listed, sample_space
from ogl_ext.training import Score, Scorer, Trainer

SPACE = get_space("nb201")
CELLS = sample_space(SPACE, 2000, seed=7)
ROWS = [(SPACE.to_text(cell), 50 + index % 97 / 4) for index, cell in enumerate(CELLS)]
FIRST, SECOND = ROWS[0][0], ROWS[1][0]
SCORES = "supernet", "selection", "negative_loss", "capacity"


@pytest.fixture(scope="module")
def searched(tmp_path_factory, tiny_search):
    folder = tmp_path_factory.mktemp("ranking") / "run"
    sizes = {"cells": 1, "retrain_cells": 1, "max_params": 6000}
    run_search(out=folder, quiet=True, space="nb201", retrain=False, **tiny_search | sizes)
    return folder


@pytest.fixture
def run(searched, tmp_path, monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 50)
    return shutil.copytree(searched, tmp_path / "run")


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr(ranking_report, "_plot", lambda *_: None)


def write_truth(path, rows):
    path.write_text("architecture,accuracy\n" + "".join(f"{a},{v}\n" for a, v in rows))
    return path


def rank(run, *flags):
    assert run_command("ranking", list(map(str, [run, *flags]))) == 0
    with (run / "ranking.csv").open(newline="") as file:
        return list(csv.DictReader(file)), json.loads((run / "ranking.json").read_text())


def test_tau_comes_with_n_an_interval_and_the_baseline(run, tmp_path, capsys):
    truth = write_truth(tmp_path / "truth.csv", ROWS)
    rows, result = rank(run, "--truth", truth, "--architectures", 30)
    assert list(rows[0]) == ["architecture", "truth", *SCORES]
    assert (len(rows), result["n"], result["listed"]) == (30, 30, 2000)
    true = [float(row["truth"]) for row in rows]
    assert true == [dict(ROWS)[row["architecture"]] for row in rows]
    assert result["mean_truth"] == pytest.approx(sum(true) / 3000)

    search = reopen_search(run)
    cells, setup = [SPACE.from_json(row["architecture"]) for row in rows], search.setup
    columns = {name: [float(row[name]) for row in rows] for name in SCORES}
    assert columns["supernet"] == list(map(search.supernet_score, cells))
    assert columns["negative_loss"] == [-search.scorer.score(cell).loss for cell in cells]
    assert columns["capacity"] == [search.evidence(cell).capacity for cell in cells]
    columns["params"] = [SPACE.live_params(cell, setup.task, setup.network_size) for cell in cells]
    assert max(columns["params"]) > setup.settings.selection.max_params
    printed = capsys.readouterr().out
    for name, values in columns.items():
        low, high = result[name]["interval"]
        assert low < result[name]["tau"] == pytest.approx(kendalltau(true, values)[0])
        assert f"{result[name]['tau']:.3f} [{low:.3f}, {high:.3f}]" in printed
    assert "n = 30" in printed
    assert Image.open(run / "ranking.png").width > 1000


def test_capacity_is_listed_even_if_selection_did_not_use_it(run, tmp_path, no_plot):
    flags = "--truth", write_truth(tmp_path / "truth.csv", ROWS), "--architectures", 3
    usual, _ = rank(run, *flags)
    config = json.loads((run / "config.json").read_text())
    config["settings"]["selection"] = "supernet"
    (run / "config.json").write_text(json.dumps(config))
    assert [row["capacity"] for row in rank(run, *flags)[0]] == [row["capacity"] for row in usual]


def test_spreadsheet_dialects_and_repeated_rows(tmp_path):
    path = tmp_path / "truth.csv"
    lines = ["Note;Accuracy;Architecture", f"a;90,5;{FIRST}", f";70 %;{SECOND}", f";91,5;{FIRST}"]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_truth(path, "accuracy", SPACE) == {CELLS[0]: 91, CELLS[1]: 70}


def test_darts_architectures_in_a_table(tmp_path):
    darts, path = get_space("darts"), tmp_path / "truth.csv"
    a, b = (darts.sample(torch.Generator().manual_seed(seed)) for seed in (0, 1))
    with path.open("w", newline="") as file:
        rows = [(darts.to_text(a), 0.9), (json.dumps(darts.to_json(b)), 0.8)]
        csv.writer(file).writerows([("architecture", "top1"), *rows])
    assert read_truth(path, "Top1", darts) == {a: 0.9, b: 0.8}


def test_the_draw_depends_on_the_seed_alone():
    drawn = sample_listed(dict.fromkeys(CELLS), SPACE, 20, seed=0)
    assert sample_listed(dict.fromkeys(reversed(CELLS)), SPACE, 40, seed=0)[:20] == drawn
    assert sample_listed(dict.fromkeys(CELLS), SPACE, 20, seed=1) != drawn


def test_few_rows_constant_truth_and_broken_scores(run, tmp_path, capsys, monkeypatch):
    broken, usual = Score(math.nan, math.nan), Score(0.5, 1.0)
    monkeypatch.setattr(Scorer, "score", lambda _, cell: broken if cell == CELLS[0] else usual)
    truth = write_truth(tmp_path / "truth.csv", [(text, 0.9) for text, _ in ROWS[:3]])
    rows, result = rank(run, "--truth", truth)
    assert min(rows, key=lambda row: float(row["supernet"]))["architecture"] == FIRST
    assert (result["n"], result["supernet"]["tau"]) == (3, None)
    assert result["mean_truth"] == pytest.approx(0.9)
    warnings = capsys.readouterr().err
    assert "too few" in warnings
    assert "undefined" in warnings


@pytest.mark.usefixtures("no_plot")
def test_retraining_is_resumed_and_cached(run, signal_at, capsys):
    taken = signal_at(Trainer, "_step", 8)
    assert run_command("ranking", [str(run), "--architectures", "2"]) == 143
    assert "repeat the command." in capsys.readouterr().err
    rows, result = rank(run, "--architectures", 3)
    assert taken == [*range(6)] * 3
    assert result["truth"] == "retraining"
    results = [json.loads(path.read_text()) for path in run.glob("retrained/*/result.json")]
    assert {row["architecture"]: float(row["truth"]) for row in rows} == {
        one["architecture"]: one["test_accuracy"] for one in results
    }
    # The selection score is a rank within the sample, so it alone depends on the others.
    fewer = rank(run, "--architectures", 2)[0]
    assert [row | {"selection": 0} for row in fewer] == [row | {"selection": 0} for row in rows[:2]]
    assert len(taken) == 18
    rank(run, "--architectures", 2, "--retrain-epochs", 1)
    assert taken[18:] == [*range(max(taken[18:]) + 1)] * 2
    assert max(taken[18:]) < 5


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([(FIRST, 90), ("|conv~0|", 80)], [], "line 3: not in the run's space"),
        ([(FIRST, 90), (SECOND, -1)], [], "line 3: accuracy is -1"),
        ([(FIRST, 90), (SECOND, "n/a")], [], "line 3: accuracy is 'n/a'"),
        ([(FIRST, 90), (FIRST, 80)], [], "one architecture has no order"),
        (ROWS[:5], ["--architectures", "0"], "--architectures is 0"),
        (ROWS[:5], ["--truth-column", "top1"], "no header row"),
        (ROWS[:5], ["--retrain-epochs", "1"], "--retrain-epochs has no effect"),
        (ROWS[:5], ["--seed", "-1"], "--seed"),
    ],
)
def test_bad_input_is_named(run, tmp_path, capsys, rows, flags, message):
    truth = write_truth(tmp_path / "truth.csv", rows)
    assert run_command("ranking", [str(run), "--truth", str(truth), *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (run / "ranking.csv").exists()


def test_a_signal_between_two_retrainings_stops_the_next(run, monkeypatch):
    def signalled(*arguments, **settings):
        signal.raise_signal(signal.SIGTERM)
        return run_retrain(*arguments, **settings)

    monkeypatch.setattr("ogl_ext.workflows.ranking.run_retrain", signalled)
    assert run_command("ranking", [str(run), "--architectures", "2"]) == 143
    assert not [*run.glob("retrained/*/result.json"), *run.glob("checkpoints")]


def test_the_truth_is_never_overwritten(run, capsys):
    truth = write_truth(run / "ranking.csv", ROWS[:5])
    assert run_command("ranking", [str(run), "--truth", str(truth)]) == 2
    assert "overwritten" in capsys.readouterr().err
