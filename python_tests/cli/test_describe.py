import json

import pytest

from ogl_ext.cli import main

NB201 = "|nor_conv_3x3~0|+|nor_conv_3x3~0|nor_conv_3x3~1|+|skip_connect~0|nor_conv_3x3~1|nor_conv_1x1~2|"  # noqa: E501


@pytest.mark.parametrize(
    ("arguments", "params", "madds"),
    [
        ("DARTS_V2", 3_349_342, 528_359_040),
        ("DARTS_V2 --cells 20 --channels 36 --classes 100 --image-size 32", 3_401_272, 528_410_880),
        ("DARTS_V2 --classes 1000 --image-size 224x224", 4_718_752, 529_911_552),
        ("GDAS_V1 --channels 50 --classes 1000 --image-size 224", 5_345_075, 581_009_000),
        (NB201, 1_073_466, 153_272_960),
    ],
)
def test_json(capsys, arguments, params, madds):
    assert main(["describe", *arguments.split(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"params": params, "madds": madds}


def test_drawings(capsys, tmp_path):
    assert main(["describe", "DARTS_V2", "--svg", str(tmp_path / "cells.svg")]) == 0
    printed = capsys.readouterr().out
    assert "node 2 -- dil_conv_3x3 --+--> node 5" in printed
    assert "3,349,342" in printed
    assert "dil_conv_3x3</text>" in (tmp_path / "cells.svg").read_text()


def test_bad_input(capsys, tmp_path):
    assert main(["describe", NB201.replace("1x1", "7x7")]) == 2
    assert "'nor_conv_7x7'" in capsys.readouterr().err
    assert main(["describe", "DARTS_V2", "--svg", str(tmp_path / "no" / "cells.svg")]) == 2
    assert "--svg" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["describe", "DARTS_V2", "--cells", "0"])
    assert "--cells" in capsys.readouterr().err


def test_a_run_is_described_at_its_own_size(capsys, finished_search):
    result = json.loads((finished_search / "result.json").read_text())
    capsys.readouterr()
    assert main(["describe", str(finished_search), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {key: result[key] for key in ("params", "madds")}
