"""What a search says about the native layers."""

import pytest
from torch import nn

from ogl_ext import run_search
from ogl_ext.engine.signals import Interrupted
from ogl_ext.kernels import instruction_set, native
from ogl_ext.spaces import Choice
from ogl_ext.training import Trainer


def factory(task, size):
    options = {"plain": nn.Conv2d(4, 4, 3, padding=1), "grouped": nn.Conv2d(4, 4, 1, groups=2)}
    block = Choice("block", {name: nn.Sequential(layer) for name, layer in options.items()})
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, task.classes)
    return nn.Sequential(nn.Conv2d(task.channels, 4, 3), block, *head)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_plan_counts_what_matched(backend, tiny_search, tmp_path, capsys):
    own = {"space": f"{__name__}:factory", "backend": backend, "quiet": False, "retrain": False}
    run_search(out=tmp_path, **tiny_search | own)
    assert ("2 of the space's 3 convolutions" in "".join(capsys.readouterr())) == (
        backend == "auto"
    )


@pytest.mark.skipif(native().current_isa() == "baseline", reason="there is one instruction set")
def test_a_run_resumes_on_another_instruction_set(tiny_search, signal_at, tmp_path, capsys):
    signal_at(Trainer, "_step", 2)
    with instruction_set("baseline"), pytest.raises(Interrupted):
        run_search(out=tmp_path, **tiny_search)
    run_search(out=tmp_path, resume=True, **tiny_search | {"quiet": False})
    warning = f"began with instruction set baseline and continues with {native().current_isa()}"
    assert warning in " ".join(capsys.readouterr().err.split())
    assert (tmp_path / "result.json").exists()
