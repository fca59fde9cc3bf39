import json
from collections import Counter

import pytest
import torch
from torch import nn

from ogl_ext import run_search
from ogl_ext.errors import InputError
from ogl_ext.samplers import Step
from ogl_ext.samplers.gdas import GdasSampler, gumbel
from ogl_ext.spaces import SPACES, Choice, Limits, Size, Task, get_space
from ogl_ext.spaces.choice_space import ChoiceSpace
from python_tests.torch_helpers import rng

CPU, CIFAR10 = torch.device("cpu"), Task(10, 3, 32, 32)


def step(index, loss=None, total=11, skipped=False):
    return Step(
        index=index,
        total=total,
        epoch=0,
        epochs=1,
        generator=rng(index),
        batch="training",
        valid_batch=lambda: "validation",
        loss=loss,
        average_=lambda tensors: None,
        skipped=torch.tensor(skipped),
    )


def with_random_logits(space):
    sampler = GdasSampler(space, CPU)
    sampler.logits.detach().normal_(generator=rng())
    return sampler


def ragged_space():
    def factory(task, size):
        rows = (("first", "ab"), ("second", "abcd"))
        return nn.Sequential(*(Choice(label, {n: nn.ReLU() for n in row}) for label, row in rows))

    return ChoiceSpace("ragged", factory)


def test_paths_follow_the_softmax_of_the_logits():
    sampler = with_random_logits(ragged_space())
    paths = [sampler.sample(step(index)).architecture for index in range(2000)]
    for decision, options in enumerate((2, 4)):
        counts = Counter(path[decision] for path in paths)
        shares = [counts[option] / len(paths) for option in sorted(counts)]
        wanted = sampler.logits[decision, :options].softmax(0).tolist()
        assert shares == pytest.approx(wanted, abs=0.035)


@pytest.mark.parametrize(("index", "temperature"), [(0, 10.0), (5, 5.05), (10, 0.1)])
def test_the_logit_step_is_straight_through_gumbel_and_adam(index, temperature):
    space = get_space("nb201")
    sampler, values = with_random_logits(space), torch.randn(6, 5, generator=rng(1))
    logits = sampler.logits.detach().clone().requires_grad_()
    soft = ((logits.log_softmax(1) + gumbel(logits.shape, rng(index))) / temperature).softmax(1)
    hard = nn.functional.one_hot(soft.argmax(1), 5)
    ((hard - soft.detach() + soft) * hard * values).sum().square().backward()
    torch.optim.Adam([logits], lr=3e-4, betas=(0.5, 0.999), weight_decay=1e-3).step()

    def loss(path, batch):
        assert batch == "validation"
        return (path.gates * values[range(6), space.encode(path.architecture)]).sum().square()

    sampler.after_update(step(index, loss))
    assert sampler.metrics()["temperature"] == pytest.approx(temperature)
    torch.testing.assert_close(sampler.logits.grad, logits.grad, rtol=1e-5, atol=1e-9)
    torch.testing.assert_close(sampler.logits, logits)


@pytest.mark.parametrize(("offset", "skipped"), [(torch.inf, False), (0.0, True)])
def test_a_bad_step_leaves_the_logits(offset, skipped):
    sampler = GdasSampler(get_space("nb201"), CPU)
    sampler.after_update(step(0, lambda path, _: path.gates.sum() + offset, skipped=skipped))
    assert not sampler.logits.any()


def test_the_logits_find_the_option_that_helps():
    def factory(task, size):
        flip = nn.Linear(2, 2, bias=False)
        flip.weight.data = -torch.eye(2)
        return nn.Sequential(nn.Flatten(), Choice("sign", {"flip": flip, "keep": nn.Identity()}))

    space, task, size = ChoiceSpace("signs", factory), Task(2, 2, 1, 1), Size(1, 1)
    sampler, supernet = GdasSampler(space, CPU, lr=0.05), space.supernet(task, size)

    def loss(path, batch):
        return nn.functional.cross_entropy(supernet(torch.eye(2), *path), torch.arange(2))

    for index in range(50):
        sampler.after_update(step(index, loss, total=50))
    assert sampler.candidates(9, Limits(space, task, size), rng()) == [(1,)]
    assert sampler.metrics()["entropy"] < 0.5


@pytest.mark.parametrize("name", SPACES)
def test_adding_a_constant_to_one_edges_logits_changes_nothing(name):
    space = get_space(name)
    sampler, limits = with_random_logits(space), Limits(space, CIFAR10, space.network_size)

    def outcome():
        paths = [sampler.sample(step(index)) for index in range(3)]
        rows = zip(sampler.logits.detach(), space.decisions, strict=True)
        derived = space.derive([row[: len(options)] for row, (_, options) in rows])
        return paths, sampler.candidates(1, limits, rng()), derived

    before = outcome()
    for edge in range(len(space.decisions)):
        sampler.logits.detach()[edge] += 50 * (-1) ** edge
        assert outcome() == before


def test_each_darts_node_keeps_its_two_likeliest_operations_but_never_none():
    space, logits = get_space("darts"), torch.zeros(28, 8)
    logits[2, 0] = 9  # edge 0-3: none
    logits[3, [4, 6]] = 3  # edge 1-3: two convolutions
    logits[4, 1] = 0.5  # edge 2-3: a pool
    assert space.derive(logits)[0].nodes[1] == (("dil_conv_3x3", 1), ("sep_conv_3x3", 1))


def test_over_a_limit_the_candidates_are_near_the_likeliest():
    space = get_space("darts")
    sampler, size = with_random_logits(space), space.network_size
    best = space.derive(sampler.logits.detach())
    limits = Limits(space, CIFAR10, size, max_params=space.cost(best, CIFAR10, size).params - 1)
    found = sampler.candidates(5, limits, rng())
    assert len(set(found)) == 5
    assert all(limits.allows(each) and space.distance(each[0], best[0]) <= 0.5 for each in found)


def test_bad_options_are_refused():
    with pytest.raises(InputError, match="--sampler-options"):
        GdasSampler(get_space("nb201"), CPU, last_temperature=0)


def test_a_whole_search(tmp_path, tiny_search):
    settings = tiny_search | {"sampler": "gdas", "method": "di", "channels": 4, "steps": 2}
    run_search(out=tmp_path / "run", quiet=True, **settings)
    architecture = json.loads((tmp_path / "run" / "result.json").read_text())["architecture"]
    assert len(architecture["normal"]) == 8
    assert "none" not in str(architecture)
    first = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])
    assert {"temperature", "entropy", "projector_rank"} <= set(first)
