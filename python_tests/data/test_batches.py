from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad
from torchvision.transforms.v2 import functional as reference

from ogl_ext.data import Augmentation, TrainingBatches, evaluation_batches, load_data, loading
from ogl_ext.data.augmentation import DRAWS, random_box
from python_tests.data.samples import pictures, pixels_of, seeded, write_folders
from python_tests.torch_helpers import rng


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("set"), *pictures(45, 16, 16))


@pytest.fixture(scope="module")
def data(folder):
    return load_data(folder, flip=True)


def batches(data, size=8, seed=0, **options):
    options.setdefault("augmentation", replace(data.augmentation(), cutout=0.5))
    return TrainingBatches(data.train, size, seed=seed, **options)


def same(first, second):
    return all(torch.equal(ours, theirs) for ours, theirs in zip(first, second, strict=True))


def test_batches_are_channels_last_floats(data):
    for images, labels in (batches(data).batch(0), next(evaluation_batches(data.train, 8))):
        assert (images.shape, images.dtype) == ((8, 3, 16, 16), torch.float32)
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert 0 <= images.min() < images.max() <= 1
        assert labels.dtype == torch.int64


@pytest.mark.parametrize("resized_crops", [False, True])
def test_a_batch_depends_on_seed_and_step_alone(folder, resized_crops):
    data = load_data(folder, image_size=12, resized_crops=resized_crops)
    source = batches(data)
    unbroken = [source.batch(step) for step in range(10)]
    for step in (7, 8, 2, 9, 9, 0):
        assert same(source.batch(step), unbroken[step])
        assert same(batches(data).batch(step), unbroken[step])
    assert not same(batches(data, seed=1).batch(0), unbroken[0])


def test_streaming_changes_no_batch(folder, data, monkeypatch):
    monkeypatch.setattr(loading, "MAX_HELD_BYTES", 0)
    streamed = load_data(folder, flip=True)
    assert (streamed.train.pool.streamed, data.train.pool.streamed) == (True, False)
    ours, theirs = batches(streamed), batches(data)
    assert all(same(ours.batch(step), theirs.batch(step)) for step in range(8))
    np.testing.assert_array_equal(pixels_of(streamed.test), pixels_of(data.test))


def test_each_epoch_shows_each_image_once_in_a_new_order(data):
    source = batches(data, 10, augmentation=None)
    labels = dict(zip(map(bytes, pixels_of(data.train)), data.train.labels.tolist(), strict=True))
    epochs = [[], []]
    for step in range(2 * source.steps_per_epoch):
        for image, label in zip(*source.batch(step), strict=True):
            key = (image * 255).round().byte().permute(1, 2, 0).numpy().tobytes()
            assert labels[key] == label
            epochs[step // source.steps_per_epoch].append(key)
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(labels)
    assert epochs[0] != epochs[1]


def test_ranks_share_out_the_single_process_batch(data):
    shares = [batches(data, rank=rank, world_size=2).batch(5) for rank in range(2)]
    assert same(map(torch.cat, zip(*shares, strict=True)), batches(data).batch(5))


@seeded
@given(st.integers(1, 30), st.integers(1, 40), st.integers(1, 4), st.integers(-5, 5))
def test_no_batch_has_a_single_image(data, count, size, ranks, seed):
    split = data.train.subset(slice(count))
    source = TrainingBatches(split, size, seed=seed, rank=ranks - 1, world_size=ranks)
    images, _ = source.batch(source.steps_per_epoch - 1)
    assert len(images) == source.batch_size // ranks >= 2
    labels = [labels for _, labels in evaluation_batches(split, size)]
    assert torch.equal(torch.cat(labels), split.labels)
    assert min(map(len, labels)) >= min(2, count, size)


def augmented(augmentation, image, count=600):
    draws = torch.rand(count, DRAWS, generator=rng())
    rows = torch.zeros(count, dtype=torch.int64)
    fill = torch.tensor(augmentation.fill)
    return augmentation.apply(torch.from_numpy(image), rows, draws, fill), draws


def test_shift_and_flip_give_exactly_the_padded_crops():
    image = pictures(1, 8, 16)[0]
    padded = pad(torch.from_numpy(image[0]) / 255, (0, 0, 2, 2, 1, 1))
    crops = [padded[y : y + 8, x : x + 16] for y in range(3) for x in range(5)]
    for flip in (False, True):
        expected = crops + [crop.flip(1) for crop in crops] * flip
        results, _ = augmented(Augmentation(shift=1 / 8, flip=flip), image)
        assert {r.numpy().tobytes() for r in results} == {e.numpy().tobytes() for e in expected}


def test_cutout_blanks_half_a_side_with_the_mean():
    fill = (0.1, 0.2, 0.3)
    results, _ = augmented(Augmentation(cutout=0.5, fill=fill), np.zeros((1, 8, 12, 3), np.uint8))
    holes = (results == torch.tensor(fill)).all(dim=3)
    assert (results[~holes] == 0).all()
    assert set(holes.any(dim=2).sum(dim=1).tolist()) == {2, 3, 4}
    assert set(holes.any(dim=1).sum(dim=1).tolist()) == {3, 4, 5, 6}


def test_jitter_matches_torchvision():
    image = pictures(1)[0]
    results, draws = augmented(Augmentation(jitter=0.4), image, count=10)
    for result, amounts in zip(results, (2 * draws[:, 5:9] - 1) * 0.4, strict=True):
        brightness, contrast, saturation, hue = amounts.tolist()
        expected = torch.from_numpy(image[0]).permute(2, 0, 1) / 255
        expected = reference.adjust_brightness(expected, 1 + brightness)
        expected = reference.adjust_contrast(expected, 1 + contrast)
        expected = reference.adjust_saturation(expected, 1 + saturation)
        expected = reference.adjust_hue(expected, hue / 2)
        torch.testing.assert_close(result.permute(2, 0, 1), expected, atol=1e-3, rtol=0)


@seeded
@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 1000))
def test_random_boxes_lie_inside_with_imagenets_proportions(height, width, seed):
    draws = np.random.default_rng(seed).random(DRAWS, np.float32)
    left, top, right, bottom = random_box(draws, height, width)
    assert 0 <= left < right <= 1
    assert 0 <= top < bottom <= 1
    assert 0.7499 < (right - left) * width / ((bottom - top) * height) < 1.3334


def test_no_value_is_read_back_from_the_device(data):
    # A meta tensor has no values, so any read by the host would raise.
    augmentation = Augmentation(shift=0.2, flip=True, cutout=0.5, jitter=0.4)
    images, labels = batches(data, augmentation=augmentation, device="meta").batch(0)
    assert images.is_meta
    assert labels.is_meta
