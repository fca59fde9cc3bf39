import numpy as np
import pytest

from ogl_ext import run_adapt

# New classes sort before the old ones, so that keeping the old indices takes work.
NAMES = ("pear", "quince", "apple", "fig")
TINY = {
    "device": "cpu",
    "channels": 1,
    "steps": 3,
    "batch_size": 16,
    "candidates": 6,
    "controller_batch": 2,
    "screen_images": 8,
    "finalists": 2,
    "retrain_channels": 2,
    "retrain_steps": 3,
}


def _write_classes(path, counts, names=NAMES, side=4):
    """Each class has its own brightness, and begins with the same images whatever its count."""
    images = [
        np.random.default_rng(label).integers(0, 40, (200, side, side))[:count] + 60 * label
        for label, count in enumerate(counts)
    ]
    labels = np.repeat(names[: len(counts)], counts)
    np.savez(path, images=np.concatenate(images).astype(np.uint8), labels=labels)
    return path


@pytest.fixture(scope="session")
def write_classes():
    return _write_classes


@pytest.fixture(scope="session")
def tiny():
    return TINY


@pytest.fixture(scope="session")
def first_call(tmp_path_factory):
    """A folder after one call on two classes. Tests share it, so they work on a copy."""
    root = tmp_path_factory.mktemp("adapt")
    data = _write_classes(root / "two.npz", (40, 40))
    run_adapt(data, out=root / "out", quiet=True, **TINY | {"retrain_steps": 30})
    return root / "out"
