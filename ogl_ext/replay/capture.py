"""The one place that talks to torch's CUDA graphs. The tests put a stand-in for it on the CPU."""

import gc
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

Replay = Callable[[], None]
# Graphs stop being added once torch holds this share of the GPU's memory.
_MOST_MEMORY = 0.5


class ReplayError(RuntimeError):
    """A graph would not do, or did not do, what eager torch does."""


def is_available(device: torch.device) -> bool:
    return device.type == "cuda"


def has_room(device: torch.device) -> bool:
    total = torch.cuda.get_device_properties(device).total_memory
    return torch.cuda.memory_reserved(device) < _MOST_MEMORY * total


def new_pool() -> Any:
    """Graphs with one pool share memory: what one has freed, a later one may overwrite."""
    return torch.cuda.graph_pool_handle()


def record(work: Callable[[], None], device: torch.device, pool: Any = None) -> Replay:
    """Run the Python code of `work`, and keep its launches instead of making them."""
    before = _host_generators()
    replay = _captured(work, device, pool or new_pool())
    if _host_generators() != before:
        raise ReplayError("the network draws random numbers on the CPU")
    return replay


def _host_generators() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state()
    return random.getstate(), bytes(numpy[1]), numpy[2:], torch.get_rng_state().numpy().tobytes()


def _captured(work: Callable[[], None], device: torch.device, pool: Any) -> Replay:
    # `torch.cuda.graph` would also wait for the GPU and empty the cache, for each of 1,000 graphs.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_stream(device)), _undisturbed():
        # Threads that read images ahead may go on allocating pinned memory.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _recover(device, pool)
                raise
    return graph.replay


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured, and memory is reused only within a stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A wait for the GPU, or an old graph that is collected, would break the capture in CUDA."""
    collects, mode = gc.isenabled(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        gc.disable()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            if collects:
                gc.enable()


def _recover(device: torch.device, pool: Any) -> None:
    """After a broken capture, torch's allocator and generator may believe that it goes on."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(_stream(device).device_index, pool)
    empty = torch.cuda.CUDAGraph()
    empty.capture_begin(capture_error_mode="thread_local")
    empty.capture_end()
