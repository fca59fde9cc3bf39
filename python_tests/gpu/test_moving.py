"""A GPU gets a larger preset, and yet a run keeps its schedule on a machine of the other kind."""

import contextlib
import json
from dataclasses import replace

import pytest

from ogl_ext import run_adapt, run_retrain, run_search
from ogl_ext.config import effort
from ogl_ext.config.settings import LOCAL
from ogl_ext.engine.signals import Interrupted
from ogl_ext.errors import InputError
from ogl_ext.runs import read_json
from ogl_ext.training import Scorer, Trainer
from python_tests.gpu.samples import FAST, devices_of, setup_of

UNSCHEDULED = dict.fromkeys(["steps", "retrain_steps", "batch_size"])


def schedule(settings):
    return {name: value for name, value in settings.items() if name not in LOCAL}


def steps_logged(run, phase):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line["step"] for line in lines if line["phase"] == phase]


@pytest.fixture
def machines(without_gpu):
    return {"cuda": contextlib.nullcontext, "cpu": without_gpu}


@pytest.fixture
def short_presets(monkeypatch):
    """Each training takes 2 steps on a CPU, and 3 on a GPU."""
    lengths = ("supernet", "retraining", "adapt_supernet", "adapt_retraining")
    cpu, gpu = (
        replace(effort.CPU, **dict.fromkeys(lengths, effort.Length(100, steps))) for steps in (2, 3)
    )
    for name, value in {"CPU": cpu, "GPU": gpu, "LEAST_STEPS": 1}.items():
        monkeypatch.setattr(effort, name, value)
    monkeypatch.setattr("ogl_ext.config.presets._TRIAL_STEPS", 1)
    monkeypatch.setattr("ogl_ext.training.loop._MIN_STEPS_BETWEEN_LOGS_ON_A_GPU", 1)
    monkeypatch.setattr("ogl_ext.adaxpert.call.EFFORTS", (cpu, gpu))
    return {"cpu": [1, 2], "cuda": [1, 2, 3]}


def test_the_preset_follows_the_device(gpu, tiny, write_stripes, tmp_path):
    flags = {"data": write_stripes(tmp_path / "many.npz", 12_000), "space": tiny["space"]}
    on_gpu, on_cpu = (setup_of(**flags, device=d, quiet=True).settings for d in ("auto", "cpu"))
    assert on_gpu.supernet.batch_size > on_cpu.supernet.batch_size
    assert on_gpu.selection.candidates > on_cpu.selection.candidates


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_config_repeats_its_schedule(machines, short_presets, tiny, tmp_path, first, second):
    own = FAST | {"device": "cuda"} if first == "cuda" else {}
    with machines[first]():
        run_search(out=tmp_path / first, **tiny | UNSCHEDULED | own)
    warned = (
        pytest.warns(UserWarning, match="without its --bf16") if own else contextlib.nullcontext()
    )
    with machines[second](), warned:
        run_search(out=tmp_path / second, settings=tmp_path / first / "config.json")
    old, new = (read_json(tmp_path / name / "config.json") for name in (first, second))
    assert (old["device"], new["device"]) == (first, second)
    assert schedule(new["settings"]) == schedule(old["settings"])
    for phase in ("search", "retrain"):
        assert steps_logged(tmp_path / second, phase) == short_presets[first]
    with machines[second]():
        run_retrain(tmp_path / first, out=tmp_path / "again", space=tiny["space"], quiet=True)
    assert steps_logged(tmp_path / "again", "retrain") == short_presets[first]


STATEFUL = [
    {"method": "ogl", "sampler": "gdas", "muon": 0.2} | FAST,
    {"method": "ogl", "optimizer": "adamw", "retrain_optimizer": "adamw"},
    {"method": "ogl-filter"} | FAST,
    {"method": "di"},
    {"method": "wpl"},
]


@pytest.mark.filterwarnings("ignore:The run used a GPU")
@pytest.mark.parametrize("flags", STATEFUL, ids=lambda flags: flags["method"])
def test_a_search_resumes_from_gpu_to_cpu_and_back(
    machines, short_presets, tiny, signal_at, trainers, tmp_path, flags
):
    flags = tiny | UNSCHEDULED | {"finalists": 1} | flags
    legs = [
        ("cuda", Trainer, "_step", 1),
        ("cpu", Trainer, "_step", 1),
        ("cuda", Scorer, "score", 1),
        ("cpu", Trainer, "_step", 1),
    ]
    for device, *stop in legs:
        trainers.clear()
        signal_at(*stop)
        with machines[device](), pytest.raises(Interrupted):
            run_search(out=tmp_path, resume=True, **flags)
        assert devices_of(trainers) == {device}
        flags = {"space": tiny["space"], "quiet": True}
    run_search(out=tmp_path, resume=True, **flags)
    assert steps_logged(tmp_path, "search") == steps_logged(tmp_path, "retrain") == [1, 2, 3]


def test_a_run_that_named_its_gpu_moves_only_when_told(
    without_gpu, tiny, signal_at, trainers, tmp_path, capsys
):
    signal_at(Trainer, "_step", 1)
    with pytest.raises(Interrupted):
        run_search(out=tmp_path, device="cuda", **tiny)
    with without_gpu(), pytest.raises(InputError, match="Use --device cpu"):
        run_search(out=tmp_path, resume=True, **tiny)
    trainers.clear()
    run_search(out=tmp_path, resume=True, device="cpu", **tiny | {"quiet": False})
    assert devices_of(trainers) == {"cpu"}
    assert "began with device cuda and continues with cpu" in capsys.readouterr().err


def test_a_search_from_a_cpu_keeps_its_schedule(machines, short_presets, tiny, signal_at, tmp_path):
    signal_at(Trainer, "_step", 1)
    with machines["cpu"](), pytest.raises(Interrupted):
        run_search(out=tmp_path, **tiny | UNSCHEDULED)
    run_search(out=tmp_path, resume=True, **tiny | UNSCHEDULED)
    assert steps_logged(tmp_path, "search") == steps_logged(tmp_path, "retrain") == [1, 2]


def test_adapt_resumes_with_its_own_schedule(
    machines, short_presets, tiny, tiny_adapt, signal_at, tmp_path
):
    flags = tiny_adapt | UNSCHEDULED | {"data": tiny["data"], "out": tmp_path}
    steps = signal_at(Trainer, "_step", 2)
    with machines["cpu"](), pytest.raises(Interrupted):
        run_adapt(**flags)
    run_adapt(**flags)
    assert steps == [0, 1, 0, 1]
