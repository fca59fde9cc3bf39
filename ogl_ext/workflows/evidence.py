"""What is measured of every candidate, and the selection score that follows from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import iqr, rankdata

from ogl_ext.spaces import Architecture
from ogl_ext.training import Score, Scorer, capacity, seeded
from ogl_ext.workflows.job import Job

_CAPACITY_IMAGES = 4
_CAPACITY_VOTES = 6
# How far capacity's term spreads, relative to the loss's, and the cap on its exponent.
_CAPACITY_SPREAD, _LARGEST_EXPONENT = 1.5, 1 / 3
_LEAST_LOSS = 1e-12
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
    return Evidence(*score, measure_capacity(job, architecture))


def measure_capacity(job: Job, architecture: Architecture) -> float:
    """Of the untrained network that would be retrained, without its dead operations."""
    (images,) = job.inputs.calibration(job.search_splits[0], _CAPACITY_IMAGES, 1)
    with seeded(job.settings.seed, "capacity"):
        network = job.space.network(job.space.live(architecture), job.task, job.network_size)
        return capacity(network.to(job.device), images)


def supernet_order(score: Score | Evidence) -> float:
    """Accuracy, with ties going to the lower loss; -inf if it is not finite."""
    if math.isnan(score.accuracy):
        return -math.inf
    return score.accuracy - _TIE_BREAK * score.loss / (1 + score.loss)


def selection_scores(selection: str, pool: Sequence[Evidence]) -> list[float]:
    """Higher is better; -inf if not finite. Scores can be compared only within one `pool`."""
    if selection == "supernet":
        return list(map(supernet_order, pool))
    usable = np.isfinite([sum(each) for each in pool])
    scores = np.full(len(pool), -math.inf)
    if usable.any():
        _, losses, capacities = np.array(pool)[usable].T
        scores[usable] = _SCORES[selection](losses, capacities)
    return scores.tolist()


def _corrected_loss(losses: np.ndarray, capacities: np.ndarray) -> np.ndarray:
    """log(capacity^p / loss): large networks gain more from full training than a supernet shows.

    Since p is capped, size cannot make up for a loss that is clearly worse.
    """
    fit, size = -np.log(losses.clip(min=_LEAST_LOSS)), np.log1p(capacities)
    wanted = _CAPACITY_SPREAD * iqr(fit) / iqr(size) if iqr(fit) and iqr(size) else math.inf
    return fit + min(wanted, _LARGEST_EXPONENT) * size


def _mean_rank(losses: np.ndarray, capacities: np.ndarray) -> np.ndarray:
    """Up to 1, and mostly capacity's: for a supernet that may be mere noise."""
    votes = _CAPACITY_VOTES * rankdata(capacities) + rankdata(-losses)
    return votes / (_CAPACITY_VOTES + 1) / len(votes)


_SCORES = {"loss": _corrected_loss, "combined": _mean_rank}
