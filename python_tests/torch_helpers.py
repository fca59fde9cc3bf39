"""What tests of any package need of torch."""

import contextlib

import torch


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def random_batch(seed):
    """Eight gray 8×8 images in three classes."""
    return torch.randn(8, 1, 8, 8, generator=rng(seed)), torch.arange(8) % 3
