import copy
import itertools
import json
import re
import sys
from dataclasses import astuple
from pathlib import Path

import pytest
import torch
from torch import nn

from ogl_ext import run_search
from ogl_ext.cli import main
from ogl_ext.errors import InputError
from ogl_ext.spaces import Choice, Limits, Size, Task, get_space, parse_architecture
from ogl_ext.spaces.choice_space import ChoiceSpace
from ogl_ext.spaces.cost import measure
from python_tests.torch_helpers import rng

PAGE = (Path(__file__).parents[2] / "docs" / "own-space.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
TASK, SIZE = Task(5, 1, 9, 12), Size(2, 2)


@pytest.fixture
def space(tmp_path, monkeypatch):
    (tmp_path / "my_space.py").write_text(EXAMPLE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield get_space("my_space:factory")
    del sys.modules["my_space"]


def test_the_example_is_short_and_has_one_decision_per_label(space):
    assert len(EXAMPLE.splitlines()) < 40
    assert [label for label, _ in space.decisions] == ["early", "middle", "late"]
    assert get_space("my_space.py:factory").decisions == space.decisions


def test_the_stand_alone_network_is_the_supernets_path(space):
    text = '{"early": "conv_5x5", "middle": "skip", "late": "conv_3x3"}'
    _, architecture = parse_architecture(text, space)
    assert (space.to_text(architecture), space.skips(architecture)) == (text, 1)
    torch.manual_seed(0)
    supernet = space.supernet(TASK, SIZE)
    torch.manual_seed(0)
    network = space.network(architecture, TASK, SIZE)
    images, gates = torch.randn(3, 1, 9, 12), torch.ones(3, requires_grad=True) + 0
    assert supernet(images, architecture, gates).equal(network(images))
    assert len(copy.deepcopy(supernet).slots()) == 3 * 2 * 2
    assert len(network.slots()) == 2 * 2


def test_costs_and_limits(space):
    everything = list(itertools.product(range(4), repeat=3))
    for architecture in everything[::7]:
        network = space.network(architecture, TASK, SIZE)
        measured = measure(network, *astuple(TASK)[1:])
        assert space.cost(architecture, TASK, SIZE) == measured
    least = min(space.cost(architecture, TASK, SIZE).params for architecture in everything)
    with pytest.raises(InputError, match=f"is {least}"):
        Limits(space, TASK, SIZE, max_params=least - 1).check()
    limits = Limits(space, TASK, SIZE, max_params=least, max_skips=0)
    assert limits.sample(3, rng()) == [(2, 2, 2)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nasnet", "darts, nb201"),
        ("no_such_module:factory", "No module named 'no_such_module'"),
        ("my_space:missing", "no function 'missing'"),
        ("my_space:conv", "calling the factory.*TypeError"),
        ("my_space:block", r"my_space\.py:\d+"),
    ],
)
def test_a_bad_name_is_explained(space, name, message):
    with pytest.raises(InputError, match=message):
        get_space(name)


def test_a_bad_architecture_is_explained(space):
    with pytest.raises(InputError, match="'late' has no option 'big'"):
        space.from_json({"early": "skip", "middle": "skip", "late": "big"})
    with pytest.raises(InputError, match="one option for each"):
        space.from_json({"early": "skip"})


def either(label, first, second):
    return Choice(label, {"a": first, "b": second})


def tied_across_labels(layer):
    return nn.Sequential(either("x", layer, nn.ReLU()), either("y", layer, nn.ReLU()))


def relu(label="x"):
    return either(label, nn.ReLU(), nn.Tanh())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda task: None, "returned None"),
        (lambda task: nn.ReLU(), "no Choice"),
        (lambda task: Choice("x", [nn.ReLU(), nn.Tanh()]), "dictionary of modules"),
        (lambda task: either("y", relu(), nn.ReLU()), "holds another Choice"),
        (lambda task: tied_across_labels(nn.Linear(2, 2)), "'x' and 'y' share weights"),
        (lambda task: nn.Sequential(relu(), Choice("x", {"c": nn.ReLU()})), "different options"),
        (lambda task: relu(str(task.width)), "choices differ"),
        (lambda task: either("x", nn.ReLU(), nn.MaxPool2d(2)), "'x' must give one shape"),
        (lambda task: either("x", nn.ReLU(), nn.Linear(7, 7)), "running a 9×12 image failed"),
        (lambda task: relu(), r"logits of the shape \(1, 5\)"),
    ],
)
def test_a_bad_model_is_refused_before_training(build, message):
    with pytest.raises(InputError, match=message):
        ChoiceSpace("mine", lambda task, size: build(task)).supernet(TASK, SIZE)


@pytest.mark.parametrize(
    ("sampler", "method"), [("random", "ogl"), ("gdas", "di"), ("random", "nsas"), ("gdas", "wpl")]
)
def test_a_whole_search(space, tiny_search, capsys, sampler, method):
    settings = tiny_search | {"cells": 1, "retrain_cells": 2, "steps": 8, "space": space.name}
    run_search(out="run", quiet=True, sampler=sampler, method=method, **settings)
    result = json.loads(Path("run", "result.json").read_text())
    assert list(result["architecture"]) == ["early", "middle", "late"]
    assert main(["describe", "run"]) == 2
    assert main(["describe", "run", "--space", space.name, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["params"] == result["params"]


def test_a_narrow_strided_shortcut_never_gets_channels_last_input():
    def factory(task, size):
        options = {f"k{k}": nn.Conv2d(4, task.classes, k, 2, k // 2) for k in (1, 3)}
        return nn.Sequential(
            nn.Conv2d(task.channels, 4, 3),
            Choice("k", options),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )

    network = ChoiceSpace("shortcut", factory).supernet(Task(2, 3, 10, 10), SIZE)
    layouts = []
    for option in network.candidates():
        option.register_forward_hook(lambda _, x, __: layouts.append(x[0].is_contiguous()))
    images = torch.randn(8, 3, 10, 10).contiguous(memory_format=torch.channels_last)
    for option in (0, 1):
        network(images, (option,)).sum().backward()
    assert layouts == [True, False]
