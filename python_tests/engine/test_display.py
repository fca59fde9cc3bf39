from ogl_ext.engine import display
from ogl_ext.engine.display import Display


def test_text_stays_text(capsys):
    Display().table("Plan", {"Data": "[red]cats[/blue] :smile: \x1b[2J"})
    assert capsys.readouterr().out == "Plan\n  Data  [red]cats[/blue] :smile: \\x1b[2J\n"


def test_plain_lines_give_the_time_left(capsys, monkeypatch):
    clock = iter([0, 1, 20, 100])
    with monkeypatch.context() as patch:
        patch.setattr(display, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
        with Display().progress("Supernet", 1000, start=500) as advance:
            advance(501, "loss 2.0")
            advance(502)
            advance(1000, "loss 1.0")
    assert capsys.readouterr().out.splitlines() == [
        "Supernet 502/1000  1:23:00 left  loss 2.0",
        "Supernet 1000/1000  took 1:40  loss 1.0",
    ]


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with Display().progress("Supernet", 4) as advance:
        advance(2)
    printed = capsys.readouterr().out
    assert "━" in printed
    assert "left" in printed
