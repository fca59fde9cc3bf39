"""What the plan and the result say, and the training that uneven or bright data gets."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from ogl_ext import run_retrain, run_search
from ogl_ext.runs import read_json
from ogl_ext.training import Tally, Trainer

SMALL = {"cells": 3, "channels": 4, "batch_size": 16, "device": "cpu"}


@given(st.sampled_from([2, 5, 120]), st.integers(1, 60), st.integers(0, 99))
def test_macro_f1_is_scikit_learns(classes, images, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (images,), generator=generator)
    logits = torch.randn(images, classes, generator=generator) + torch.eye(classes)[labels]
    tally = Tally(classes, torch.device("cpu"))
    tally.add(logits, labels)
    assert tally.macro_f1() == pytest.approx(f1_score(labels, logits.argmax(1), average="macro"))


@pytest.fixture
def seen(monkeypatch):
    """The first batches of each training."""
    run, batches = Trainer.run, []

    def record(trainer):
        batches.extend(map(trainer.feed.train, range(trainer.feed.steps_per_epoch)))
        return run(trainer)

    monkeypatch.setattr(Trainer, "run", record)
    return batches


def test_a_rare_class_is_shown_more_often_and_named_if_missed(tmp_path, seen, capsys):
    labels = np.where(np.arange(500) % 26, "sound", "cracked")
    images = np.random.default_rng(0).integers(0, 256, (500, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "d.npz", images=images, labels=labels)
    result = run_retrain("DARTS_V2", tmp_path / "d.npz", out=tmp_path / "r", steps=20, **SMALL)
    # One image in 25 is cracked, and the roots of 1 and 24 are about as 1 to 5.
    cracked = torch.cat([labels for _, labels in seen]) == result["classes"].index("cracked")
    assert cracked.float().mean() == pytest.approx(1 / 6, abs=0.02)
    plan, _, summary = capsys.readouterr().out.partition("Result")
    assert "cracked (20), sound (480)" in plan
    assert f"macro-F1 {result['macro_f1']:.2%}" in summary
    assert "Mostly missed  cracked (" in summary


@pytest.mark.parametrize(("preset", "black"), [("quick", False), ("paper", True)])
def test_only_the_paper_preset_pads_with_black(preset, black, tmp_path, seen):
    images = np.random.default_rng(0).integers(200, 256, (60, 16, 16), dtype=np.uint8)
    np.savez(tmp_path / "d.npz", images=images, labels=np.arange(60) % 2)
    run_retrain("DARTS_V2", tmp_path / "d.npz", out=tmp_path / "r", preset=preset, steps=1, **SMALL)
    # Normalised, the data's darkest pixel is at -1.7, and black at -14.
    assert (min(images.min() for images, _ in seen) < -2) == black


@pytest.mark.parametrize(
    ("side", "given", "zoom"), [(64, {}, 0.3), (64, {"shift": 0}, 0), (32, {}, 0)]
)
def test_photos_are_warped_unless_they_must_stay_put(
    side, given, zoom, write_stripes, tmp_path, capsys
):
    data = write_stripes(tmp_path / "d.npz", count=30, side=side)
    run_retrain("DARTS_V2", data, out=tmp_path / "r", steps=1, **SMALL, **given)
    assert read_json(tmp_path / "r/config.json")["settings"]["zoom"] == zoom
    assert ("downsample the images to 32×32" in capsys.readouterr().out) == (side == 64)


@pytest.mark.parametrize(
    ("side", "given", "muon"), [(64, {}, True), (64, {"muon": 0}, False), (32, {}, False)]
)
def test_photos_retrain_with_muon(side, given, muon, write_stripes, tmp_path, capsys, monkeypatch):
    calls = []
    monkeypatch.setattr("ogl_ext.methods.muon.equalised", lambda m: calls.append(m) or m)
    data = write_stripes(tmp_path / "d.npz", count=30, side=side)
    run_retrain("DARTS_V2", data, out=tmp_path / "r", steps=1, **SMALL, **given)
    assert bool(calls) == muon
    assert ("with Muon" in capsys.readouterr().out) == muon


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"candidates": 1}, "1 candidate\n"),
        ({"candidates": 3, "finalists": 9}, "1-step trials for the best 3\n"),
        ({"playoff": 7}, "the best 2, and 5-step ones for up to 2\n"),
    ],
)
def test_the_plan_names_only_trials_that_will_run(given, said, tiny_search, tmp_path, capsys):
    run_search(out=tmp_path, **tiny_search | {"steps": 1, "retrain": False} | given)
    assert said in capsys.readouterr().out


def test_advice_on_a_degenerate_winner_leaves_out_what_is_in_force(tiny_search, tmp_path, capsys):
    given = tiny_search | {"space": "nb201", "cells": 1, "retrain_cells": 1, "steps": 1}
    run_search(out=tmp_path, max_params=4950, retrain=False, **given)
    said = capsys.readouterr().err
    assert "No other was found within the limits" in said
    assert "--no-allow-degenerate" not in said
