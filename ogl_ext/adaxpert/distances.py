"""Distances between two sets of images, through Gaussians fitted to a model's features."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ogl_ext.training import seeded_generator

_DRAWS = 8192


class Gaussian(NamedTuple):
    """In float64, on the CPU. The covariance may be singular."""

    mean: Tensor
    covariance: Tensor

    @classmethod
    def fit(cls, batches: Iterable[Tensor]) -> Self:
        """The maximum-likelihood fit to the rows of all batches, in one pass."""
        count, mean, scatter = 0, torch.zeros(()).double(), torch.zeros(()).double()
        for batch in batches:
            rows = batch.detach().to("cpu", torch.float64)
            # Merging centred batches keeps a large mean from cancelling the variance.
            centre, share = rows.mean(0), len(rows) / (count + len(rows))
            centred, shift = rows - centre, centre - mean
            scatter = scatter + centred.T @ centred + count * share * shift.outer(shift)
            count, mean = count + len(rows), mean + share * shift
        return cls(mean, scatter / count)


def wasserstein(first: Gaussian, second: Gaussian) -> float:
    """The squared 2-Wasserstein distance, which is the paper's Equation 1."""
    # tr (A^½ B A^½)^½ is the sum of the singular values of A^½ B^½, which needs no full rank.
    shared = torch.linalg.svdvals(_factor(first.covariance).T @ _factor(second.covariance)).sum()
    return max(0.0, _random_pairing(first, second) - 2 * float(shared))


def scaled_wasserstein(first: Gaussian, second: Gaussian) -> float:
    """The cost of the best pairing as a share of a random pairing's: in [0, 1], without units."""
    worst = _random_pairing(first, second)
    return wasserstein(first, second) / worst if worst else 0.0


def jensen_shannon(first: Gaussian, second: Gaussian, ridge: float = 0.01) -> float:
    """The divergence in bits, so in [0, 1]. It has no closed form, and comes from seeded draws.

    Singular Gaussians that differ at all are a whole bit apart. So both get `ridge` times their
    mean total variance added in every direction.
    """
    variance = float(first.covariance.trace() + second.covariance.trace()) / 2
    if variance == 0:
        return float(not torch.equal(first.mean, second.mean))
    padding = ridge * variance * torch.eye(len(first.mean), dtype=torch.float64)
    # In the coordinates found here, the first is standard and the second has independent axes.
    whiten = torch.linalg.cholesky(first.covariance + padding).inverse()
    variances, axes = torch.linalg.eigh(whiten @ (second.covariance + padding) @ whiten.T)
    centre, spread = axes.T @ whiten @ (second.mean - first.mean), variances.sqrt()
    generator = seeded_generator(0, "jensen-shannon")
    noise = torch.randn(_DRAWS, len(centre), generator=generator, dtype=torch.float64)
    information = 0.0
    for points in (noise, centre + spread * noise):
        log_odds = ((points - centre) / spread).square().sub(points.square()).sum(1) / 2
        chance = torch.sigmoid(log_odds + spread.log().sum())
        # The divergence is what a point tells of which Gaussian it came from.
        doubt = torch.special.entr(chance) + torch.special.entr(1 - chance)
        information += (1 - float(doubt.mean()) / math.log(2)) / 2
    return max(0.0, information)


# The values of `--distance`. Each lies in [0, 1].
DISTANCES: dict[str, Callable[[Gaussian, Gaussian], float]] = {
    "wasserstein": scaled_wasserstein,
    "js": jensen_shannon,
}


def _factor(covariance: Tensor) -> Tensor:
    """F with F Fᵀ = covariance."""
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt()


def _random_pairing(first: Gaussian, second: Gaussian) -> float:
    """The mean squared distance between independent draws."""
    apart = (first.mean - second.mean).square().sum()
    return float(apart + first.covariance.trace() + second.covariance.trace())
