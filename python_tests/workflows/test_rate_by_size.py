import pytest

from ogl_ext import run_retrain, run_search
from ogl_ext.config.precedence import resolve
from ogl_ext.config.settings import SupernetSettings
from ogl_ext.runs import read_json
from ogl_ext.runs.metrics import read_metrics

RATE, LARGE, LIMIT = 3e-3, 8_000, 32_000


def first_rate(run, phase):
    return next(line["lr"] for line in read_metrics(run) if line.get("phase") == phase)


@pytest.fixture(scope="module")
def flags(tiny_pretrained):
    """A training of one step takes it at the peak rate."""
    return tiny_pretrained | {"steps": 1, "retrain_steps": 1, "max_params": LIMIT}


@pytest.fixture(scope="module")
def large(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("large") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ogl_ext.config.presets._LARGE_SLICE", LARGE)
        run_search(out=out, frontier=2, **flags)
    return out


@pytest.mark.parametrize(
    ("above", "params", "rate"), [(None, 10**9, 1), (100, 0, 1), (100, 100, 1), (100, 400, 0.5)]
)
def test_four_times_the_parameters_halve_the_rate(above, params, rate):
    assert SupernetSettings(lr=1, lr_falls_above=above).lr_for(params) == rate


def test_the_supernets_rate_follows_the_slices_that_it_trains(large):
    assert first_rate(large, "search") == pytest.approx(RATE / 2, rel=0.1)


def test_each_model_of_a_frontier_gets_its_own_rate(large):
    for model in read_json(large / "result.json")["frontier"]:
        expected = RATE * min(1, LARGE / model["params"]) ** 0.5
        assert first_rate(large / model["path"], "retrain") == pytest.approx(expected)


def test_small_slices_keep_the_presets_rate(flags, tmp_path):
    run_search(out=tmp_path, **flags)
    assert first_rate(tmp_path, "search") == first_rate(tmp_path, "retrain") == RATE


def test_retraining_repeats_the_runs_rate_unless_one_is_given(large, tmp_path):
    run_retrain(large, out=tmp_path / "same", quiet=True)
    run_retrain(large, out=tmp_path / "given", lr=RATE, quiet=True)
    assert first_rate(tmp_path / "same", "retrain") == first_rate(large, "retrain")
    assert first_rate(tmp_path / "given", "retrain") == RATE


@pytest.mark.parametrize(
    ("flags", "file", "above"),
    [
        ({}, None, 7),
        ({"retrain_lr": 1}, None, 7),
        ({"lr": 1}, None, None),
        ({"optimizer": "sgd"}, None, None),
        ({"lr": 1, "lr_falls_above": 9}, None, 9),
        ({}, {"lr": 1}, None),
        ({}, {"lr": 1, "lr_falls_above": 9}, 9),
        ({"lr": 2}, {"lr": 1, "lr_falls_above": 9}, None),
    ],
)
def test_a_rate_that_is_given_is_used_as_it_is(flags, file, above):
    preset = {"optimizer": "adamw", "lr": RATE, "lr_falls_above": 7}
    assert resolve(flags, file=file, preset=preset)["lr_falls_above"] == above
