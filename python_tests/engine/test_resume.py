import json
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from ogl_ext import run_retrain, run_search
from ogl_ext.engine.signals import Interrupted
from ogl_ext.errors import InputError
from ogl_ext.runs import latest_checkpoint
from ogl_ext.training import Scorer, Trainer

FILES = ("supernet.safetensors", "model.safetensors", "metrics.jsonl", "candidates.json")


def assert_same_run(first, second):
    for name in FILES:
        assert (first / name).read_bytes() == (second / name).read_bytes(), name
    results = [json.loads((run / "result.json").read_text()) for run in (first, second)]
    times = {"seconds": 0, "latency_ms": 0}
    assert results[0] | times == results[1] | times


def test_signals_save_in_every_phase(finished_search, tiny_search, tmp_path, signal_at):
    stops = [
        (Trainer, "_step", 2, signal.SIGINT, lambda state: state["trainer"]["index"] == 2),
        (Scorer, "score", 3, signal.SIGTERM, lambda state: len(state["scores"]["Candidates"]) == 3),
        (Scorer, "score", 3, signal.SIGINT, lambda state: len(state["scores"]["Finalists"]) == 1),
        (Trainer, "_step", 4, signal.SIGTERM, lambda state: state["trainer"]["index"] == 4),
    ]
    handler = signal.getsignal(signal.SIGINT)
    for *where, number, is_expected in stops:
        signal_at(*where, number)
        with pytest.raises(Interrupted, match="--resume") as stop:
            run_search(out=tmp_path, resume=True, **tiny_search)
        assert stop.value.signal_number == number
        assert is_expected(latest_checkpoint(tmp_path))
    # The folder alone is enough, and graphs cannot change a result.
    run_search(out=tmp_path, resume=True, cuda_graphs=False)
    assert_same_run(tmp_path, finished_search)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("stop", [(Scorer, "score", 6), (Trainer, "_step", 10)])
def test_evolution_under_a_cost_resumes_to_the_same_end(
    stop, tiny_search, tmp_path, signal_at, monkeypatch
):
    def weights(network, image):
        return sum(weight.numel() for weight in network.parameters())

    # So few calls to the cost function are allowed that each generation runs out of them.
    monkeypatch.setattr("ogl_ext.selection.candidates._COST_PROBES", 1)
    given = tiny_search | {"cost": weights, "max_cost": 7000, "candidates": 12, "generations": 3}
    run_search(out=tmp_path / "whole", **given)
    signal_at(*stop, signal.SIGTERM)
    with pytest.raises(Interrupted):
        run_search(out=tmp_path / "resumed", **given)
    assert 4 < len(latest_checkpoint(tmp_path / "resumed")["candidates"]) < 12
    run_search(out=tmp_path / "resumed", resume=True, **given)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_a_retraining_resumes(finished_search, tmp_path, signal_at):
    signal_at(Trainer, "_step", 3, signal.SIGTERM)
    with pytest.raises(Interrupted):
        run_retrain(finished_search, out=tmp_path, device="cpu")
    with pytest.raises(InputError, match="architecture differs"):
        run_retrain("DARTS_V2", out=tmp_path, resume=True)
    with pytest.raises(InputError, match="ogl retrain"):
        run_search(out=tmp_path, resume=True)
    run_retrain(finished_search, out=tmp_path, resume=True)
    name = "model.safetensors"
    assert (tmp_path / name).read_bytes() == (finished_search / name).read_bytes()


def _search_until_killed(settings, threads, saves, delay):
    """Kills this process `delay` seconds after some saves or, with no delay, inside the last."""
    torch.set_num_threads(threads)
    replace, renames = Path.replace, []

    def replace_or_die(partial, target):
        renames.append(target)
        if len(renames) == saves:
            if delay is None:
                os.truncate(partial, partial.stat().st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            signal.setitimer(signal.ITIMER_REAL, delay)
        return replace(partial, target)

    Path.replace = replace_or_die
    run_search(**settings)
    time.sleep(delay or 0)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_run_killed_at_random_moments_ends_identical(finished_search, tiny_search, tmp_path):
    # Children are forked from a server that has imported torch once, and has run no threads.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ogl_ext.workflows.search", "torch._dynamo", "pytest"])
    settings = tiny_search | {"out": tmp_path, "resume": True, "checkpoint_seconds": 0}
    source = Path(__file__)
    chance, phases, marks = random.Random(0), set(), {"candidates", "trial", "selected"}
    for attempt in range(40):
        delay = chance.uniform(0.001, 0.05) if attempt % 2 else None
        arguments = settings, torch.get_num_threads(), chance.randint(4, 6) if attempt else 1, delay
        child = context.Process(
            target=runpy.run_path, args=(str(source), {"ARGUMENTS": arguments}, "killed")
        )
        child.start()
        child.join()
        if (tmp_path / "result.json").exists():
            break
        assert child.exitcode == -signal.SIGKILL
        phases.add(frozenset(latest_checkpoint(tmp_path) or ()) & marks)
    assert {frozenset(), frozenset(["selected"]), frozenset(["candidates", "trial"])} <= phases
    run_search(**settings)
    assert_same_run(tmp_path, finished_search)
    assert not list(tmp_path.rglob("*.partial"))


def test_other_settings_or_data_are_refused(finished_search, tiny_search, write_stripes, tmp_path):
    run = shutil.copytree(finished_search, tmp_path / "run")
    with pytest.raises(InputError, match=r"--steps was 6 and is now 7.*--seed was 0 and is now 1"):
        run_search(out=run, resume=True, **tiny_search | {"steps": 7, "seed": 1})
    with pytest.raises(InputError, match=r"--data .* differ \(it had 90 images.* 93"):
        run_search(write_stripes(tmp_path / "more.npz", count=93), out=run, resume=True)
    moved = shutil.copy(tiny_search["data"], tmp_path / "moved.npz")
    assert run_search(moved, out=run, resume=True)["samples"] == 90
    assert_same_run(run, finished_search)
    with pytest.raises(InputError, match="no such run"):
        run_search(out=tmp_path / "misspelt", resume=True)
    with pytest.raises(InputError, match="needs --out"):
        run_search(resume=True)


def test_resuming_imports_nothing_that_only_the_folder_names(finished_search, tmp_path):
    config = json.loads((finished_search / "config.json").read_text())
    config["settings"]["space"] = "absent_module:build"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="Give it again: --space absent_module:build"):
        run_search(out=tmp_path, resume=True)


# The children of the SIGKILL test run this file, which they cannot import by name.
if __name__ == "killed":
    _search_until_killed(*globals()["ARGUMENTS"])


def test_a_playoff_resumes_to_the_same_end(tiny_search, tmp_path, signal_at):
    given = tiny_search | {"playoff": 2, "trial_steps": 1}
    run_search(out=tmp_path / "whole", **given)
    signal_at(Trainer, "_step", 6 + 2 + 5 + 2, signal.SIGINT)
    with pytest.raises(Interrupted):
        run_search(out=tmp_path / "broken", **given)
    state = latest_checkpoint(tmp_path / "broken")
    assert (len(state["playoff"]), state["trial"]["trainer"]["index"]) == (1, 2)
    run_search(out=tmp_path / "broken", resume=True)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
