"""A float ONNX model in int8, with as few layers left in float as keep its answers close."""

import copy
import json
import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import Tensor

from ogl_ext.data.workers import Progress
from ogl_ext.deploy.calibration import Observed, observe
from ogl_ext.deploy.export import quietly
from ogl_ext.deploy.graph_edits import LAYERS, compact, pool_globally
from ogl_ext.deploy.predictor import batch_size, onnx_predictor
from ogl_ext.deploy.weights import correct_biases, store_as_bytes
from ogl_ext.errors import InputError
from ogl_ext.runs.files import FORMAT_VERSION

_OPERATORS = [
    *LAYERS,
    *("Add", "Mul", "Relu", "Clip", "Sigmoid", "Concat", "Pad", "Slice"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
]
# The first layers suffer most from rounding, so these shares of the network are left in turn.
_FLOAT_SHARES = (0, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1)
# The mean probability that moves to other classes. It is about the share of answers that change,
# for better or worse, and is far less noisy than accuracy.
_MOST_DRIFT = 0.025


class Quantised(NamedTuple):
    content: bytes
    layers: int
    float_layers: int
    drift: float


def quantise(
    content: bytes, training: Tensor, validation: Tensor, progress: Progress | None = None
) -> Quantised:
    """Ranges come from `training` images, and `validation` images decide what stays in float."""
    model = onnx.load_from_string(content)
    nodes = model.graph.node
    layers = [index for index, node in enumerate(nodes) if node.op_type in LAYERS]
    if not layers:
        raise InputError("--int8: the model has no convolution or linear layer. Leave it out.")
    counts = sorted({round(share * (len(layers) - 1)) for share in _FLOAT_SHARES})
    if progress:
        progress("Quantising", 0, len(counts))
    pool_globally(model.graph)
    observed, expected = observe(model, training), _probabilities(content, validation)
    tried = []
    for count in counts:
        description = {"format_version": FORMAT_VERSION, "float_layers": count}
        floats = {node.name for node in nodes[: layers[count]]}
        try:
            candidate = _convert(model, observed, floats, json.dumps(description))
            found = _probabilities(candidate, validation)
        except OSError:
            raise
        except Exception as error:  # the quantiser raises many types on unusual graphs
            cause = " ".join(str(error.__cause__ or error).split())[:300]
            raise InputError(
                f"--int8: ONNX Runtime cannot quantise this network ({cause}). Leave out --int8."
            ) from error
        drift = (found - expected).abs().sum(1).mean() / 2
        tried.append(Quantised(candidate, len(layers), count, float(drift)))
        close = drift <= _MOST_DRIFT
        if progress:
            progress("Quantising", len(counts) if close else len(tried), len(counts))
        if close:
            break
    return min(tried, key=lambda one: one.drift)


def _probabilities(content: bytes, images: Tensor) -> Tensor:
    model = onnx_predictor(content, "--int8")
    batches = images.split(batch_size(model.preprocessing))
    return torch.cat([model.logits(batch) for batch in batches]).softmax(1)


def _convert(
    model: onnx.ModelProto, observed: Observed, floats: Collection[str], note: str
) -> bytes:
    """Unsigned activations, and signed weights with a scale for each output channel."""
    corrected = copy.deepcopy(model)
    correct_biases(corrected.graph, observed.means, floats)
    ranges = {
        name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
        for name, (low, high) in observed.ranges.items()
    }
    # The quantiser insists on calibrating, though the ranges are given.
    source = model.graph.input[0]
    shape = [axis.dim_value or 1 for axis in source.type.tensor_type.shape.dim]
    feeds = iter([{source.name: np.full(shape, value, np.float32)} for value in (0, 1)])
    with tempfile.TemporaryDirectory() as folder, quietly():
        path = Path(folder, "model.onnx")
        onnx.save(corrected, path)
        quantization.quantize_static(
            path,
            path,
            SimpleNamespace(get_next=partial(next, feeds, None)),
            op_types_to_quantize=_OPERATORS,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            nodes_to_exclude=list(floats),
            extra_options={
                "TensorQuantOverrides": ranges,
                # Logits in 256 levels would often tie.
                "OpTypesToExcludeOutputQuantization": ["Gemm"],
            },
        )
        result = onnx.load(path)
    _restore_float_inputs(result.graph, floats)
    store_as_bytes(result.graph, floats)
    compact(result.graph)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(result, metadata | {"quantisation": note})
    return result.SerializeToString()


def _restore_float_inputs(graph: onnx.GraphProto, floats: Collection[str]) -> None:
    """A float layer between rounded tensors would be quantised on loading, at the full range."""
    sources = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "QuantizeLinear"}
    originals = {
        node.output[0]: sources[node.input[0]]
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in sources
    }
    for node in graph.node:
        if node.name in floats:
            node.input[:] = [originals.get(name, name) for name in node.input]
