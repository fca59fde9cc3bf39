import math
from itertools import pairwise

import pytest
import torch

from ogl_ext.adaxpert.controller import Controller
from ogl_ext.adaxpert.reinforce import Reinforce
from ogl_ext.adaxpert.settings import AdaptSettings
from ogl_ext.spaces import get_space
from ogl_ext.spaces.mobilenet import LARGEST, SMALLEST
from ogl_ext.training import seeded, seeded_generator


def new_controller(seed=0):
    with seeded(seed):
        return Controller()


def likeness(target):
    """A reward from 0 to 1, which only `target` earns in full."""

    def reward(architecture):
        points = 0
        for blocks, wanted in zip(architecture, target, strict=True):
            points += 3 * (len(blocks) == len(wanted))
            for block, other in zip(blocks, wanted, strict=False):
                points += (block.kernel == other.kernel) + (block.expansion == other.expansion)
        return points / sum(3 + 2 * len(blocks) for blocks in target)

    return lambda architectures: [reward(each) for each in architectures]


@pytest.mark.parametrize("seed", range(2))
def test_it_finds_the_best_architecture_of_a_synthetic_reward(seed):
    target = get_space("mobilenet").sample(seeded_generator(seed))
    policy = Reinforce(
        new_controller(seed), SMALLEST, 0.1, AdaptSettings(controller_batch=64), seed
    )
    for _ in range(100):
        policy.step(likeness(target))
    assert policy.proposals(1) == [target]


def test_the_previous_architecture_and_the_distance_steer_it():
    controller, options = new_controller(), AdaptSettings(controller_batch=32, controller_lr=0.002)
    goals = {(SMALLEST, 0.001): 2, (SMALLEST, 0.5): 4, (LARGEST, 0.001): 4}
    policies = [Reinforce(controller, *case, options, seed) for seed, case in enumerate(goals)]
    for _ in range(40):
        for policy, depth in zip(policies, goals.values(), strict=True):
            policy.step(lambda drawn, d=depth: [sum(len(s) == d for s in a) / 5 for a in drawn])
    for policy, depth in zip(policies, goals.values(), strict=True):
        assert [len(blocks) for blocks in policy.proposals(1)[0]] == [depth] * 5


def test_only_tokens_within_the_depth_count():
    controller = new_controller()
    for weight in controller.heads.parameters():
        torch.nn.init.zeros_(weight)
    drawn = controller(SMALLEST, 0.1, 50, seeded_generator(0))
    tokens = torch.tensor([5 + 2 * sum(map(len, each)) for each in drawn.architectures])
    assert len(set(drawn.architectures)) == 50
    torch.testing.assert_close(drawn.log_probability, -math.log(3) * tokens)
    torch.testing.assert_close(drawn.entropy, math.log(3) * tokens)


def test_the_entropy_bonus_widens_a_narrow_policy():
    controller = new_controller()
    for head in controller.heads:
        head.bias.data[0] = 3
    policy = Reinforce(controller, SMALLEST, 0.1, AdaptSettings(), 0)
    entropies = [policy.step(lambda drawn: [0.0] * len(drawn))["entropy"] for _ in range(10)]
    assert entropies[-1] > 1.5 * entropies[0]


def test_the_distance_embedding_does_not_saturate():
    embed = new_controller().embed_distance
    embeddings = [embed(float(distance)) for distance in torch.logspace(-4, 0, 30)]
    assert all((a - b).norm() > 0.05 for a, b in pairwise(embeddings))
    assert torch.equal(embed(0.0), embed(1e-4))
