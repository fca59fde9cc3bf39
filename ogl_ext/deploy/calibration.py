"""What a float model's tensors hold on real images, and the range of 256 levels that suits each."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from ogl_ext.deploy.graph_edits import readers
from ogl_ext.deploy.runtime import open_session

_BINS, _STEPS = 1024, 255
_SHARES = torch.linspace(1, 0.1, 19)  # of each end of a range, tried as the place to clip
_BATCH_PIXELS = 2**16  # every tensor of a batch is in memory at once


class Observed(NamedTuple):
    ranges: dict[str, tuple[float, float]]  # of every float tensor that the model computes
    means: dict[str, Tensor]  # of each convolution's input, over the images


def observe(model: onnx.ModelProto, images: Tensor) -> Observed:
    """ONNX Runtime's own calibration either clips nothing, or holds all tensors of all images."""
    graph, tensors = model.graph, _probe(model, images)
    ends: dict[str, tuple[float, float]] = {}
    sums: dict[str, Tensor] = {}
    convolved = {node.input[0] for node in graph.node if node.op_type == "Conv"}
    for name, values in tensors():
        least, most = map(float, values.aminmax())
        low, high = ends.get(name, (0.0, 0.0))
        ends[name] = min(low, least), max(high, most)
        if name in convolved:
            sums[name] = sums.get(name, 0) + values.sum(0)
    takers = readers(graph)
    for name, (low, high) in ends.items():
        floor, ceiling = _where_it_matters(takers[name], takers)
        ends[name] = max(low, floor), min(high, ceiling)
    counts = {name: torch.zeros(_BINS) for name in ends}
    for name, values in tensors():
        counts[name] += values.histc(_BINS, *ends[name])
    ranges = {name: _best_range(counts[name], *ends[name]) for name in ends}
    return Observed(ranges, {name: total / len(images) for name, total in sums.items()})


def _probe(model: onnx.ModelProto, images: Tensor) -> Callable[[], Iterator[tuple[str, Tensor]]]:
    """Each call goes through the images, and gives every float tensor of every batch."""
    probe, computed = (
        copy.deepcopy(model),
        {out for node in model.graph.node for out in node.output},
    )
    computed -= {one.name for one in model.graph.output}
    probe.graph.output.extend(
        one
        for one in model.graph.value_info
        if one.name in computed and one.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    )
    session = open_session(probe.SerializeToString(), torch.get_num_threads())
    source, names = model.graph.input[0].name, [one.name for one in probe.graph.output]

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for batch in images.split(max(1, _BATCH_PIXELS // images[0, 0].numel())):
            outputs = session.run(names, {source: batch.contiguous().numpy()})
            for name, values in zip(names, outputs, strict=True):
                # A mask for attention holds infinities, which no range covers.
                if values.size and np.isfinite(values.sum()):
                    yield name, torch.from_numpy(values)

    return tensors


def _where_it_matters(
    nodes: Sequence[onnx.NodeProto], takers: dict[str, list[onnx.NodeProto]]
) -> tuple[float, float]:
    """Beyond these bounds the activation that follows is flat, so levels there are wasted."""
    match sorted(nodes, key=lambda node: node.op_type):
        case [node] if node.op_type == "HardSwish":
            return -3, math.inf
        case [node] if node.op_type == "Sigmoid":
            return -8, 8
        case [product, gate] if (product.op_type, gate.op_type) == ("Mul", "Sigmoid"):
            if takers[gate.output[0]] == [product]:  # SiLU
                return -8, math.inf
    return -math.inf, math.inf


def _best_range(counts: Tensor, low: float, high: float) -> tuple[float, float]:
    """The range with the least error from clipping and rounding together."""
    values = low + (torch.arange(_BINS) + 0.5) * (high - low) / _BINS
    lows, highs = low * _SHARES[:, None], high * _SHARES[:, None]
    below = (lows - values).clamp(min=0) ** 2 @ counts
    above = (values - highs).clamp(min=0) ** 2 @ counts
    # Zero has a level of its own, and after a ReLU most values are zero.
    rounded = counts[values.abs() > (high - low) / _BINS].sum()
    rounding = ((highs.T - lows) / _STEPS) ** 2 / 12 * rounded
    row, column = divmod(int((below[:, None] + above + rounding).argmin()), len(_SHARES))
    return float(lows[row]), float(highs[column])
