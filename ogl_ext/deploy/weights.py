"""Rounding weights: to signed integers for int8 layers, and to bytes for those left in float."""

from collections.abc import Collection, Mapping

import onnx
import torch
from onnx import helper
from torch import Tensor
from torch.nn import functional

from ogl_ext.deploy.graph_edits import LAYERS, Constants, attributes, drop_unused

# What `reduce_range` gives. Without VNNI, x86 adds two products of a byte and a weight in 16 bits,
# and 2 × 255 × 64 still fits.
LARGEST_WEIGHT = 64
_LEAST_WEIGHTS, _LEAST_PER_CHANNEL = 1024, 16  # below these, bytes and their scales save little


def correct_biases(
    graph: onnx.GraphProto, means: Mapping[str, Tensor], floats: Collection[str]
) -> None:
    """Rounding a convolution's weights shifts its mean output. Its bias takes that back."""
    constants = Constants(graph)
    for node in filter(constants.is_convolution, graph.node):
        weight = constants[node.input[1]]
        if node.input[0] not in means or (node.name in floats and not _is_large(weight)):
            continue
        if node.name in floats:
            levels, step, low = _as_bytes(weight)
            rounded = levels * step + low
        else:
            step = weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30) / LARGEST_WEIGHT
            rounded = (weight / step).round() * step
        shift = _mean_output(node, means[node.input[0]], rounded - weight)
        constants.replace(node, 2, constants.bias(node) - shift)
    drop_unused(graph)


def store_as_bytes(graph: onnx.GraphProto, floats: Collection[str]) -> None:
    """Shrink the weights of float layers. A runtime turns them back once, as it loads the file.

    It would run a DequantizeLinear for every image, so plain arithmetic is used.
    """
    constants = Constants(graph)
    for node in [node for node in graph.node if node.name in floats and node.op_type in LAYERS]:
        if node.input[1] not in constants or not _is_large(weight := constants[node.input[1]]):
            continue
        levels, step, low = map(constants.add, _as_bytes(weight))
        cast, scaled, node.input[1] = (f"{levels}.{stage}" for stage in range(3))
        graph.node.insert(0, helper.make_node("Add", [scaled, low], [node.input[1]]))
        graph.node.insert(0, helper.make_node("Mul", [cast, step], [scaled]))
        graph.node.insert(0, helper.make_node("Cast", [levels], [cast], to=onnx.TensorProto.FLOAT))
    drop_unused(graph)


def _is_large(weight: Tensor) -> bool:
    return weight.numel() >= max(_LEAST_WEIGHTS, _LEAST_PER_CHANNEL * len(weight))


def _as_bytes(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Levels, and each output channel's step and lowest value."""
    inner = tuple(range(1, weight.dim()))
    low, high = weight.amin(inner, keepdim=True), weight.amax(inner, keepdim=True)
    step = (high - low).clamp(min=1e-30) / 255
    return ((weight - low) / step).round().to(torch.uint8), step, low


def _mean_output(node: onnx.NodeProto, mean_input: Tensor, weight: Tensor) -> Tensor:
    given = attributes(node)
    top, left, bottom, right = given.get("pads", (0, 0, 0, 0))
    return functional.conv2d(
        functional.pad(mean_input, (left, right, top, bottom)),
        weight,
        stride=given.get("strides", 1),
        dilation=given.get("dilations", 1),
        groups=given.get("group", 1),
    ).mean((1, 2))
