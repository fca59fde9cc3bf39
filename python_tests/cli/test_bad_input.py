"""Bad input ends in one line that names it."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from ogl_ext.cli import main
from ogl_ext.runs import read_json

COSTS = "def one(network, image):\n    return 1\n\ndef broken(network, image):\n    return 1 / 0\n"
SEARCH = "search --settings run/config.json --out new --no-retrain"


@pytest.fixture(autouse=True)
def folder(finished_search, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(finished_search, "run")
    Path("my costs").mkdir()
    Path("my costs", "price.py").write_text(COSTS)
    Path("truth.csv").write_text("architecture,accuracy\nDARTS_V1,90\nDARTS_V2,91\n")
    Path("run", "result.json").write_text("{}")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("adapt --start run --out new", "of the darts space, and one of the mobilenet"),
        ("adapt --out run", "Choose another --out.\n"),
        ("retrain run --space nb201", "of the darts space, and one of the nb201"),
        ("describe run/config.json", "holds no architecture"),
        ("describe 'my costs'", "has no architecture.json"),
        ("describe '{\"depths\": [1]}'", "a list of 1"),
        ("predict run gone.npz", "gone.npz: cannot be read"),
        ("predict 'my costs' a.png", "Give a run of"),
        ("ranking run --truth truth.csv --space nb201", "do not fit the supernet"),
        ("forgetting --methods di:every=1,000", "without separators"),
        ("search --out run --resume", "result.json: 'classes' is missing"),
        ("search --channels 1e11", "at most 1000000"),
        ("search --epoch 3", "unrecognized arguments: --epoch"),
        (f"{SEARCH} --max-cost 2 --cost gone.py:one", "no file gone.py"),
        (f"{SEARCH} --max-cost 2 --cost 'my costs/price.py:broken'", "price.py:5. ZeroDivision"),
    ],
)
def test_the_message_is_short_and_plain(command, message, capsys):
    try:
        status = main(shlex.split(command))
    except SystemExit as stop:
        status = stop.code
    printed = capsys.readouterr().err
    assert status == 2
    assert message in printed
    assert printed.count("\n") <= 2
    assert "{" not in printed


def test_a_cost_function_comes_from_a_file():
    assert main(shlex.split(f"{SEARCH} --max-cost 1,5 --cost 'my costs/price.py:one'")) == 0
    assert {entry["cost"] for entry in read_json("new/candidates.json")["candidates"]} == {1}
