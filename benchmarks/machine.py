"""Timing, memory, and the measured limits of the machine."""

import argparse
import ctypes
import resource
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from ogl_ext.kernels import native
from ogl_ext.kernels.bases import large_zeros

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def new_parser(doc: str) -> argparse.ArgumentParser:
    """With the options that say where a benchmark runs."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    return parser


def keep_freed_memory() -> None:
    """Otherwise glibc returns torch's large tensors to the system, and faults them in again."""
    for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(threshold, 2**31 - 1)


def now(device: str) -> float:
    """The time once the device has finished its work."""
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(call: Callable[[], object], device: str) -> float:
    """From the Python call until the device has finished."""
    start = now(device)
    call()
    return now(device) - start


def peak_bytes(device: str) -> int:
    if device != "cpu":
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Roofline(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def measure(cls, device: str) -> Roofline:
        """Read a buffer far larger than the caches, and multiply and add at the peak rate."""

        def best(call: Callable[[], object]) -> float:
            # Long enough for new threads to have spread over the cores.
            deadline, times = time.monotonic() + 1.5, []
            while time.monotonic() < deadline:
                times.append(seconds(call, device))
            return min(times)

        buffer = large_zeros(2**26 if device == "cpu" else 2**28, torch.device(device)).fill_(1)
        if device == "cpu":
            reading, rounds = best(lambda: native().read_floats(buffer)), 2_000_000
            rate = native().multiply_add(rounds) / best(lambda: native().multiply_add(rounds))
        else:
            reading, matrix = best(buffer.sum), buffer[: 4096**2].view(4096, 4096)
            rate = 2 * 4096**3 / best(lambda: matrix @ matrix)
        return cls(buffer.nbytes / reading, rate)

    def floor(self, floats_read: float, flops: float) -> float:
        return max(4 * floats_read / self.bytes_per_second, flops / self.flops_per_second)

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:.0f} GB/s, {self.flops_per_second / 1e9:.0f} GFLOP/s"
