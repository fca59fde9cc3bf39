"""Estimates with 95% intervals: means over seeds, and Kendall's tau-b over architectures."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

import numpy as np
from scipy.stats import kendalltau, t

CONFIDENCE = 0.95
_QUANTILE = (1 + CONFIDENCE) / 2
_RESAMPLES = 1000
# Resampling fewer architectures than this says nothing reliable about a difference.
_LEAST_FOR_DIFFERENCE = 10


class Estimate(NamedTuple):
    """`value` is NaN where it is undefined, and `interval` is None where the data gives none."""

    value: float
    interval: tuple[float, float] | None = None

    def __format__(self, form: str) -> str:
        """Such as `0.65 [0.58, 0.71]`, for the form `.2f`."""
        if math.isnan(self.value):
            return "undefined"
        value, *bounds = (format(number, form) for number in (self.value, *(self.interval or ())))
        return f"{value} [{', '.join(bounds)}]" if bounds else value


class Agreement(NamedTuple):
    """How well a score orders the architectures, and by how much it beats the baseline."""

    tau: Estimate
    gain: Estimate


def mean_estimate(values: Sequence[float]) -> Estimate:
    """The mean, with Student's t interval."""
    mean = fmean(values)
    if len(values) < 2 or math.isnan(mean):
        return Estimate(mean)
    margin = float(t.ppf(_QUANTILE, len(values) - 1)) * stdev(values) / math.sqrt(len(values))
    return Estimate(mean, (mean - margin, mean + margin))


def tau_b(first: Sequence[float] | np.ndarray, second: Sequence[float] | np.ndarray) -> float:
    """NaN if either side is constant."""
    if np.min(first) == np.max(first) or np.min(second) == np.max(second):
        return math.nan
    return float(kendalltau(first, second, method="asymptotic" if len(first) > 2 else "auto")[0])


def agreements(
    truth: Sequence[float], scores: Mapping[str, Sequence[float]], baseline: str
) -> dict[str, Agreement]:
    """Each score's tau-b with the truth. All scores share the bootstrap's resamples."""
    count, generator = len(truth), np.random.default_rng(0)
    true, columns = np.asarray(truth), np.asarray(list(scores.values()))
    draws = (generator.integers(count, size=count) for _ in range(_RESAMPLES))
    samples = np.array([[tau_b(true[rows], one) for one in columns[:, rows]] for rows in draws])
    resampled = dict(zip(scores, samples.T, strict=True))
    taus = {name: tau_b(truth, values) for name, values in scores.items()}
    result = {}
    for name, tau in taus.items():
        interval = None
        if not math.isnan(tau):
            bounds = (*_score_interval(tau, count), *(_percentiles(resampled[name]) or ()))
            interval = min(bounds), max(bounds)
        gains = _percentiles(resampled[name] - resampled[baseline])
        gain = Estimate(tau - taus[baseline], gains if count >= _LEAST_FOR_DIFFERENCE else None)
        result[name] = Agreement(Estimate(tau, interval), gain)
    return result


def _percentiles(samples: np.ndarray) -> tuple[float, float] | None:
    defined = samples[~np.isnan(samples)]
    if not len(defined):
        return None
    low, high = np.quantile(defined, [1 - _QUANTILE, _QUANTILE])
    return float(low), float(high)


def _score_interval(tau: float, count: int) -> tuple[float, float]:
    """The true values τ that lie near `tau`, if its variance is the null variance × (1 − τ²).

    The bootstrap alone would give [1, 1] for four architectures that happen to be in order.
    """
    null_variance = 2 * (2 * count + 5) / (9 * count * (count - 1))
    spread = NormalDist().inv_cdf(_QUANTILE) ** 2 * null_variance

    def upper(observed: float) -> float:
        # The continuity correction is half of what swapping one pair changes.
        value = min(observed + 2 / (count * (count - 1)), 1.0)
        return min((value + math.sqrt(spread * (1 + spread - value**2))) / (1 + spread), 1.0)

    return -upper(-tau), upper(tau)
