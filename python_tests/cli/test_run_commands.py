import json
import re
import signal
from pathlib import Path

import pytest

from ogl_ext.cli import JOBS, main
from ogl_ext.config.flags import dashed
from ogl_ext.config.settings import FLAGS
from ogl_ext.training import Trainer


@pytest.fixture
def settings_file(tiny_search, tmp_path):
    path = tmp_path / "settings.txt"
    path.write_text("\n".join(f"{name} = {value}" for name, value in tiny_search.items()))
    return str(path)


def settings_of(run):
    return json.loads((run / "config.json").read_text())["settings"]


def test_flags_override_the_file_and_retrain_reads_it_too(settings_file, tmp_path):
    first, second, shared = tmp_path / "a", tmp_path / "b", ["--settings", settings_file]
    assert main(["search", *shared, "--epochs", "1", "--no-retrain", "--out", str(first)]) == 0
    stored = settings_of(first)
    assert (stored["steps"], stored["channels"], stored["retrain"]) == (None, 2, False)
    assert main(["retrain", str(first), *shared, "--epochs", "1", "--out", str(second)]) == 0
    stored = settings_of(second)
    assert (stored["retrain_steps"], stored["retrain_channels"]) == (None, 4)


def test_a_config_repeats_its_run(finished_search, tmp_path):
    config = str(finished_search / "config.json")
    assert main(["search", "--settings", config, "--out", str(tmp_path)]) == 0
    name = "model.safetensors"
    assert (tmp_path / name).read_bytes() == (finished_search / name).read_bytes()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--method sgd", "--method 'sgd'"),
        ("--sampler best", "--sampler 'best'"),
        ("--method-options gamma=1", "no option 'gamma'"),
        ("--space nasnet", "--space 'nasnet'"),
        ("--data absent.npz", "absent.npz"),
        ("--device tpu", "--device 'tpu'"),
        ("--device cuda:99", "--device cuda:99"),
        ("--bf16", "--bf16"),
        ("--rank -1", "--rank"),
        ("--epochs many", "--epochs"),
        ("--max-madds 5", "--max-madds 5"),
        ("--cost absent_module:latency --max-cost 1", "absent_module"),
        ("--settings absent.toml", "absent.toml"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(settings_file, tmp_path, capsys, flags, named):
    out = tmp_path / "run"
    assert main(["search", "--settings", settings_file, "--out", str(out), *flags.split()]) == 2
    assert named in capsys.readouterr().err
    assert not out.exists()


def test_a_signal_sets_the_exit_status(settings_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "_record", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert main(["search", "--settings", settings_file, "--out", str(tmp_path / "a b")]) == 143
    assert "a b' --resume" in capsys.readouterr().err


def test_info(capsys):
    assert main(["info", "--json", "--device", "cpu"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert info["backend"] == ("cpu" if "cpu" in info["built"] else "torch")
    assert main(["info", "--device", "cpu"]) == 0
    assert info["reason"] in capsys.readouterr().out


def test_every_flag_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text(encoding="utf-8")
    assert [name for name in FLAGS if f"`{dashed(name)}`" not in page] == []


@pytest.mark.parametrize("job", JOBS)
def test_help_begins_with_a_few_common_flags(job, capsys):
    with pytest.raises(SystemExit):
        main([job, "--help"])
    _, common, *groups = re.split(
        r"^\w[\w ]+:\n", capsys.readouterr().out.partition("options:")[2], flags=re.M
    )
    assert "--data" in common
    assert len(re.findall(r"^  --", common, re.M)) <= 8
    assert len(groups) > 1
