"""Latency before training: timing an architecture, and a sum that stands in for timing all."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from statistics import median
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import nnls
from torch import nn

from ogl_ext.data import Preprocessing
from ogl_ext.deploy.export import OPSET, onnx_bytes
from ogl_ext.deploy.latency import QuietTimer
from ogl_ext.deploy.model_file import Classifier
from ogl_ext.layers import set_backend
from ogl_ext.spaces import Architecture, Size, Space, Task
from ogl_ext.spaces.limits import simplest
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.spaces.pretrained.space import Piece, build_piece
from ogl_ext.training import seeded, seeded_generator

# Whole networks that are timed. Fewer do when each piece has been timed alone.
_PROBES, _PROBES_WITH_PIECES = 20, 8
_SECONDS_A_PIECE, _SECONDS_A_PROBE = 0.02, 0.1
_PIECES_AT_ONCE = 16
_PERCENT_BEFORE_PIECES = 25


def quick_onnx(module: nn.Module, shape: Sequence[int]) -> bytes:
    """For timing only. Tracing takes a fraction of a second, and a real export several."""
    set_backend(module.eval(), "torch")
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            image = torch.zeros(1, *shape)
            torch.onnx.export(module, (image,), file, opset_version=OPSET, dynamo=False)  # type: ignore[arg-type]
    except Exception:  # the tracer knows fewer operations, and torch means to drop it
        return onnx_bytes(module, shape)
    return file.getvalue()


def architecture_onnx(space: Space, architecture: Architecture, task: Task, size: Size) -> bytes:
    """An untrained model, which takes as long as the trained one will."""
    shape = task.channels, task.height, task.width
    with seeded(0):
        model = Classifier(space.network(architecture, task, size), (), Preprocessing(*shape))
        model.mean += 0.5  # or ONNX Runtime would drop the normalisation
        model.std *= 0.25
        return quick_onnx(model, shape)


@dataclass(frozen=True)
class LatencyEstimate:
    """The smallest architecture's measured time, plus a weighted sum of what another one adds."""

    space: Space
    task: Task
    size: Size
    smallest_ms: float
    weights: dict[str, float]
    piece_ms: dict[str, float]  # in a pretrained space

    @classmethod
    def measure(cls, space: Space, task: Task, size: Size, advance: Callable[[int], None]) -> Self:
        """`advance` is given the percentage that is done."""
        blank = cls(space, task, size, 0.0, {}, {})
        probes, models = blank._probes(), [architecture_onnx(space, blank.smallest, task, size)]
        timer = QuietTimer(models[0])
        timer.glance()
        exported = _PERCENT_BEFORE_PIECES if isinstance(space, PretrainedSpace) else 95
        for each in probes[1:]:
            models.append(architecture_onnx(space, each, task, size))
            timer.glance()
            advance(exported * len(models) // len(probes))
        if isinstance(space, PretrainedSpace):
            blank = replace(blank, piece_ms=_time_pieces(space, task, timer, advance))
        times = np.array(timer(models, _SECONDS_A_PROBE))
        advance(100)
        rows = list(map(blank._added, probes))
        names = sorted({name for row in rows for name in row})
        # Dividing by the times makes the errors relative.
        table = np.array([[row.get(name, 0) for name in names] for row in rows]) / times[:, None]
        scales = np.abs(table).max(axis=0).clip(min=1e-12)
        weights = nnls(table / scales, 1 - times[0] / times)[0] / scales
        return replace(
            blank,
            smallest_ms=float(times[0]),
            weights=dict(zip(names, weights.tolist(), strict=True)),
        )

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("smallest_ms", "weights", "piece_ms")}

    def __call__(self, architecture: Architecture) -> float:
        added = self._added(architecture).items()
        rise = sum(self.weights.get(name, 0) * amount for name, amount in added)
        return self.smallest_ms + max(rise, 0)

    def timed(self, architecture: Architecture) -> float:
        """The least of this timing and the earlier ones, since other programs only add time."""
        (ms,) = self._timer([architecture_onnx(self.space, architecture, self.task, self.size)])
        self._least_ms[architecture] = min(ms, self._least_ms.get(architecture, ms))
        return self._least_ms[architecture]

    def slowdown(self) -> float:
        """How many times slower the machine ran during `timed` than during `measure`."""
        return median(self._timer.counted_ms or [self.smallest_ms]) / self.smallest_ms

    @cached_property
    def _least_ms(self) -> dict[Architecture, float]:
        return {}

    @cached_property
    def _timer(self) -> QuietTimer:
        yardstick = architecture_onnx(self.space, self.smallest, self.task, self.size)
        return QuietTimer(yardstick, self.smallest_ms)

    @cached_property
    def smallest(self) -> Architecture:
        return simplest(self.space, self.task, self.size)

    @cached_property
    def _of_smallest(self) -> dict[str, float]:
        return self._features(self.smallest)

    def _added(self, architecture: Architecture) -> dict[str, float]:
        own, least = self._features(architecture), self._of_smallest
        return {name: own.get(name, 0) - least.get(name, 0) for name in own | least}

    def _features(self, architecture: Any) -> dict[str, float]:
        space = self.space
        if isinstance(space, PretrainedSpace):
            # A piece's weights stay in the cache while it is timed alone, and not in a network.
            alone = sum(self.piece_ms[_key(each)] for each in space.pieces(architecture))
            return {
                "pieces": alone,
                "params": space.cost(architecture, self.task, self.size).params,
            }
        taken = zip(space.decisions, space.encode(architecture), strict=True)
        counts = Counter(f"option {decision.options[index]}" for decision, index in taken)
        return {**space.cost(architecture, self.task, self.size)._asdict(), **counts}

    def _probes(self) -> list[Architecture]:
        """The smallest, and others from near it to anywhere in the space."""
        space, generator = self.space, seeded_generator(0, "latency probes")
        count = _PROBES_WITH_PIECES if isinstance(space, PretrainedSpace) else _PROBES
        probes = [self.smallest]
        for number in range(1, count):
            least, drawn = space.encode(self.smallest), space.encode(space.sample(generator))
            changed = (torch.rand(len(least), generator=generator) < 2 * number / count).tolist()
            mixed = [new if c else old for old, new, c in zip(least, drawn, changed, strict=True)]
            probes.append(space.decode(mixed))
        return list(dict.fromkeys(probes))


def _key(piece: Piece) -> str:
    return " ".join(map(str, piece))


def _time_pieces(
    space: PretrainedSpace, task: Task, timer: QuietTimer, advance: Callable[[int], None]
) -> dict[str, float]:
    pieces, times = space.every_piece(), list[float]()
    for batch in batched(pieces, _PIECES_AT_ONCE, strict=False):
        with seeded(0):
            models = [quick_onnx(*build_piece(space.model, task, each)) for each in batch]
        times += timer(models, _SECONDS_A_PIECE)
        advance(_PERCENT_BEFORE_PIECES + 70 * len(times) // len(pieces))
    return dict(zip(map(_key, pieces), times, strict=True))
