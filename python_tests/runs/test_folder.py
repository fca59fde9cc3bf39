import errno
import json
import math

import pytest

from ogl_ext.errors import InputError
from ogl_ext.runs import RunFolder, read_json, unused_path, write_json


def test_an_existing_run_is_never_overwritten(tmp_path):
    with RunFolder(tmp_path / "a/b") as run:
        run.write_json("config.json", {"seed": 3})
    with pytest.raises(InputError, match=r"already holds a run.*--resume"):
        RunFolder(run.path)
    with RunFolder(run.path, resume=True) as resumed:
        assert resumed.read_json("config.json") == {"format_version": 1, "seed": 3}


def test_a_folder_has_one_holder_at_a_time(tmp_path):
    with RunFolder(tmp_path) as run:
        run.write_json("config.json", {})
        for resume in (False, True):
            with pytest.raises(InputError, match="another process"):
                RunFolder(tmp_path, resume)


def test_the_lock_is_the_one_that_the_first_release_takes(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    with (tmp_path / ".lock").open("ab") as file:
        with RunFolder(tmp_path), pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(InputError, match="another process"):
            RunFolder(tmp_path)


def test_a_file_system_without_locks_gives_a_warning(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with pytest.warns(UserWarning, match="cannot be locked"):
        RunFolder(tmp_path).close()


def test_there_must_be_a_run_to_resume(tmp_path):
    with pytest.raises(InputError, match="no run to resume"):
        RunFolder(tmp_path / "typo", resume=True)
    assert not (tmp_path / "typo").exists()


def test_a_file_cannot_be_a_run_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file/run"):
        with pytest.raises(InputError, match="--out"):
            RunFolder(path)


def test_unused_paths_count_up(tmp_path):
    for expected in ("search", "search-2", "search-3"):
        assert unused_path(tmp_path / "search") == tmp_path / expected
        (tmp_path / expected).mkdir()


def test_json_is_strict_and_keeps_any_name(tmp_path):
    write_json(tmp_path / "a.json", {"loss": (math.inf, 1.5), "names": ["猫", "caf\udce9"]})
    content = json.loads((tmp_path / "a.json").read_text("utf-8"), parse_constant=pytest.fail)
    assert content == {"format_version": 1, "loss": [None, 1.5], "names": ["猫", "caf\udce9"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 2}', "Upgrade"),
        ('{"format_version": "x"}', "format_version is 'x'"),
        ('{"a": ', "not valid JSON"),
        ("[" * 10**5, "not valid JSON"),
        ("[]", "no JSON object"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_json_is_refused(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_json(tmp_path / "a.json")
