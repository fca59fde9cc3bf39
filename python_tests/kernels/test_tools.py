"""The parts of the GPU check that need no GPU."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest

from ogl_ext.cli import main

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("code", "status", "text"),
    [
        ("print('61 µs')", "ok", "61 µs"),
        ("print('140 µs')", "MISSED", "140 µs"),
        ("raise SystemExit(3)", "FAILED", "exit status 3"),
        ("import time; time.sleep(60)", "FAILED", "out of time"),
    ],
)
def test_the_gpu_check_judges_a_stage(tmp_path, code, status, text):
    check = runpy.run_path(str(ROOT / "tools" / "gpu_check.py"))["run"].__globals__
    check["LOGS"] = tmp_path
    stage = check["Stage"]("timing", [sys.executable, "-S", "-c", code], 1, check["device_time"])
    outcome = check["run"](stage, 1 if "sleep" in code else 60, dict(os.environ))
    assert outcome[0] == status
    assert text in outcome[1]


@pytest.mark.parametrize(("compiled", "met"), [(1.1, True), (0.9, False)])
def test_a_retraining_step_must_meet_both_aims(tmp_path, compiled, met):
    check = runpy.run_path(str(ROOT / "tools" / "gpu_check.py"))["run"].__globals__
    check["LOGS"] = tmp_path
    seconds = {"stock": 2.5, "torch.compile, channels-last": compiled, "ogl_ext": 1}
    (tmp_path / "step.json").write_text(json.dumps({"seconds": {"retrain": seconds}}))
    verdict, text = check["step_ratios"]("")
    assert verdict == met
    assert text.startswith("2.5× stock, 2× wanted")


def test_info_reports_the_self_test(capsys):
    main(["info", "--device", "cpu"])
    assert "cpu: the native kernels passed their self-test" in capsys.readouterr().out
