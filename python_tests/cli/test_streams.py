"""Standard output and error that are closed or full."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from ogl_ext import run_search
from ogl_ext.cli import main

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@contextmanager
def broken(kind):
    """Closing the file fails if anything is left in its buffer, as Python's exit would."""
    if kind == "absent":
        yield None
        return
    reader, writer = os.pipe() if kind == "closed" else (None, os.open("/dev/full", os.O_WRONLY))
    if reader is not None:
        os.close(reader)
    with os.fdopen(writer, "w") as stream:
        yield stream


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


@pytest.mark.parametrize("kind", ["closed", "full", "absent"])
@pytest.mark.parametrize("in_python", [False, True])
def test_a_search_goes_on(kind, in_python, tiny_search, tmp_path, monkeypatch):
    with broken(kind) as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        if in_python:
            run_search(out=tmp_path, **tiny_search)
        else:
            assert main(["search", *flags(tiny_search), "--out", str(tmp_path)]) == 0
            assert main(["search", "--steps", "0"]) == 2
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(("kind", "status"), [("closed", 0), ("absent", 0), ("full", 2)])
@pytest.mark.parametrize("command", ["predict", "describe", "describe --json", "info --json"])
def test_a_result_that_is_lost_on_a_full_disk_is_an_error(
    kind, status, command, finished_search, tiny_search, capsys, monkeypatch
):
    name, *rest = command.split()
    rest += {"predict": [finished_search, tiny_search["data"]], "describe": ["DARTS_V2"]}.get(
        name, []
    )
    with broken(kind) as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        assert main([name, *map(str, rest)]) == status
    assert ("standard output cannot be written" in capsys.readouterr().err) == bool(status)


def test_the_process_ends_cleanly():
    with broken("closed") as stream:
        command = [sys.executable, "-m", "ogl_ext", "--help"]
        done = subprocess.run(command, stdout=stream, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
