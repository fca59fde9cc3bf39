"""Timing, and the measured limits of the machine."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from ogl_ext.kernels import native
from ogl_ext.kernels.bases import large_zeros


def seconds(call: Callable[[], object], device: str) -> float:
    """From the Python call until the device has finished."""
    wait = torch.cpu.synchronize if device == "cpu" else torch.cuda.synchronize
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def measure(cls, device: str) -> "Limits":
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
