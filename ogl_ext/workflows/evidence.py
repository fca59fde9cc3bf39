"""What is measured of every candidate, and the selection score that follows from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.stats import rankdata

from ogl_ext.spaces import Architecture
from ogl_ext.training import Score, Scorer, capacity, seeded
from ogl_ext.workflows.job import Job

_CAPACITY_IMAGES = 4
# A briefly trained supernet can be mere noise, and must not then spoil the order.
_CAPACITY_VOTES = 6
_TIE_BREAK = 1e-6


class Evidence(NamedTuple):
    """What is known of a candidate before any trial. NaN where not finite or not measured."""

    accuracy: float
    loss: float
    capacity: float = math.nan


def gather(job: Job, scorer: Scorer, architecture: Architecture) -> Evidence:
    score = scorer.score(architecture)
    if job.settings.selection == "supernet":
        return Evidence(*score)
    (images,) = job.inputs.calibration(job.search_splits[0], _CAPACITY_IMAGES, 1)
    with seeded(job.settings.seed, "capacity"):
        network = job.space.network(job.space.live(architecture), job.task, job.network_size)
        return Evidence(*score, capacity(network.to(job.device), images))


def supernet_order(score: Score | Evidence) -> float:
    """Accuracy, with ties going to the lower loss; -inf if it is not finite."""
    if math.isnan(score.accuracy):
        return -math.inf
    return score.accuracy - _TIE_BREAK * score.loss / (1 + score.loss)


def selection_scores(selection: str, pool: Sequence[Evidence]) -> list[float]:
    """Higher is better. A combined score is a weighted mean of ranks within `pool`, up to 1."""
    if selection == "supernet":
        return list(map(supernet_order, pool))
    usable = [math.isfinite(sum(each)) for each in pool]
    kept = [each for each, finite in zip(pool, usable, strict=True) if finite]
    votes = _CAPACITY_VOTES * rankdata([each.capacity for each in kept])
    votes += rankdata([-each.loss for each in kept])
    scores = iter((votes / (_CAPACITY_VOTES + 1) / max(len(kept), 1)).tolist())
    return [next(scores) if finite else -math.inf for finite in usable]
