from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ogl_ext.errors import InputError
from ogl_ext.samplers import SAMPLERS
from ogl_ext.spaces import Choice, Size, Task, get_space
from ogl_ext.spaces.choice_space import ChoiceSpace
from python_tests.torch_helpers import rng

CPU, TASK, SIZE = torch.device("cpu"), Task(3, 1, 8, 8), Size(3, 4)


def step(seed):
    return SimpleNamespace(generator=rng(seed))


@given(st.sampled_from(["darts", "nb201"]), st.integers(1, 6), st.integers(0, 999))
def test_the_path_is_the_largest_of_the_uniform_draws(name, draws, seed):
    space = get_space(name)
    sampler = SAMPLERS["tournament"](space, CPU, draws=draws)
    sampler.fit(TASK, SIZE)
    generator = step(seed).generator
    drawn = [space.sample(generator) for _ in range(draws)]
    madds = {each: space.cost(space.live(each), TASK, SIZE).madds for each in drawn}
    assert madds[sampler.sample(step(seed)).architecture] == max(madds.values())


def test_with_one_decision_every_option_gets_its_share():
    def factory(task, size):
        options = {f"k{k}": nn.Conv2d(task.channels, 3, k, padding=k // 2) for k in (1, 3, 5)}
        return nn.Sequential(
            Choice("k", options),
            Choice("fixed", {"only": nn.ReLU()}),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )

    sampler = SAMPLERS["tournament"](ChoiceSpace("one", factory), CPU)
    sampler.fit(TASK, SIZE)
    assert 70 < sum(sampler.sample(step(seed)).architecture == (0, 0) for seed in range(300)) < 130


def test_no_draws_are_refused():
    with pytest.raises(InputError, match="1 to 1000 draws, not 0"):
        SAMPLERS["tournament"](get_space("nb201"), CPU, draws=0)
