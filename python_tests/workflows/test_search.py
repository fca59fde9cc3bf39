import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from ogl_ext import load_model, run_search
from ogl_ext.engine import memory
from ogl_ext.errors import InputError
from ogl_ext.runs import read_metrics
from ogl_ext.selection.candidates import is_degenerate
from ogl_ext.spaces import get_space, parse_architecture
from ogl_ext.studies.reopen import reopen_search
from ogl_ext.training import Score, Scorer

DARTS = get_space("darts")


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.fixture
def search(tiny_search, tmp_path):
    return lambda **changes: run_search(**{"out": tmp_path / "run"} | tiny_search | changes)


def test_the_run_folder(finished_search):
    result, model = read(finished_search, "result.json"), load_model(finished_search)
    assert result["format_version"] == 1
    assert set(result["architecture"]) == {"normal", "normal_concat", "reduce", "reduce_concat"}
    assert result["architecture"] == read(finished_search, "architecture.json")["architecture"]
    assert result["classes"] == ["every 2", "every 3", "every 4"]
    assert (result["samples"], result["skipped"]) == (90, [])
    assert result["params"] == sum(weight.numel() for weight in model.parameters())
    assert np.trace(result["confusion"]) / result["data"]["test"] == result["test_accuracy"]
    logged = [(line["phase"], line["step"]) for line in read_metrics(finished_search)]
    assert logged == [(phase, step) for phase in ("search", "retrain") for step in range(1, 7)]
    assert not (finished_search / "checkpoints").exists()


def test_one_seed_gives_identical_files(finished_search, search, tmp_path, capsys):
    random_state = torch.get_rng_state()
    search()
    assert torch.equal(torch.get_rng_state(), random_state)
    for name in ("supernet.safetensors", "model.safetensors", "metrics.jsonl"):
        assert (tmp_path / "run" / name).read_bytes() == (finished_search / name).read_bytes()
    printed = capsys.readouterr().out
    assert printed.index("basis memory") < printed.index("Supernet 6/6") < printed.index("Result")


