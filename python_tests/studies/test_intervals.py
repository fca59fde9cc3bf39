import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ogl_ext.studies import intervals
from ogl_ext.studies.intervals import agreements, mean_estimate, tau_b


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([-math.inf, 0, 1])), min_size=2))
def test_tau_b_follows_its_definition_with_ties(points):
    signs = [
        [(a > b) - (a < b) for a, b in zip(first, second, strict=True)]
        for first, second in itertools.combinations(points, 2)
    ]
    x, y = np.array(signs).T
    scale = math.sqrt((x @ x) * (y @ y))
    expected = x @ y / scale if scale else math.nan
    assert tau_b(*zip(*points, strict=True)) == pytest.approx(expected, nan_ok=True)


def test_mean_has_students_interval():
    value, interval = mean_estimate([1, 2, 3, 4, 5])
    assert (value, *interval) == pytest.approx((3, 1.03676, 4.96324), abs=1e-5)
    assert mean_estimate([0.5]) == (0.5, None)


def test_a_handful_in_perfect_order_proves_nothing():
    found = agreements([1, 2, 3, 4], {"a": [1, 2, 3, 4], "flat": [7] * 4}, "flat")
    assert found["a"].tau.value == pytest.approx(1)
    assert found["a"].tau.interval[0] < 0
    assert found["a"].gain.interval is None
    assert math.isnan(found["flat"].tau.value)
    assert found["flat"].tau.interval is None


def test_tau_interval_covers_the_true_value_without_being_loose(monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 8)
    generator, correlation = np.random.default_rng(0), 0.7
    true_tau = 2 / math.pi * math.asin(correlation)
    bounds = []
    for _ in range(60):
        x, y = generator.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 50).T
        bounds.append(agreements(x, {"y": y}, "y")["y"].tau.interval)
    low, high = np.array(bounds).T
    assert np.mean((low < true_tau) & (true_tau < high)) >= 0.9
    assert np.mean(high - low) < 0.4


def test_gain_is_paired(monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 200)
    truth, noise = np.random.default_rng(0).normal(size=(2, 60))
    found = agreements(truth, {"better": 1.5 * truth + noise, "base": truth + noise}, "base")
    assert found["better"].tau.interval[0] < found["base"].tau.interval[1]
    assert found["better"].gain.interval[0] > 0
