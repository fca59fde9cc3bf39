"""The native layers against the same modules run by torch in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ogl_ext.kernels import instruction_set, native
from ogl_ext.layers import Branch, Cell, Chain, FactorizedReduce, Zero, release_memory, set_backend

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
ISAS = st.sampled_from(native().supported_isas())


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


def conv(inputs, outputs, kernel, stride=1, dilation=1, groups=1, padded=True):
    padding = dilation * (kernel // 2) * padded
    return nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias=False)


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
    if kind == "dense":
        kernel = draw(st.sampled_from([1, 2, 3, 5]))
        layers = [conv(channels, outputs, kernel, stride, dilation, padded=padded and kernel != 2)]
    elif kind in ("depthwise", "separable"):
        kernel = draw(st.sampled_from([3, 5, 7]))
        layers = [conv(channels, channels, kernel, stride, dilation, channels, padded)]
        layers += [conv(channels, outputs, 1)] * (kind == "separable")
    else:
        kernel, dilation = draw(st.integers(2, 3)), 1
        options = {"padding": int(padded), "ceil_mode": not padded and draw(st.booleans())}
        if kind == "max":
            layers = [nn.MaxPool2d(kernel, stride, **options)]
        else:
            layers = [nn.AvgPool2d(kernel, stride, count_include_pad=False, **options)]
    layers = draw(st.sampled_from([[], [nn.ReLU()], [nn.Hardswish()]])) + layers
    if draw(st.integers(0, 3)):
        momentum = draw(st.sampled_from([0.1, None]))
        affine, track = draw(st.booleans()), draw(st.booleans())
        layers.append(nn.BatchNorm2d(outputs, 1e-3, momentum, affine, track))
    return layers, outputs, 1 if padded and kernel != 2 else (kernel - 1) * dilation + 1


@settings(SEEDED, max_examples=300)
@given(st.data(), st.integers(1, 43), ISAS, st.integers(1, 3), st.booleans(), st.booleans())
def test_any_unit_matches_float64(data, channels, isa, threads, training, channels_last):
    torch.manual_seed(channels)
    layers, _, smallest = data.draw(units(channels))
    height, width = (data.draw(st.integers(smallest, 35)) for _ in range(2))
    module = Chain(*layers).train(training)
    if channels_last:
        module.to(memory_format=torch.channels_last)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with instruction_set(isa):
            compare(module, 2 * torch.randn(5, channels, height, width))
    finally:
        torch.set_num_threads(before)


@SEEDED
@given(st.integers(1, 20), st.integers(2, 20), st.integers(1, 20), st.integers(1, 80), ISAS)
def test_factorized_reduce_matches_float64(inputs, outputs, height, width, isa):
    torch.manual_seed(inputs)
    module = FactorizedReduce(inputs, outputs)
    module.norm.eps = 1e-2  # a few rectified values can have next to no variance
    with instruction_set(isa):
        compare(module, torch.randn(6, inputs, height, width))


@pytest.mark.parametrize("channels", [2, 4])
def test_torch_runs_factorized_reduce_on_narrow_channels_last_input(channels):
    torch.manual_seed(0)
    module = FactorizedReduce(channels, channels)
    set_backend(module, "torch")
    x = torch.randn(8, channels, 8, 8).contiguous(memory_format=torch.channels_last)
    compare(module, x, whole=False)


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


@SEEDED
@given(st.data(), st.sampled_from([3, 8, 12]), ISAS)
def test_any_cell_matches_float64(data, channels, isa):
    torch.manual_seed(channels)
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
    for state in range(2, data.draw(st.integers(3, 7))):
        node = []
        for _ in range(data.draw(st.integers(1, 3))):
            operation = data.draw(st.sampled_from(builders))()
            shape = data.draw(st.sampled_from([None, None, (), (3, 1, 1, 1)]))
            shape = None if isinstance(operation, Zero) else shape
            node.append((data.draw(st.integers(0, state - 1)), operation, shape))
        nodes.append(node)
    outputs = data.draw(st.lists(st.integers(0, len(nodes) + 1), min_size=1, max_size=4))
    # Batch norm would magnify the rounding in a node that is all zero.
    for node in nodes:
        if all(isinstance(operation, Zero) for _, operation, _ in node):
            node.append((0, nn.Identity(), None))
    with instruction_set(isa):
        compare(Wired(nodes, outputs), *torch.randn(2, 3, channels, 5, 7))


def test_an_absent_node_is_zero_and_has_the_strided_shape():
    cell = Wired([[(0, Zero(2), None)], [(0, separable(4, stride=2), None)]], [1, 2])
    compare(cell, torch.randn(2, 4, 7, 9))


def test_max_pooling_breaks_ties_as_torch_does():
    compare(Chain(nn.MaxPool2d(3, 1, 1)), torch.randint(2, (2, 9, 6, 6)).float())


def test_statistics_survive_a_large_mean():
    torch.manual_seed(0)
    module = Chain(nn.AvgPool2d(2), nn.BatchNorm2d(3, momentum=1.0))
    x = torch.randn(8, 3, 64, 64) + 3000
    module(x)
    expected = nn.functional.avg_pool2d(x.double(), 2).var((0, 2, 3))
    assert_near(module[1].running_var, expected)


@pytest.mark.parametrize("layer", [nn.MaxPool2d(3, 1, 1), conv(4, 4, 3), conv(4, 4, 3, groups=4)])
def test_nan_is_not_swallowed(layer):
    x = torch.randn(2, 4, 6, 6)
    x[1, 2, 3, 3] = torch.nan
    module = Chain(nn.ReLU(), layer)
    assert torch.equal(module(x).isnan(), layer(x.relu()).isnan())


@pytest.mark.parametrize(
    "layer",
    [
        nn.Tanh(),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.Conv2d(4, 4, 3, padding="same", bias=False),
        nn.Conv2d(4, 4, (1, 3), padding=(0, 1), bias=False),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", bias=False),
        conv(4, 4, 3, groups=2),
        conv(4, 4, 9),
        nn.AvgPool2d(3, 1, 1),
        nn.MaxPool2d(5, 1, 2),
    ],
)
def test_other_layers_run_on_torch_between_native_ones(layer):
    torch.manual_seed(0)
    chain = Chain(*separable(4), layer, *separable(4))
    compare(chain, torch.randn(3, 4, 9, 9))
    cell = Wired([[(0, chain.zero_grad() or chain, None), (0, nn.Identity(), None)]], [1])
    compare(cell, torch.randn(3, 4, 9, 9), whole=False)


def test_torch_runs_when_asked_or_observed():
    module, x = separable(4), torch.randn(2, 4, 6, 6)
    assert is_native(module(x))
    with torch.autocast("cpu"):
        assert module(x).dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        module(x)
    assert counter.get_total_flops() == 2 * x.numel() * (9 + 4)
    seen = []
    hook = module[2].register_forward_hook(lambda *_: seen.append(1))
    module(x)
    assert seen == [1]
    hook.remove()
    set_backend(module, "torch")
    assert not is_native(module(x))


def test_a_retained_graph_gives_the_same_gradient_and_counts_one_batch():
    module, x = separable(4), torch.randn(2, 4, 6, 6, requires_grad=True)
    loss = module(x).sin().sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)[0]
    assert torch.equal(torch.autograd.grad(loss, x)[0], first)
    assert module[3].num_batches_tracked == 1
    recomputed = checkpoint(module, x, use_reentrant=False).sin().sum()
    assert torch.equal(torch.autograd.grad(recomputed, x)[0], first)


def test_a_second_derivative_names_the_remedy():
    x = torch.randn(2, 4, 6, 6, requires_grad=True)
    with pytest.raises(RuntimeError, match="set_backend"):
        torch.autograd.grad(separable(4)(x).sum(), x, create_graph=True)


def test_changing_an_output_in_place_is_refused_only_if_backward_reads_it():
    x = torch.randn(2, 4, 6, 6)
    compare(Chain(*separable(4), nn.ReLU(inplace=True)), x, whole=False)
    output = Wired([[(0, separable(4), None)], [(1, separable(4), None)]], [1, 2])(x)
    with pytest.raises(RuntimeError, match="inplace"):
        output.mul_(2).sum().backward()


def test_frozen_weights_get_no_gradient():
    module, x = separable(4), torch.randn(2, 4, 6, 6)
    module[1].weight.requires_grad_(False)
    module(x).sin().sum().backward()
    assert module[1].weight.grad is None
    assert module[2].weight.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.randn(2, 5, 6, 6), "channels"), (torch.randn(1, 4, 1, 1), "more than 1 value")],
)
def test_bad_shapes_raise_torch_s_own_error(x, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        separable(4)(x)


def test_weights_swapped_before_backward_are_refused():
    module = separable(4)
    output = module(torch.randn(2, 4, 6, 6))
    module[2].weight.data = torch.ones(1)
    with pytest.raises(ValueError, match="shapes of the forward pass"):
        output.sum().backward()


@settings(SEEDED, max_examples=400)
@given(st.integers(0, 7), st.sampled_from([-(2**31), -1, 0, 1, 2, 3, 4, 5, 7, 8, 2**31 - 1]))
def test_the_binding_checks_any_description(field, value):
    unit = [3, True, 3, 1, 1, 1, False, (1, 2), None]
    unit[field] = (1, value) if field == 7 else value
    graph = (1, (((0, -1, 0, (tuple(unit),)),),), (1,))
    x = torch.randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    tensors = (x, torch.randn(4, 1, 3, 3), torch.randn(5, 4, 1, 1))
    try:
        output, plan = native().cell_forward(graph, tensors, [True] * 3, True)
    except ValueError:
        return
    gradients = plan.backward(tensors, torch.from_numpy(output))
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in tensors]
    with pytest.raises(ValueError, match="only once"):
        plan.backward(tensors, torch.from_numpy(output))


def test_memory_is_reused_and_can_be_released():
    module, x = separable(16), torch.randn(8, 16, 32, 32)
    sizes = []
    for steps in (2, 20):
        release_memory()
        for _ in range(steps):
            module(x).sum().backward()
        sizes.append(release_memory())
    assert sizes[0] == sizes[1] >= x.numel() * 4
