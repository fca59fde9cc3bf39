import errno
import json
import math
import os
import random
import signal
import time

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from ogl_ext.errors import InputError
from ogl_ext.runs import (
    RunFolder,
    latest_checkpoint,
    load_tensors,
    read_metrics,
    save_tensors,
    tensors,
)
from python_tests.data.samples import seeded
from python_tests.torch_helpers import assert_identical


@pytest.fixture
def run(tmp_path):
    with RunFolder(tmp_path) as folder:
        folder.write_json("config.json", {})
        yield folder


def save_steps(run, steps):
    for step in steps:
        run.log({"step": step})
        run.save_checkpoint({"step": step, "weights": torch.full((500,), step)})


def checkpoint_files(run):
    return sorted((run.path / "checkpoints").iterdir())


KEYS = st.text(max_size=5) | st.integers()
STATES = st.recursive(
    st.none() | st.booleans() | st.floats() | KEYS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@seeded
@given(STATES)
def test_nested_values_come_back_exactly(run, state):
    run.save_checkpoint(state)
    assert repr(run.load_checkpoint()) == repr(state)


def test_tensors_keep_values_type_layout_and_sharing(run):
    weight = torch.randn(4, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    state = [
        weight,
        torch.nn.Parameter(weight),
        weight[1:3, :, ::2],
        torch.randn(3, 4).T,
        torch.randn(1).expand(3),
        torch.tensor(7),
        torch.empty(0, 3),
        torch.tensor([True, False]),
        torch.randn(3).bfloat16(),
        torch.get_rng_state(),
    ]
    run.save_checkpoint(state)
    loaded = run.load_checkpoint()
    assert_identical(loaded, state)
    assert loaded[0].stride() == weight.stride()
    assert loaded[0].data_ptr() == loaded[1].data_ptr()


def test_objects_are_refused_when_saving(run):
    with pytest.raises(TypeError, match="cannot hold a range"):
        run.save_checkpoint({"nodes": range(2)})


def test_resuming_cuts_metrics_back_to_the_checkpoint(run):
    save_steps(run, range(4))
    run.log({"step": 4})
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    assert len(read_metrics(run.path)) == 5
    assert run.load_checkpoint()["step"] == 3
    run.log({"step": 4, "loss": math.nan})
    assert read_metrics(run.path)[3:] == [{"step": 3}, {"step": 4, "loss": None}]
    assert len(checkpoint_files(run)) == 2


def test_without_a_checkpoint_the_run_starts_afresh(run):
    run.log({"step": 0})
    assert run.load_checkpoint() is None
    assert read_metrics(run.path) == []


def flip_bit(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-9],
        lambda content: flip_bit(content, len(content) - 99),
        lambda content: flip_bit(content, content.index(b"step")),
        lambda content: flip_bit(content, 3),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, damage):
    save_steps(run, range(3))
    good, newest = checkpoint_files(run)
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        assert run.load_checkpoint()["step"] == 1
    assert len(read_metrics(run.path)) == 2
    save_steps(run, [2])
    assert (good.exists(), newest.exists()) == (True, False)
    for path in checkpoint_files(run):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="No earlier checkpoint is usable"):
        run.load_checkpoint()


def test_a_full_disk_leaves_the_last_checkpoint(run, monkeypatch):
    save_steps(run, range(2))
    before = checkpoint_files(run)
    real_sync = os.fsync

    def sync(descriptor):
        if os.fstat(descriptor).st_size > 1000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real_sync(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(InputError, match=r"safetensors.*No space left.*--resume"):
        save_steps(run, [2])
    assert checkpoint_files(run) == before
    assert run.load_checkpoint()["step"] == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "error::UserWarning")
def test_kills_during_saves_lose_nothing(run):
    save_steps(run, [0])
    run.close()
    delays, step = random.Random(0), 0
    for _ in range(12):
        ready, signal_ready = os.pipe()
        if (child := os.fork()) == 0:
            try:
                with RunFolder(run.path, resume=True) as resumed:
                    save_steps(resumed, [first := resumed.load_checkpoint()["step"] + 1])
                    os.write(signal_ready, b".")
                    save_steps(resumed, range(first + 1, 10**6))
            finally:
                os._exit(1)
        os.close(signal_ready)
        assert os.read(ready, 1) == b"."
        os.close(ready)
        time.sleep(delays.uniform(0, 0.01))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        with RunFolder(run.path, resume=True) as resumed:
            state = resumed.load_checkpoint()
        assert state["step"] > step
        step = state["step"]
        assert (state["weights"] == step).all()
        assert [record["step"] for record in read_metrics(run.path)] == list(range(step + 1))
        assert not list(run.path.rglob("*.partial"))


def test_a_newer_checkpoint_is_refused_rather_than_passed_over(run, monkeypatch):
    save_steps(run, [0])
    monkeypatch.setattr(tensors, "FORMAT_VERSION", 99)
    save_steps(run, [1])
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        latest_checkpoint(run.path)


def test_tensor_files_are_plain_safetensors_with_reproducible_bytes(tmp_path):
    weights = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last).state_dict()
    for name in "ab":
        save_tensors(tmp_path / name, weights, "model", {"classes": ["猫"], "std": (0.1,)})
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "a"), dict(weights))
    assert load_tensors(tmp_path / "a", "model")[1] == {"classes": ["猫"], "std": [0.1]}


def test_other_files_are_refused(tmp_path):
    save_tensors(tmp_path / "supernet", {}, "supernet", {})
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "foreign")
    torch.save({"a": torch.ones(1)}, tmp_path / "pickle")
    (tmp_path / "json").write_text(json.dumps({}))
    causes = {"supernet": "holds a supernet", "foreign": "not written by", "absent": "no such"}
    for name, cause in {**causes, "pickle": "damaged", "json": "damaged"}.items():
        with pytest.raises(InputError, match=cause):
            load_tensors(tmp_path / name, "model")
