"""The build's options, and the parts of the GPU check that need no GPU."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from ogl_ext.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def build():
    pytest.importorskip("setuptools")
    return runpy.run_path(str(ROOT / "setup.py"))


def test_without_nvcc_the_build_records_why_cuda_is_absent(build, monkeypatch):
    monkeypatch.delenv("OGL_CUDA", raising=False)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert build["cuda_options"]() == [
        "-DOGL_CUDA_REQUIRED=0",
        "-DOGL_CUDA_ABSENT=nvcc was not found when it was built",
    ]


def test_architectures_follow_torchs_list_or_else_nvcc(build, tmp_path):
    assert build["cuda_architectures"]("6.1;Ampere 9.0+PTX") == "80-real;86-real;90"
    with pytest.raises(SystemExit, match="'sm_90'"):
        build["cuda_architectures"]("sm_90")
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho compute_60 compute_75 compute_100 compute_80 compute_86\n")
    nvcc.chmod(0o755)
    assert build["offered_architectures"](str(nvcc)) == "75-real;80-real;100"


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


def test_info_reports_the_self_test(capsys):
    main(["info", "--device", "cpu"])
    assert "cpu: the native kernels passed their self-test" in capsys.readouterr().out
