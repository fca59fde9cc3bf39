import pytest

from ogl_ext.cli import JOBS, TOOLS, main


def test_no_arguments_lists_every_command(capsys):
    with pytest.raises(SystemExit) as stop:
        main([])
    assert stop.value.code == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in JOBS | TOOLS)


def test_unknown_command_is_bad_input(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["serach"])
    assert stop.value.code == 2
    assert "serach" in capsys.readouterr().err
