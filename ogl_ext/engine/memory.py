"""Running out of memory is foreseen where possible, and reported with the flags to lower."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from ogl_ext.config.flags import dashed
from ogl_ext.engine.setup import Setup
from ogl_ext.errors import InputError
from ogl_ext.layers import set_backend
from ogl_ext.spaces import Architecture, Size
from ogl_ext.training import seeded

_SIZES = ("batch_size", "image_size", "channels", "cells")
_TO_LOWER = (*_SIZES, "retrain_batch_size", "retrain_channels", "retrain_cells")
# cuBLAS and cuDNN have errors of their own.
_GPU_SIGNS = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "_ALLOC_FAILED",
    "ALLOCATION_FAILED",
)
_SIGNS = ("can't allocate memory", "out of memory", "bad_alloc", "not enough memory", *_GPU_SIGNS)
# No network here keeps this many bytes per multiply-add, so smaller runs need no probe.
_BYTES_PER_MADD = 8
# The probe counts what stock layers keep. The native ones keep less.
_NATIVE_SHARE = 0.5
_PROBE_IMAGES = 2


class _OutOfMemoryError(InputError):
    """Its cause is the failed allocation."""


def _remedy(flags: Collection[str]) -> str:
    names = ", ".join(dashed(name) for name in _TO_LOWER if name in flags)
    return f"Start again with a lower value for one of: {names}."


@contextmanager
def naming_flags_when_out_of_memory(flags: Collection[str]) -> Iterator[None]:
    """`flags` are those that the command has. Of nested commands, the outermost one advises."""
    try:
        yield
    except (MemoryError, RuntimeError, _OutOfMemoryError) as error:
        cause = error.__cause__ if isinstance(error, _OutOfMemoryError) else error
        on_gpu = isinstance(cause, torch.OutOfMemoryError) or _has_any(cause, _GPU_SIGNS)
        if not (on_gpu or isinstance(cause, MemoryError) or _has_any(cause, _SIGNS)):
            raise
        advice = [f"Out of memory{' on the GPU' * on_gpu}."]
        if any(name in flags for name in _TO_LOWER):
            advice.append(_remedy(flags))
        if on_gpu:
            graphs = "--no-cuda-graphs, " * ("cuda_graphs" in flags)
            advice.append(f"You can try {graphs}--device cpu, or ending other programs on the GPU.")
        raise _OutOfMemoryError(" ".join(advice)) from cause


def _has_any(error: BaseException | None, signs: Collection[str]) -> bool:
    return any(sign in str(error) for sign in signs)


def check_memory(
    setup: Setup, in_supernet: Architecture | None, alone: Architecture | None
) -> None:
    """Refuse a CPU run whose activations cannot fit: Linux would kill it without a message."""
    if in_supernet is not None:
        _check(setup, in_supernet, setup.supernet_size, setup.settings.supernet.batch_size)
    if alone is not None:
        _check(setup, alone, setup.network_size, setup.settings.retraining.batch_size)


def _check(setup: Setup, architecture: Architecture, size: Size, batch_size: int) -> None:
    available = memory_limit()
    images = max(2, min(batch_size, len(setup.data.train)) // setup.group.size)
    if setup.device.type != "cpu" or available is None:
        return
    if (
        setup.space.cost(architecture, setup.task, size).madds * images * _BYTES_PER_MADD
        < available
    ):
        return
    share = 1.0 if setup.backend == "torch" else _NATIVE_SHARE
    needed = share * images * _activation_bytes(setup, architecture, size)
    if needed > available:
        raise InputError(
            f"Out of memory: {images} images through {size.cells} cells of {size.channels} "
            f"channels need about {needed / 1e9:.2g} GB, and there are {available / 1e9:.2g} GB. "
            + _remedy(_TO_LOWER)
        )


def memory_limit() -> int | None:
    """The machine's memory or the container's limit, in bytes; None if neither is known."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


def _activation_bytes(setup: Setup, architecture: Architecture, size: Size) -> float:
    """What the backward pass keeps for one image."""
    kept: dict[int, int] = {}

    def record(tensor: Tensor) -> Tensor:
        if not tensor.is_leaf:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        # An output that is saved with its own graph attached would never be freed.
        return tensor.detach()

    task = setup.task
    with seeded(0), torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        network = setup.space.network(architecture, task, size)
        set_backend(network, "torch")
        network(torch.zeros(_PROBE_IMAGES, task.channels, task.height, task.width))
    return sum(kept.values()) / _PROBE_IMAGES
