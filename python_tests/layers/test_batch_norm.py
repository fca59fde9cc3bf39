"""Native batch norm is as exact as torch's, wherever the values lie and however large the map."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ogl_ext.kernels import instruction_set
from ogl_ext.layers import Chain
from python_tests.layers.samples import ISAS, SEEDED, is_native
from python_tests.torch_helpers import torch_threads


def norm_alone(channels):
    """The convolution copies its input exactly, so any error is the norm's."""
    copying = nn.Conv2d(channels, channels, 1, bias=False)
    nn.init.dirac_(copying.weight)
    return Chain(copying.requires_grad_(False), nn.BatchNorm2d(channels, momentum=1.0))


def results(module, x, upstream):
    x = x.clone().requires_grad_()
    output, norm = module(x), module[1]
    assert is_native(output) == (isinstance(module, Chain))
    output.backward(upstream)
    statistics = {"mean": norm.running_mean, "variance": norm.running_var}
    gradients = {"input": x.grad, "weight": norm.weight.grad, "bias": norm.bias.grad}
    return {"output": output.detach()} | statistics | gradients


def assert_as_exact_as_torch(x):
    ours = norm_alone(x.shape[1])
    stock = nn.Sequential(*copy.deepcopy(ours))
    # With a mean of its own, which rounding in a long float32 sum would bias.
    upstream = 0.1 + torch.randn_like(x)
    exact = results(copy.deepcopy(stock).double(), x.double(), upstream.double())
    theirs, mine = results(stock, x, upstream), results(ours, x, upstream)
    torch.testing.assert_close(mine["variance"].double(), exact["variance"], rtol=3e-6, atol=0)
    # Both round x times the norm's factor to float32. On a few values, torch may be lucky in that.
    rounding = torch.finfo().eps * (exact["mean"].abs() / x.std((0, 2, 3), correction=0)).max()
    for name, expected in exact.items():
        error, their_error = ((found[name] - expected).abs().max() for found in (mine, theirs))
        scale = expected.abs().max() + (x.std() if name == "mean" else 0)
        assert error <= 3 * their_error + 3e-6 * scale + rounding * (name == "output"), name


@pytest.mark.parametrize("shape", [(2, 3, 512, 512), (2, 2, 3, 16_000), (2, 2, 16_000, 3)])
@pytest.mark.parametrize("spoil", ["first pixel", "first row", "offset", "one image"])
def test_large_maps(shape, spoil):
    torch.manual_seed(0)
    x = torch.randn(shape)
    where = {"first pixel": x[:, :, 0, 0], "first row": x[:, :, 0], "offset": x, "one image": x[0]}
    where[spoil] += 3000
    assert_as_exact_as_torch(x)


def test_an_outlier_in_any_place():
    torch.manual_seed(0)
    # Each channel has it in another pixel, so one of them has it in the pivot of the sums.
    assert_as_exact_as_torch(torch.randn(2, 128, 1, 128) + 1e4 * torch.eye(128)[:, None])


@settings(SEEDED, max_examples=60)
@given(
    st.tuples(st.integers(2, 5), st.integers(1, 19), st.integers(2, 40), st.integers(2, 300)),
    st.sampled_from([0, 30, -1e3, 1e5]),
    st.sampled_from([0, 10, 1e3, -1e7]),
    st.floats(0, 1),
    ISAS,
    st.integers(1, 3),
)
def test_any_offset_and_outlier(shape, offset, outlier, place, isa, threads):
    torch.manual_seed(0)
    x = torch.randn(shape) + offset
    x.flatten(2)[:, :, int(place * (shape[2] * shape[3] - 1))] += outlier
    with torch_threads(threads), instruction_set(isa):
        assert_as_exact_as_torch(x)


def test_a_constant_channel_has_no_variance():
    module = norm_alone(3)
    module(torch.full((4, 3, 33, 150), 12345.678))
    assert module[1].running_var.tolist() == [0, 0, 0]
    assert torch.equal(module[1].running_mean, torch.full((3,), 12345.678))
