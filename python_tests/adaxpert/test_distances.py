import numpy as np
import pytest
import scipy.linalg
import scipy.spatial.distance
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ogl_ext.adaxpert.distances import DISTANCES, Gaussian, jensen_shannon, wasserstein


def gaussian(mean, covariance):
    return Gaussian(*(torch.tensor(x, dtype=torch.float64) for x in (mean, covariance)))


def fitted(rows):
    return Gaussian.fit(torch.from_numpy(rows).split(7))


def draws(seed, count, size):
    random = np.random.default_rng(seed)
    return random.normal(size=(count, size)) @ random.normal(size=(size, size)) + random.random(
        size
    )


def test_the_fit_is_maximum_likelihood_even_far_from_the_origin():
    rows = draws(0, 50, 4) + 1e7
    mean, covariance = fitted(rows)
    np.testing.assert_allclose(mean, rows.mean(0))
    np.testing.assert_allclose(covariance, np.cov(rows.T, bias=True), atol=1e-7)


def test_wasserstein_of_independent_axes_has_a_closed_form():
    first, second = gaussian([0, 1], np.diag([1, 4])), gaussian([3, 1], np.diag([9, 0]))
    expected = 3**2 + (1 - 3) ** 2 + (2 - 0) ** 2
    assert wasserstein(first, second) == pytest.approx(expected)
    assert DISTANCES["wasserstein"](first, second) == pytest.approx(expected / (9 + 5 + 9))


def test_wasserstein_agrees_with_scipy():
    first, second = fitted(draws(1, 60, 8)), fitted(draws(2, 90, 8))
    a, b = first.covariance.numpy(), second.covariance.numpy()
    root = scipy.linalg.sqrtm(a)
    spread = np.trace(a + b - 2 * scipy.linalg.sqrtm(root @ b @ root))
    apart = float((first.mean - second.mean).square().sum())
    assert wasserstein(first, second) == pytest.approx(apart + spread, rel=1e-9)


def test_wasserstein_is_exact_with_fewer_samples_than_dimensions():
    old, new = draws(3, 5, 200), draws(4, 9, 200)
    a, b = ((rows - rows.mean(0)) / np.sqrt(len(rows)) for rows in (old, new))
    apart = np.square(old.mean(0) - new.mean(0)).sum()
    expected = apart + (a**2).sum() + (b**2).sum() - 2 * scipy.linalg.svdvals(a @ b.T).sum()
    assert wasserstein(fitted(old), fitted(new)) == pytest.approx(expected, rel=1e-6)
    assert wasserstein(fitted(old), fitted(old + 0.1)) == pytest.approx(200 * 0.1**2, rel=1e-6)


@pytest.mark.parametrize("shift", [0.1, 1.0, 3.0])
def test_jensen_shannon_agrees_with_scipy_on_a_grid(shift):
    parameters = ([0, 0], [[1, 0.5], [0.5, 1]]), ([shift, 0], [[1 + shift, 0.4], [0.4, 0.8]])
    grid = np.dstack(np.meshgrid(*[np.linspace(-14, 14, 300)] * 2))
    densities = [scipy.stats.multivariate_normal(*each).pdf(grid).ravel() for each in parameters]
    expected = scipy.spatial.distance.jensenshannon(*densities, base=2) ** 2
    found = jensen_shannon(*(gaussian(*each) for each in parameters), ridge=0)
    assert found == pytest.approx(expected, rel=0.04)


def test_jensen_shannon_at_its_two_ends():
    here = gaussian([0], [[1]])
    # For a small shift s of a standard Gaussian, it is s²/8 nats.
    near = jensen_shannon(here, gaussian([0.01], [[1]]), ridge=0)
    assert near == pytest.approx(0.01**2 / 8 / np.log(2), rel=0.04)
    assert jensen_shannon(here, gaussian([1e3], [[1]])) == pytest.approx(1)


@pytest.mark.parametrize("distance", DISTANCES.values())
def test_few_samples_do_not_saturate_a_distance(distance):
    rows = draws(5, 60, 3) @ np.random.default_rng(0).normal(size=(3, 100))
    rows += 0.01 * np.random.default_rng(1).normal(size=rows.shape)
    grown, moved = (distance(fitted(rows[:30]), fitted(each)) for each in (rows, rows + 1))
    assert 0 < grown < 0.2
    assert grown < moved


@pytest.mark.parametrize("distance", DISTANCES.values())
@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 12), st.integers(-9, 9))
def test_distances_are_bounded_symmetric_and_without_units(distance, seed, count, size, power):
    old, new = draws(seed, count, size), draws(seed + 1, count + 2, size)
    value = distance(fitted(old), fitted(new))
    assert 0 < value <= 1
    assert distance(fitted(old), fitted(old)) == pytest.approx(0, abs=1e-9)
    scaled = distance(fitted(new * 10.0**power), fitted(old * 10.0**power))
    assert scaled == pytest.approx(value, abs=0.02)
