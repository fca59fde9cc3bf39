import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ogl_ext.deploy import latency
from ogl_ext.deploy.export import onnx_bytes
from ogl_ext.deploy.runtime import open_session
from ogl_ext.layers import Chain


def test_a_module_is_exported_in_eval_mode_and_left_as_it_was(tmp_path):
    block, images = Chain(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)), torch.rand(3, 4, 6, 7)
    content = onnx_bytes(block, (4, 6, 7))
    assert (block.training, block.native) == (True, True)
    (found,) = open_session(content, 1).run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), block.eval()(images))
    (tmp_path / "block.onnx").write_bytes(content)
    assert 0 < latency.latency_ms(tmp_path / "block.onnx") < 5


def test_a_slow_start_and_busy_spells_do_not_count(monkeypatch):
    now, calls = 0.0, itertools.count()

    def one_image(model):
        def run():
            nonlocal now
            busy = next(calls) < 3 or now % 0.1 < 0.07
            now += len(model) * 1e-4 * (5 if busy else 1)

        return run

    monkeypatch.setattr(latency, "_one_image", one_image)
    monkeypatch.setattr(latency, "perf_counter", lambda: now)
    assert latency.latencies_ms([b"a", b"abc"]) == pytest.approx([0.1, 0.3])
    assert now < 0.6


@pytest.fixture
def busy_between(monkeypatch):
    """A model takes 0.1 ms for each byte, and 1.7 times as long during the spell."""
    clock = SimpleNamespace(now=0.0)

    def start(begin, end):
        def one_image(model):
            def run():
                clock.now += len(model) * 1e-4 * (1.7 if begin <= clock.now < end else 1)

            return run

        monkeypatch.setattr(latency, "_one_image", one_image)
        monkeypatch.setattr(latency, "perf_counter", lambda: clock.now)
        return clock

    return start


@pytest.mark.parametrize(("end", "least", "most"), [(0, 0.5, 0.6), (4, 4, 5)])
def test_a_timer_waits_for_a_long_spell_to_end_and_no_longer(busy_between, end, least, most):
    clock, timer = busy_between(0.02, end), latency.QuietTimer(b"a")
    timer.glance()
    assert timer([b"abc"]) == pytest.approx([0.3])
    assert least < clock.now < most


def test_a_machine_that_stays_slow_is_waited_for_only_once(busy_between):
    clock, timer = busy_between(0, math.inf), latency.QuietTimer(b"a", 0.1, patience=2)
    for _ in range(3):
        assert timer([b"abc"]) == pytest.approx([0.51])
    assert 3 < clock.now < 4
