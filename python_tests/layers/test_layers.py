"""The native layers against the same modules run by torch in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ogl_ext.kernels import instruction_set, native
from ogl_ext.layers import Chain, FactorizedReduce, Zero, release_memory, set_backend
from python_tests.layers.samples import (
    ISAS,
    SEEDED,
    Wired,
    cells,
    compare,
    conv,
    is_native,
    separable,
    units,
)
from python_tests.torch_helpers import torch_threads


@settings(SEEDED, max_examples=300)
@given(st.data(), st.integers(1, 43), ISAS, st.integers(1, 3), st.booleans(), st.booleans())
def test_any_unit_matches_float64(data, channels, isa, threads, training, channels_last):
    torch.manual_seed(channels)
    layers, _, smallest = data.draw(units(channels))
    height, width = (data.draw(st.integers(smallest, 35)) for _ in range(2))
    module = Chain(*layers).train(training)
    if channels_last:
        module.to(memory_format=torch.channels_last)
    with torch_threads(threads), instruction_set(isa):
        compare(module, 2 * torch.randn(5, channels, height, width))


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


@SEEDED
@given(st.data(), st.sampled_from([3, 8, 12]), ISAS)
def test_any_cell_matches_float64(data, channels, isa):
    torch.manual_seed(channels)
    cell = data.draw(cells(channels))
    with instruction_set(isa):
        compare(cell, *torch.randn(2, 3, channels, 5, 7))


def test_an_absent_node_is_zero_and_has_the_strided_shape():
    cell = Wired([[(0, Zero(2), None)], [(0, separable(4, stride=2), None)]], [1, 2])
    compare(cell, torch.randn(2, 4, 7, 9))


def test_max_pooling_breaks_ties_as_torch_does():
    compare(Chain(nn.MaxPool2d(3, 1, 1)), torch.randint(2, (2, 9, 6, 6)).float())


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
        nn.ZeroPad2d((1, -1, 0, 0)),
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


def test_freed_memory_serves_maps_of_other_sizes():
    module, x = Chain(nn.MaxPool2d(3, 1, 1)), torch.randn(64, 16, 32, 32)
    sizes = []
    for batches in ([64], [64, 40, 64, 24]):  # blocks are split, and joined again
        release_memory()
        for images in batches:
            module(x[:images])
        sizes.append(release_memory())
    assert sizes[0] == sizes[1] >= x.nbytes


def test_memory_is_reused_and_can_be_released():
    module, x = separable(16), torch.randn(8, 16, 32, 32)
    sizes = []
    for steps in (2, 20):
        release_memory()
        for _ in range(steps):
            module(x).sum().backward()
        sizes.append(release_memory())
    assert sizes[0] == sizes[1] >= x.numel() * 4
