"""Code that works on torch's own modules works on ours."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from ogl_ext.layers import Chain, FactorizedReduce, release_memory, set_backend
from python_tests.layers.samples import (
    SEEDED,
    Wired,
    assert_near,
    cells,
    compare,
    conv,
    is_native,
    needs_torchscript,
    separable,
    units,
)

LAST = torch.channels_last
each_layout = pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])


def dense_cell():
    """Its first output is also an input of its second node, so the backward pass reads it."""
    return Wired([[(0, separable(4), None)], [(1, separable(4), None)]], [1, 2])


@pytest.fixture(
    params=[lambda: separable(4), lambda: FactorizedReduce(4, 6), dense_cell],
    ids=["chain", "reduce", "cell"],
)
def pair(request):
    """A module, and a copy of it that runs on torch."""
    torch.manual_seed(0)
    ours = request.param()
    stock = copy.deepcopy(ours)
    set_backend(stock, "torch")
    return ours, stock


def assert_alike(pair, use, layout=LAST):
    x = torch.randn(3, 4, 6, 6).to(memory_format=layout)
    found, expected = (use(module, x.clone().requires_grad_()) for module in pair)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(*(list(module.buffers()) for module in pair))


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("weights", [torch.contiguous_format, LAST])
@each_layout
def test_the_output_has_the_layout_that_torch_gives(channels, weights, layout):
    chain = Chain(conv(channels, 8, 3), nn.BatchNorm2d(8)).to(memory_format=weights)
    x = torch.randn(2, channels, 5, 5).to(memory_format=layout)
    assert is_native(chain(x))
    assert chain(x).stride() == nn.Sequential(*chain)(x).stride()


def test_an_output_can_be_flattened_with_view(pair):
    assert_alike(pair, lambda module, x: module(x).view(3, -1), torch.contiguous_format)


@each_layout
@pytest.mark.parametrize(
    "change",
    [torch.relu_, lambda y: y.add_(1), lambda y: y[:, :2].zero_(), lambda y: y.detach().mul_(2)],
)
def test_an_output_can_be_changed_in_place(pair, layout, change):
    def use(module, x):
        output = module(x)
        change(output)
        return torch.autograd.grad(output.sin().sum(), [x, *module.parameters()])

    assert_alike(pair, use, layout)


def test_hooks_see_and_change_what_they_do_on_torch(pair):
    def use(module, x):
        seen = []
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
        layers[0].register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
        layers[1].register_forward_hook(lambda _, __, output: seen.append(output.view(3, -1)))
        module.register_full_backward_hook(lambda _, inputs, __: seen.append(inputs[0]))
        layers[1].weight.register_hook(seen.append)
        module(x).sin().sum().backward()
        assert len(seen) == 3
        return sorted(seen, key=lambda tensor: tensor.shape)

    assert_alike(pair, use, torch.contiguous_format)


def penalised(module, *inputs):
    """The gradients of a gradient penalty."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    loss = module(*inputs).sin().sum()
    first = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
    penalty = loss + sum(gradient.square().sum() for gradient in first)
    return torch.autograd.grad(penalty, [*inputs, *module.parameters()], materialize_grads=True)


def assert_second_derivatives(module, *inputs):
    exact = copy.deepcopy(module).double()
    expected = penalised(exact, *(x.double() for x in inputs))
    for found, wanted in zip(penalised(module, *inputs), expected, strict=True):
        assert_near(found, wanted, tolerance=5e-3)
    for found, wanted in zip(module.buffers(), exact.buffers(), strict=True):
        assert_near(found, wanted)


@settings(SEEDED, max_examples=60)
@given(st.data(), st.integers(1, 9), st.booleans())
def test_any_unit_has_a_second_derivative(data, channels, training):
    torch.manual_seed(channels)
    layers, _, smallest = data.draw(units(channels))
    assume(not isinstance(layers[0], nn.Hardsigmoid))  # torch has none for it
    x = torch.randn(4, channels, smallest + 3, smallest + 4)
    assert_second_derivatives(Chain(*layers).train(training), x)


@settings(SEEDED, max_examples=25)
@given(cells(3))
def test_any_cell_has_a_second_derivative(cell):
    torch.manual_seed(0)
    assert_second_derivatives(cell, *torch.randn(2, 3, 3, 5, 7))


@each_layout
def test_second_derivatives_when_one_input_comes_from_another(layout):
    class Twice(Wired):
        def forward(self, x):
            return super().forward(x, x.tanh())

    torch.manual_seed(0)
    cell = Twice([[(0, FactorizedReduce(4, 4), ()), (1, separable(4, stride=2), None)]], [2])
    assert_second_derivatives(cell, torch.randn(3, 4, 7, 6).to(memory_format=layout))


def per_sample_gradients(module, x):
    def loss(weights, image):
        return torch.func.functional_call(module, weights, image[None]).sin().sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(module.named_parameters()), x)


def vmapped_backward(module, x):
    output = module(x)
    upstream = torch.stack([output.detach(), output.detach().sin()])
    return torch.func.vmap(lambda v: torch.autograd.grad(output, x, v))(upstream)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "use",
    [
        per_sample_gradients,
        vmapped_backward,
        lambda module, x: torch.func.jvp(module, (x,), (x.cos(),)),
        lambda module, x: torch.autograd.functional.jacobian(module, x[:1], vectorize=True),
        lambda module, x: torch.autograd.functional.hvp(lambda x: module(x).sin().sum(), x, x),
        lambda module, x: torch.fx.symbolic_trace(nn.Sequential(module))(x),
        lambda module, x: torch.export.export(module, (x,)).module()(x + 1),
        pytest.param(lambda module, x: torch.jit.trace(module, x)(x + 1), marks=needs_torchscript),
        lambda module, x: copy.deepcopy(module)(x),
        lambda module, x: pickle.loads(pickle.dumps(module))(x),  # noqa: S301 (its own bytes)
        lambda module, x: torch.inference_mode()(module)(x).clone(),
    ],
)
def test_torchs_tools_give_the_same(pair, use):
    assert_alike([module.eval() for module in pair], use)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_chain_can_be_scripted():
    chain, x = separable(4), torch.randn(2, 4, 6, 6)
    torch.testing.assert_close(torch.jit.script(chain)(x), chain(x))


def test_numpy_integers_are_sizes_too():
    chain = Chain(conv(4, 4, np.int64(3), np.int64(1)), nn.MaxPool2d(np.int64(2)))
    compare(chain, torch.randn(2, 4, 6, 6), whole=False)


def test_checkpointing_frees_the_activations():
    module = Chain(*separable(16), *separable(16))
    x = torch.randn(8, 16, 32, 32).to(memory_format=LAST)
    release_memory()
    output = checkpoint(module, x, use_reentrant=False)
    assert release_memory() >= 2 * x.nbytes
    found = torch.autograd.grad(output.sin().sum(), module[1].weight)
    torch.testing.assert_close(found, torch.autograd.grad(module(x).sin().sum(), module[1].weight))


def test_offloaded_activations_may_come_back_in_another_layout(pair):
    def use(module, x):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().contiguous(), lambda t: t
        ):
            output = module(x)
        return torch.autograd.grad(output.sin().sum(), x)

    assert_alike(pair, use)