def test_test_images_take_no_part_in_training_or_selection(search, write_stripes, tmp_path):
    for seed in (1, 2):
        test_data = write_stripes(tmp_path / f"{seed}.npz", count=12, seed=seed)
        search(out=tmp_path / str(seed), test_data=test_data, steps=2, retrain_steps=2)
    for name in ("candidates.json", "model.safetensors"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()


def test_it_learns_from_a_dataset_and_picks_a_fresh_folder(search, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/search").mkdir(parents=True)
    labels = torch.arange(80) % 2
    images = torch.rand(80, 3, 9, 7, generator=torch.Generator().manual_seed(0)) / 2
    images[:, 0] += labels.view(-1, 1, 1) / 2
    result = search(data=TensorDataset(images, labels), out=None, steps=1, retrain_steps=20)
    assert result["test_accuracy"] == 1
    assert read(Path("runs/search-2"), "result.json") == result
    with pytest.raises(InputError, match="Dataset"):
        reopen_search("runs/search-2")


def test_a_nan_score_never_wins(search, tmp_path, monkeypatch):
    scored = []

    def score(self, architecture):
        scored.append(architecture)
        return Score(0.0, 9.0) if scored.index(architecture) == 3 else Score(math.nan, math.nan)

    monkeypatch.setattr(Scorer, "score", score)
    result = search(steps=1, retrain=False)
    assert result["architecture"] == DARTS.to_json(scored[3])
    assert result["test_accuracy"] is None
    monkeypatch.setattr(Scorer, "score", lambda *_: Score(math.nan, math.nan))
    with pytest.raises(InputError, match="lower --lr"):
        search(steps=1, out=tmp_path / "all")


def test_a_diverging_run_names_the_rate(search, capsys):
    with pytest.raises(InputError, match=r"not finite.*lower --lr"):
        search(lr=1e38, steps=30, grad_clip=0)
    assert "were skipped" in capsys.readouterr().err


def test_limits_hold_for_the_retrained_network(search, tmp_path):
    with pytest.raises(InputError, match=r"--max-params 10 .* minimum") as refusal:
        search(max_params=10)
    assert not (tmp_path / "run").exists()
    minimum = int(str(refusal.value).split(" is ")[1].split(".")[0])
    result = search(max_params=minimum + 200, max_skips=1, steps=1, retrain_steps=1)
    model = load_model(tmp_path / "run")
    assert minimum <= sum(weight.numel() for weight in model.parameters()) <= minimum + 200
    assert DARTS.skips(DARTS.from_json(result["architecture"])) <= 1


def test_a_cost_function_that_fails_on_a_candidate_is_reported(search, monkeypatch):
    answers = iter([None])
    monkeypatch.setattr("ogl_ext.selection.candidates.CandidatePool.check", lambda _: None)
    with pytest.raises(InputError, match="return a number"):
        search(cost=lambda *_: next(answers, 1), max_cost=2)


def test_a_supernet_that_overflows_in_its_last_step_is_not_stored(search, tmp_path):
    with pytest.raises(InputError, match=r"overflowed.*--lr"):
        search(lr=3e38, weight_decay=100, steps=1, warmup=0)
    assert not (tmp_path / "run/supernet.safetensors").exists()


def test_a_cost_function_is_held_to_its_limit(search, tmp_path):
    def layers(network, image):
        assert network(image).shape == (1, 3)
        return sum(isinstance(module, torch.nn.Conv2d) for module in network.modules())

    with pytest.raises(InputError, match=r"--max-cost 1 cannot be met: the minimum .* is \d"):
        search(cost=layers, max_cost=1)
    with pytest.raises(InputError, match="go together"):
        search(cost=layers)
    with pytest.raises(InputError, match="return a number"):
        search(cost=lambda *_: None, max_cost=1)
    search(cost=layers, max_cost=42, steps=1, retrain_steps=1, candidates=2)
    assert layers(load_model(tmp_path / "run"), torch.zeros(1, 1, 8, 8)) <= 42
    with pytest.raises(InputError, match="--cost"):
        run_search(out=tmp_path / "run", resume=True)


def test_a_cell_of_skips_is_warned_of(search, monkeypatch, capsys):
    skips = "|skip_connect~0|+|skip_connect~0|skip_connect~1|+|skip_connect~0|none~1|none~2|"
    collapsed = parse_architecture(skips)[1]
    monkeypatch.setattr("ogl_ext.samplers.Sampler.candidates", lambda *_: [collapsed] * 2)
    result = search(space="nb201", cells=1, steps=1, generations=0, retrain=False)
    assert result["architecture"] == skips
    printed = capsys.readouterr()
    assert "--max-skips" in printed.err
    assert "Candidates 1/1" in printed.out


@pytest.mark.parametrize(
    ("cell", "degenerate"),
    [
        ("|C~0|+|C~0|none~1|+|skip_connect~0|skip_connect~1|skip_connect~2|", False),
        ("|C~0|+|avg_pool_3x3~0|none~1|+|skip_connect~0|skip_connect~1|skip_connect~2|", True),
        ("|none~0|+|C~0|C~1|+|C~0|C~1|C~2|", True),
        ("|C~0|+|C~0|C~1|+|C~0|C~1|none~2|", True),
    ],
)
def test_degenerate_cells(cell, degenerate):
    assert is_degenerate(*parse_architecture(cell.replace("C", "nor_conv_3x3"))) is degenerate


def test_large_images_are_downsampled_by_the_stem(search, write_stripes, tmp_path):
    data = write_stripes(tmp_path / "large.npz", count=12, side=320)
    tiny = {"steps": 1, "retrain_steps": 1, "candidates": 1, "batch_size": 4}
    result = search(data=data, image_size=320, **tiny)
    assert result["madds"] < 100 * 320 * 320
    assert load_model(tmp_path / "run")(torch.rand(1, 1, 320, 320)).shape == (1, 3)


def test_running_out_of_memory_names_the_flags(search, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(memory, "memory_limit", lambda: 100_000)
        with pytest.raises(InputError, match=r"need about .*--batch-size"):
            search()
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(Scorer, "score", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(InputError, match=r"Out of memory.*--image-size"):
        search(steps=1)


def test_an_existing_run_is_never_overwritten(finished_search, search):
    before = sorted((entry.name, entry.stat().st_mtime_ns) for entry in os.scandir(finished_search))
    with pytest.raises(InputError, match="--resume"):
        search(out=finished_search)
    after = sorted((entry.name, entry.stat().st_mtime_ns) for entry in os.scandir(finished_search))
    assert after == before
