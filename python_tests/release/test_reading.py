"""A run or model from release 0.1 goes on reading files as that release did."""

import json
from pathlib import Path

import pytest

from ogl_ext import load_model, run_adapt, run_retrain
from python_tests.release.awkward import SOURCES, reading

RELEASED = json.loads((Path(__file__).with_name("0.1") / "readings.json").read_text())
TINY = {"channels": 2, "steps": 1, "quiet": True, "device": "cpu"}


@pytest.mark.parametrize("name", SOURCES)
def test_the_first_version_reads_as_release_0_1_and_the_newest_does_not(tmp_path, name):
    source = SOURCES[name](tmp_path / "set")
    assert reading(source, reader_version=1) == RELEASED[name]
    assert reading(source) != RELEASED[name]


def test_a_released_model_has_the_first_version(stored):
    assert load_model(stored / "photos/finished").preprocessing.reader_version == 1


def as_released(run):
    """Release 0.1 stored neither of these settings."""
    for file in run.rglob("config.json"):
        config = json.loads(file.read_text())
        for part in ("settings", "given"):
            config.get(part, {}).pop("reader_version", None)
        del config["settings"]["class_level"]
        file.write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["folds", "colour tiff"])
def test_a_run_without_the_setting_resumes_and_retrains_on_the_same_data(tmp_path, name):
    data, run = SOURCES[name](tmp_path / "set"), tmp_path / "run"
    run_retrain("DARTS_V2", data, out=run, cells=3, reader_version=1, **TINY)
    as_released(run)
    run_retrain("DARTS_V2", out=run, resume=True, quiet=True)
    run_retrain(run, out=tmp_path / "same", quiet=True)
    run_retrain(run, out=tmp_path / "preset", preset="quick", cells=3, **TINY)
    for again in (tmp_path / "same", tmp_path / "preset"):
        config = json.loads((again / "config.json").read_text())
        assert config["data"]["fingerprint"] == RELEASED[name]["fingerprint"]
        assert load_model(again).preprocessing.reader_version == 1


def test_an_adapt_folder_without_the_setting_keeps_its_classes(tmp_path):
    data, run = SOURCES["folds"](tmp_path / "set"), tmp_path / "run"
    run_adapt(data, out=run, reader_version=1, retrain_channels=2, retrain_steps=1, **TINY)
    as_released(run)
    result = run_adapt(data, out=run, quiet=True)
    assert (result["classes"], result["adapted"]) == (["fold_0", "fold_1"], False)
