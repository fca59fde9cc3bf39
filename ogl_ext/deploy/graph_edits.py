"""Reading an ONNX graph, and changing it in ways that leave its answers as they are."""

from collections import defaultdict
from itertools import count
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

LAYERS = ("Conv", "Gemm", "MatMul")


class Constants:
    """A graph's weights. Nodes may share one, so a change always makes a new one."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._stored = {one.name: one for one in graph.initializer}
        taken = {*self._stored, *(name for node in graph.node for name in node.output)}
        self._names = (name for name in map("constant.{}".format, count()) if name not in taken)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Tensor:
        return torch.tensor(numpy_helper.to_array(self._stored[name]))

    def add(self, values: Tensor) -> str:
        name = next(self._names)
        self._stored[name] = numpy_helper.from_array(values.numpy(), name)
        self._graph.initializer.append(self._stored[name])
        return name

    def replace(self, node: onnx.NodeProto, place: int, values: Tensor) -> None:
        node.input[place : place + 1] = [self.add(values)]

    def is_convolution(self, node: onnx.NodeProto) -> bool:
        """Whether it is a 2-D convolution whose weights and bias are here."""
        fixed = node.op_type == "Conv" and all(name in self for name in node.input[1:])
        return fixed and len(self._stored[node.input[1]].dims) == 4

    def bias(self, convolution: onnx.NodeProto) -> Tensor:
        _, weight, *bias = convolution.input
        return self[bias[0]] if bias else torch.zeros(self._stored[weight].dims[0])


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def readers(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    """The nodes that take each tensor."""
    found = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            found[name].append(node)
    return found


def pool_globally(graph: onnx.GraphProto) -> None:
    """Torch writes a global pool as ReduceMean, which has no int8 kernel."""
    constants = Constants(graph)
    ranks = {one.name: len(one.type.tensor_type.shape.dim) for one in graph.value_info}
    for node in graph.node:
        if node.op_type != "ReduceMean" or not attributes(node).get("keepdims", 1):
            continue
        if ranks.get(node.input[0]) == 4 and node.input[-1] in constants:
            axes = constants[node.input[-1]] % 4
            if sorted(axes.tolist()) == [2, 3]:
                pool = helper.make_node("GlobalAveragePool", node.input[:1], node.output, node.name)
                node.CopyFrom(pool)
    drop_unused(graph)


def drop_unused(graph: onnx.GraphProto) -> None:
    """Constants that no node takes, of which ONNX Runtime would warn."""
    if not _has_inner_graphs(graph):
        unused = {one.name for one in graph.initializer} - readers(graph).keys()
        for entries in (graph.initializer, graph.value_info):
            for index in reversed(range(len(entries))):
                if entries[index].name in unused:
                    del entries[index]


def _has_inner_graphs(graph: onnx.GraphProto) -> bool:
    """Those use the outer graph's tensors by name."""
    return any(one.type == one.GRAPH for node in graph.node for one in node.attribute)


def compact(graph: onnx.GraphProto) -> None:
    """In a small int8 model, names and repeated constants weigh as much as the weights."""
    if _has_inner_graphs(graph):
        return
    numbers = count()
    names: dict[str, str] = defaultdict(lambda: f"t{next(numbers):x}")
    names.update({one.name: one.name for one in (*graph.input, *graph.output)} | {"": ""})
    distinct: dict[bytes, onnx.TensorProto] = {}
    for tensor in graph.initializer:
        plain = numpy_helper.from_array(numpy_helper.to_array(tensor))
        first = distinct.setdefault(plain.SerializeToString(), plain)
        first.name = names[tensor.name] = first.name or names[tensor.name]
    del graph.initializer[:], graph.value_info[:], graph.metadata_props[:]
    graph.initializer.extend(distinct.values())
    for node in graph.node:
        node.ClearField("name")
        for tensors in (node.input, node.output):
            tensors[:] = [names[name] for name in tensors]
