"""Random layers and cells, and their comparison with the same modules run by torch in float64."""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from torch import nn

from ogl_ext.kernels import native
from ogl_ext.layers import Branch, Cell, Chain, Zero

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
ACTIVATIONS = nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.Sigmoid, nn.Hardsigmoid
ISAS = st.sampled_from(native().supported_isas())
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")


def is_native(output):
    return output.grad_fn.name() == "_NativeCellBackward"


def assert_near(actual, expected, tolerance=2e-4):
    if expected is None:
        assert actual is None
        return
    scale = max(1.0, expected.abs().max().item())
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale)


def compare(module, *inputs, whole=True):
    """Checks output, gradients and statistics."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in [*layer.parameters(), layer.running_mean]:
                if tensor is not None:
                    nn.init.normal_(tensor)
    twin = copy.deepcopy(module).double()
    exact_inputs = [x.double().requires_grad_() for x in inputs]
    inputs = [x.clone().requires_grad_() for x in inputs]
    output, exact = module(*inputs), twin(*exact_inputs)
    assert is_native(output) == whole
    assert_near(output, exact)
    upstream = torch.randn_like(output)
    output.backward(upstream)
    if exact.requires_grad:
        exact.backward(upstream.double())
    ours, theirs = [*inputs, *module.parameters()], [*exact_inputs, *twin.parameters()]
    for tensor, expected in zip(ours, theirs, strict=True):
        assert_near(tensor.grad, expected.grad)
    for tensor, expected in zip(module.buffers(), twin.buffers(), strict=True):
        assert_near(tensor, expected)


def conv(inputs, outputs, kernel, stride=1, dilation=1, groups=1, padded=True, bias=False):
    padding = dilation * (kernel // 2) * padded
    return nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias=bias)


def separable(channels, kernel=3, stride=1):
    depthwise = conv(channels, channels, kernel, stride, groups=channels)
    return Chain(nn.ReLU(), depthwise, conv(channels, channels, 1), nn.BatchNorm2d(channels))


@st.composite
def units(draw, channels):
    """A unit's layers, its output channels, and the smallest side that it takes."""
    kind = draw(st.sampled_from(["dense", "depthwise", "separable", "max", "average"]))
    stride, dilation = draw(st.integers(1, 2)), draw(st.integers(1, 2))
    padded = draw(st.integers(0, 3)) > 0
    outputs = draw(st.integers(1, 43)) if kind in ("dense", "separable") else channels
    bias = draw(st.booleans())
    if kind == "dense":
        kernel = draw(st.sampled_from([1, 2, 3, 5]))
        layers = [
            conv(channels, outputs, kernel, stride, dilation, 1, padded and kernel != 2, bias)
        ]
    elif kind in ("depthwise", "separable"):
        kernel = draw(st.sampled_from([3, 5, 7]))
        layers = [conv(channels, channels, kernel, stride, dilation, channels, padded, bias)]
        layers += [conv(channels, outputs, 1, bias=draw(st.booleans()))] * (kind == "separable")
    else:
        kernel, dilation = draw(st.integers(2, 3)), 1
        options = {"padding": int(padded), "ceil_mode": not padded and draw(st.booleans())}
        if kind == "max":
            layers = [nn.MaxPool2d(kernel, stride, **options)]
        else:
            layers = [nn.AvgPool2d(kernel, stride, count_include_pad=False, **options)]
    layers = draw(st.sampled_from([[], *([kind()] for kind in ACTIVATIONS)])) + layers
    if draw(st.integers(0, 3)):
        momentum = draw(st.sampled_from([0.1, None]))
        affine, track = draw(st.booleans()), draw(st.booleans())
        layers.append(nn.BatchNorm2d(outputs, 1e-3, momentum, affine, track))
    return layers, outputs, 1 if padded and kernel != 2 else (kernel - 1) * dilation + 1


class Wired(Cell):
    """Nodes of (source, operation, shape of a learned scale or None)."""

    def __init__(self, nodes, outputs):
        super().__init__()
        self.nodes, self.outputs = nodes, outputs
        self.operations = nn.ModuleList(operation for node in nodes for _, operation, _ in node)
        shapes = [shape for node in nodes for _, _, shape in node if shape is not None]
        self.scales = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, *inputs):
        scales = iter(self.scales)
        nodes = [
            [Branch(source, op, None if shape is None else next(scales)) for source, op, shape in n]
            for n in self.nodes
        ]
        return self.run(inputs, nodes, self.outputs)


@st.composite
def cells(draw, channels):
    """A cell of two inputs, each a batch of three."""
    shared = separable(channels, 5)
    builders = [
        nn.Identity,
        nn.Identity,
        Zero,
        lambda: shared,
        lambda: Chain(*separable(channels), *separable(channels)),
        lambda: Chain(conv(channels, channels, 3), nn.BatchNorm2d(channels, affine=False)),
        lambda: Chain(nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    ]
    nodes = []
    for state in range(2, draw(st.integers(3, 7))):
        node = []
        for _ in range(draw(st.integers(1, 3))):
            operation = draw(st.sampled_from(builders))()
            shape = draw(st.sampled_from([None, None, (), (3, 1, 1, 1)]))
            shape = None if isinstance(operation, Zero) else shape
            node.append((draw(st.integers(0, state - 1)), operation, shape))
        nodes.append(node)
    outputs = draw(st.lists(st.integers(0, len(nodes) + 1), min_size=1, max_size=4))
    # Batch norm would magnify the rounding in a node that is all zero.
    for node in nodes:
        if all(isinstance(operation, Zero) for _, operation, _ in node):
            node.append((0, nn.Identity(), None))
    return Wired(nodes, outputs)
