"""Small data sets in every stored form, and the check that two were read alike."""

import contextlib
import gzip
import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

from ogl_ext.data import Preprocessing, evaluation_batches, load_data, read_inputs
from ogl_ext.errors import InputError

seeded = settings(max_examples=60, suppress_health_check=list(HealthCheck))


def pictures(count=18, height=8, width=10, channels=3, classes=3, seed=0):
    shape = (count, height, width, channels)
    images = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    return images, np.arange(count) % classes


def save_png(picture, stem):
    picture.save(f"{stem}.png")


def write_folders(root, images, labels, names="012", save=save_png):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        save(Image.fromarray(image.squeeze()), root / names[label] / str(index))
    return root


def write_npz(folder, name="data.npz", **arrays):
    np.savez(folder / name, **arrays)
    return folder / name


def write_idx(path, array):
    code = {"|u1": 0x08, ">i4": 0x0C, ">f4": 0x0D}[array.dtype.str]
    content = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_idx_pair(folder, prefix, images, labels, suffix=""):
    write_idx(folder / f"{prefix}-images-idx3-ubyte{suffix}", images[..., 0])
    write_idx(folder / f"{prefix}-labels-idx1-ubyte{suffix}", labels.astype(np.uint8))


def pixels_of(split):
    """N×H×W×C bytes, as the network is given them."""
    images = torch.cat([images for images, _ in evaluation_batches(split, 7)])
    return (images * 255).round().byte().permute(0, 2, 3, 1).numpy()


def assert_holds(split, images, labels):
    """The split is exactly these labelled images, in any order."""
    found = zip(pixels_of(split), split.labels.tolist(), strict=True)
    wanted = zip(images, labels.tolist(), strict=True)
    assert pixels_of(split).shape == images.shape
    assert sorted((i.tobytes(), n) for i, n in found) == sorted((i.tobytes(), n) for i, n in wanted)


def everything(data):
    return data.train + data.valid + data.test


def assert_alike(data, clean):
    for name in ("train", "valid", "test"):
        ours, theirs = getattr(data, name), getattr(clean, name)
        np.testing.assert_array_equal(pixels_of(ours), pixels_of(theirs))
        assert ours.labels.tolist() == theirs.labels.tolist()
    assert (data.mean, data.std, data.samples) == (clean.mean, clean.std, clean.samples)


def remarks(data):
    """The notes, less those that any clean data set gets."""
    return " ".join(n for n in data.notes if not n.startswith(("Images held", "Images are not")))


def assert_predict_sees_the_same(data, *paths):
    preprocessing = Preprocessing.from_json(json.loads(json.dumps(data.preprocessing.to_json())))
    inputs = sorted(image.tobytes() for _, image in read_inputs(paths, preprocessing))
    assert inputs == sorted(image.tobytes() for image in pixels_of(everything(data)))


def assert_refused(cause, *sources, **options):
    with pytest.raises(InputError, match=cause):
        load_data(*sources, **options)


def assert_usable_or_refused(source):
    """Reading gives sound splits or an InputError. Any other exception fails the test."""
    data = None
    with contextlib.suppress(InputError):
        data = load_data(source)
    if data is not None:
        assert set(data.train.labels.tolist()) == set(range(len(data.classes)))
        assert np.isfinite(data.mean).all()
        assert min(data.std) > 0
        for split in (data.train, data.valid, data.test):
            assert pixels_of(split).shape == (len(split), data.height, data.width, data.channels)
