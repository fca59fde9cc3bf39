"""A cell in the terms of the native kernels.

A unit is an activation, one sliding window (a convolution, a depthwise and 1×1 pair, or a pool)
and an optional batch norm. The field order of the tuples is read by `csrc/bindings/cell_plan.cpp`.
"""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

NO_TENSOR = -1


class Kind(IntEnum):
    DENSE = 0
    FACTORIZED = 1
    DEPTHWISE = 2
    SEPARABLE = 3
    MAX_POOL = 4
    AVERAGE_POOL = 5
    # These three have no window and no norm.
    ACTIVATION = 6
    MEAN = 7  # over the whole map
    EXCITE = 8  # its input gates the channels of what the last MEAN read


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    HARD_SWISH = 2
    RELU6 = 3
    SILU = 4
    SIGMOID = 5
    HARD_SIGMOID = 6


class Norm(NamedTuple):
    weight: int
    bias: int
    running_mean: Tensor | None
    running_variance: Tensor | None
    batches_tracked: Tensor | None
    training: bool
    momentum: float | None
    epsilon: float


class Unit(NamedTuple):
    kind: Kind
    activation: Activation
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    round_up: bool = False  # the last window may hang over the far edge
    weights: tuple[int, ...] = ()
    norm: Norm | None = None
    bias: int = NO_TENSOR  # of the last convolution


class Path(NamedTuple):
    source: int
    scale: int
    zero_stride: int
    units: tuple[Unit, ...]


class Graph(NamedTuple):
    inputs: int
    nodes: tuple[tuple[Path, ...], ...]
    outputs: tuple[int, ...]
