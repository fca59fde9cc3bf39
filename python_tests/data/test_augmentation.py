"""Reflected borders, warps, and epochs that even out the classes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ogl_ext.data import Augmentation, Split
from ogl_ext.data.augmentation import DRAWS
from ogl_ext.data.batches import epoch_order
from python_tests.torch_helpers import rng

SIDES = st.integers(4, 20)


def augmented(image, draws, **options):
    pixels, rows = torch.as_tensor(image)[None], torch.zeros(len(draws), dtype=torch.long)
    return 255 * Augmentation(**options).apply(pixels, rows, draws, torch.zeros(1))


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def uniform(seed, count=8):
    return torch.rand(count, DRAWS, generator=rng(seed))


@given(SIDES, SIDES, st.floats(0, 0.5), st.integers(0, 99))
def test_a_reflected_shift_is_a_crop_of_the_mirrored_image(height, width, shift, seed):
    image, (down, across) = noise(height, width, seed), (round(shift * n) for n in (height, width))
    padded = np.pad(image, [(down, down), (across, across), (0, 0)], "symmetric")
    crops = np.lib.stride_tricks.sliding_window_view(padded, image.shape)
    for moved in augmented(image, uniform(seed), shift=shift, reflect=True).round().numpy():
        assert (crops == moved).all(axis=(3, 4, 5)).any()


@given(SIDES, SIDES, st.floats(0, 1), st.floats(0, 180), st.integers(0, 99))
def test_a_bright_background_stays_bright(height, width, zoom, turn, seed):
    white = np.full((height, width, 3), 255, np.uint8)
    options = {"shift": 0.25, "flip": True, "zoom": zoom, "turn": turn}
    assert augmented(white, uniform(seed), reflect=True, **options).min() > 254.9
    assert augmented(white, uniform(seed, 64), **options).min() < 250


def test_a_turn_keeps_lengths_in_an_oblong_image():
    image, draws = noise(6, 10), torch.full((1, DRAWS), 0.5)
    draws[:, 11] = 1
    turned = augmented(image, draws, turn=90)[0, :, 2:8]
    np.testing.assert_allclose(turned, np.rot90(image[:, 2:8]), atol=1e-3)


@pytest.mark.parametrize(("draw", "slope"), [(0.0, 2), (0.5, 4), (1.0, 8)])
def test_zoom_reaches_its_factor_in_both_directions(draw, slope):
    ramp = np.tile(4 * np.arange(32, dtype=np.uint8)[None, :, None], (8, 1, 1))
    draws = torch.full((1, DRAWS), 0.5)
    draws[:, 9:11] = draw
    steps = augmented(ramp, draws, zoom=1)[0, 4, 12:20, 0].diff()
    np.testing.assert_allclose(steps, slope, atol=1e-3)


def test_a_warp_mirrors_only_if_asked():
    image, draws = noise(6, 10), torch.full((1, DRAWS), 0.5)
    draws[:, 2] = 0
    np.testing.assert_allclose(augmented(image, draws, zoom=1)[0], image, atol=1e-3)
    mirrored = augmented(image, draws, zoom=1, flip=True)[0]
    np.testing.assert_allclose(mirrored, image[:, ::-1], atol=1e-3)


@given(st.lists(st.integers(1, 300), min_size=2, max_size=6), st.floats(0, 1), st.integers(0, 99))
def test_an_epoch_gives_each_class_and_image_its_share(sizes, balance, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    split = Split(SimpleNamespace(labels=labels), np.arange(len(labels)))
    order = epoch_order(split, balance, np.random.default_rng(seed))
    shares = np.array(sizes) ** (1.0 - balance)
    wanted = len(labels) * shares / shares.sum()
    assert np.abs(np.bincount(labels[order], minlength=len(sizes)) - wanted).max() <= 1 + 1e-6
    shown = np.bincount(order, minlength=len(labels))
    assert np.abs(shown - (wanted / sizes)[labels]).max() <= 1 + 1e-6


def test_even_classes_show_each_image_once_and_mixed():
    labels = np.repeat(np.arange(3), 50)
    split = Split(SimpleNamespace(labels=labels), np.arange(150))
    order = epoch_order(split, 0.5, np.random.default_rng(0))
    assert sorted(order) == list(range(150))
    assert set(labels[order[:20]]) == {0, 1, 2}
