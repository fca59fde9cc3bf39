"""One image's time in ONNX Runtime, on one thread of this machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from pathlib import Path
from time import perf_counter

import numpy as np

from ogl_ext.deploy.runtime import open_session, require_packages

_LEAST_ROUNDS = 8
_TURN_SECONDS, _LEAST_RUNS = 0.002, 2
# Other programs only ever add time, so the quiet turns are the true ones.
_QUANTILE = 0.1
_SECONDS, _GLANCE_SECONDS = 0.25, 0.02
_BUSY = 1.2  # times the yardstick's least time


def latency_ms(model: Path | bytes, seconds: float = _SECONDS) -> float:
    """Milliseconds for one image, once warm. `model` is an ONNX file or its content."""
    return latencies_ms([model], seconds)[0]


def latencies_ms(models: Sequence[Path | bytes], seconds_each: float = _SECONDS) -> list[float]:
    """As `latency_ms`, for models that take short turns, so that a busy spell slows all alike.

    All of them are in memory at once. A slow model takes longer than `seconds_each`.
    """
    require_packages("Measuring latency", "onnxruntime")
    runs = [_one_image(model) for model in models]
    rounds: list[list[float]] = []
    end = perf_counter() + seconds_each * len(runs)
    while len(rounds) < _LEAST_ROUNDS or perf_counter() < end:
        rounds.append([_turn(run) for run in runs])
    return (1000 * np.quantile(rounds, _QUANTILE, axis=0)).tolist()


@dataclass
class QuietTimer:
    """Times models beside a yardstick, and again while that shows the machine to be busy.

    On a shared machine, a neighbour can slow everything for seconds, which outlasts one timing.
    """

    yardstick: bytes
    least_ms: float = inf
    patience: float = 15.0  # seconds, for all timings together
    counted_ms: list[float] = field(default_factory=list)  # the yardstick's, in each answer

    def glance(self) -> None:
        """Glances that lie far apart find the yardstick's time on the quiet machine."""
        self.least_ms = min(self.least_ms, latency_ms(self.yardstick, _GLANCE_SECONDS))

    def __call__(self, models: Sequence[bytes], seconds_each: float = _SECONDS) -> list[float]:
        """Once patience runs out, the quietest attempt counts."""
        attempts = []
        while True:
            start = perf_counter()
            attempts.append(latencies_ms([self.yardstick, *models], seconds_each))
            self.least_ms = min(self.least_ms, attempts[-1][0])
            if attempts[-1][0] <= _BUSY * self.least_ms or self.patience <= 0:
                yardstick_ms, *times = min(attempts)
                self.counted_ms.append(yardstick_ms)
                return times
            self.patience -= perf_counter() - start


def _one_image(model: Path | bytes) -> Callable[[], object]:
    session, generator = open_session(model, threads=1), np.random.default_rng(0)
    inputs = {
        one.name: generator.random([n if isinstance(n, int) else 1 for n in one.shape], np.float32)
        for one in session.get_inputs()
    }
    return partial(session.run, None, inputs)


def _turn(run: Callable[[], object]) -> float:
    """The median seconds of a few runs."""
    run()  # refills the caches after another model's turn
    marks = [perf_counter()]
    while len(marks) <= _LEAST_RUNS or marks[-1] - marks[0] < _TURN_SECONDS:
        run()
        marks.append(perf_counter())
    return float(np.quantile(np.diff(marks), 0.5, method="lower"))
