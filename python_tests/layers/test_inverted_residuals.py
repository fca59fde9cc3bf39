"""Inverted residual blocks, whose first wide map may never be stored, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import SqueezeExcitation

from ogl_ext.kernels import instruction_set
from ogl_ext.layers import Chain, release_memory
from ogl_ext.spaces.mobilenet_network import SqueezeExcite
from ogl_ext.spaces.pretrained.blocks import Excite
from python_tests.layers.samples import ACTIVATIONS, ISAS, SEEDED, Wired, compare, conv
from python_tests.torch_helpers import torch_threads

EXCITATIONS = [
    None,
    SqueezeExcite,
    lambda wide: Excite(wide, 5, nn.SiLU(), nn.Sigmoid()),
    lambda wide: SqueezeExcitation(wide, 8, scale_activation=nn.Hardsigmoid),
]


def block(narrow, wide, kernel=3, stride=1, activation=nn.SiLU, excite=None, bias=False):
    return Chain(
        *(conv(narrow, wide, 1, bias=bias), nn.BatchNorm2d(wide, 1e-3), activation()),
        *(conv(wide, wide, kernel, stride, groups=wide), nn.BatchNorm2d(wide, 1e-3), activation()),
        *([excite(wide)] if excite else []),
        *(conv(wide, narrow, 1), nn.BatchNorm2d(narrow, 1e-3)),
    )


def whole(chain, residual=False):
    """A cell, which is native only if all of the chain is."""
    return Wired([[(0, chain, (4, 1, 1, 1))] + [(0, nn.Identity(), None)] * residual], [1])


@settings(SEEDED, max_examples=100)
@given(st.data(), st.integers(1, 36), st.integers(1, 2), ISAS, st.integers(1, 3), st.booleans())
def test_any_block_matches_float64(data, narrow, stride, isa, threads, training):
    torch.manual_seed(narrow)
    wide = 2 * narrow + data.draw(st.integers(0, 20))
    choices = [3, 5, 7], ACTIVATIONS[:4], EXCITATIONS, [False, True]
    kernel, *options = (data.draw(st.sampled_from(each)) for each in choices)
    chain = block(narrow, wide, kernel, stride, *options)
    height, width = data.draw(st.integers(2, 12)), data.draw(st.sampled_from([3, 4, 16, 29, 32]))
    with torch_threads(threads), instruction_set(isa):
        compare(whole(chain, stride == 1).train(training), torch.randn(4, narrow, height, width))


@pytest.mark.parametrize("kernel", [1, 3, 5, 7])
@pytest.mark.parametrize("side", [31, 32])
def test_same_padding_is_native_in_each_spelling(kernel, side):
    torch.manual_seed(0)
    half, groups = kernel // 2, 1 if kernel == 1 else 6
    spellings = [
        [nn.Conv2d(6, 6, kernel, padding="same", groups=groups)],
        [nn.ZeroPad2d(half), nn.Conv2d(6, 6, kernel, 2, "valid", groups=groups)],
    ]
    if half:  # TensorFlow's
        spellings.append([nn.ZeroPad2d((half - 1, half) * 2), nn.Conv2d(6, 6, kernel, 2, groups=6)])
        spellings.append([nn.ZeroPad2d((half - 1, half) * 2), nn.Conv2d(6, 6, kernel, 2)])
    for layers in spellings:
        chain = Chain(conv(3, 6, 1), nn.BatchNorm2d(6), nn.SiLU(), *layers)
        compare(whole(chain), torch.randn(4, 3, side, side))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("pooled", [False, True])
def test_a_chain_may_end_in_an_activation_or_a_mean(activation, pooled):
    torch.manual_seed(0)
    pool = [nn.AdaptiveAvgPool2d(1)] * pooled
    chain = Chain(conv(5, 21, 1), nn.BatchNorm2d(21), activation(), *pool)
    compare(chain, torch.randn(4, 5, 9, 7))


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Sigmoid])
def test_smooth_activations_are_exact_over_the_whole_range(activation):
    x = torch.cat(
        [torch.linspace(-80, 80, 4001), torch.tensor([-1e30, -100, 100, 1e30, torch.nan])]
    )
    chain = Chain(nn.MaxPool2d(2, 2), activation())
    output = chain(x.view(1, -1, 1, 1).expand(1, -1, 2, 2)).flatten()
    expected = activation()(x.double()).float()
    torch.testing.assert_close(output, expected, rtol=1e-6, atol=1e-37, equal_nan=True)


def test_an_input_far_from_zero_keeps_its_statistics():
    torch.manual_seed(0)
    compare(whole(block(8, 32)), torch.randn(4, 8, 16, 32) + 100)


def test_channels_that_nearly_cancel_keep_their_statistics():
    torch.manual_seed(0)
    chain = block(2, 8)
    chain[0].weight.data[0, :, 0, 0] = torch.tensor([1.0, -1.0])
    compare(whole(chain), 100 * torch.randn(4, 1, 16, 32) + torch.randn(4, 2, 16, 32))


def test_the_first_wide_map_takes_no_memory():
    x = torch.randn(16, 16, 64, 64).contiguous(memory_format=torch.channels_last)
    chain = block(16, 96, stride=2)
    release_memory()
    chain(x).sum().backward()
    assert release_memory() < 6 * x.nbytes
