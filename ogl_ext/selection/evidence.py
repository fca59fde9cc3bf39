"""What is measured of every candidate before any trial."""

import math
from typing import NamedTuple

import torch

from ogl_ext.engine.setup import Setup
from ogl_ext.spaces import Architecture
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import Inputs, Scorer, capacity, seeded

_CAPACITY_IMAGES = 4
# A slice of this size already fits the training images, so a larger one gains nothing by its size.
_USABLE_PARAMS_AN_IMAGE = 100


class Evidence(NamedTuple):
    """NaN where not finite or not measured."""

    accuracy: float
    loss: float
    capacity: float = math.nan


def gather(
    setup: Setup, scorer: Scorer, with_capacity: bool, architecture: Architecture
) -> Evidence:
    """Capacity is that of the untrained network to be retrained, without its dead operations."""
    score = scorer.score(architecture)
    if not with_capacity:
        return Evidence(*score)
    if isinstance(setup.space, PretrainedSpace):
        # What a slice knows lies in its weights, which an untrained network does not show.
        usable = _USABLE_PARAMS_AN_IMAGE * len(setup.data.train)
        return Evidence(*score, min(setup.cost(architecture).params, usable))
    # For so few images, sending each network to a GPU would cost more than it saves.
    inputs = Inputs(setup.data, torch.device("cpu"))
    (images,) = inputs.calibration(setup.search_splits[0], _CAPACITY_IMAGES, 1)
    with seeded(setup.seed, "capacity"):
        network = setup.space.network(
            setup.space.live(architecture), setup.task, setup.network_size
        )
        return Evidence(*score, capacity(network, images))
