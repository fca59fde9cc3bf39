"""Trains narrow strided 1×1 convolutions in and after our layers, and checks their gradients.

Torch's fault corrupts the heap, so test_workarounds.py runs this in a process of its own.
"""

import copy

import torch
from torch import nn

from ogl_ext.layers import Chain, FactorizedReduce, set_backend
from ogl_ext.layers.workarounds import guard_convolutions
from python_tests.layers.samples import Wired, assert_near, conv

LAST = torch.channels_last


def strided(inputs=4):
    return nn.Conv2d(inputs, 16, 1, stride=2)


def stem(outputs=4):
    return Chain(conv(3, outputs, 3), nn.BatchNorm2d(outputs))


def on_torch(model):
    set_backend(model, "torch")
    return model


def guarded(model):
    guard_convolutions(model)
    return model


def after_our_layers():
    """Stock layers are safe on contiguous images, so they must be with ours in front."""
    yield nn.Sequential(stem(), strided())
    yield nn.Sequential(stem(32), conv(32, 4, 1), strided())
    yield nn.Sequential(FactorizedReduce(3, 4), strided())
    yield nn.Sequential(Wired([[(0, stem(), None)]], [1]), strided())


def inside_our_layers():
    """These are safe in any layout."""
    yield Chain(*stem(), strided())
    yield Chain(*stem(1), strided(1))
    yield Chain(*stem(), nn.Sequential(nn.Tanh(), strided()))
    yield Chain(*stem(16), nn.ConvTranspose2d(16, 4, 1, stride=2, output_padding=1))
    yield Wired([[(0, stem(), None)], [(1, strided(), None)]], [2])
    yield on_torch(Chain(conv(3, 8, 1, stride=2)))
    yield on_torch(FactorizedReduce(3, 16))
    yield guarded(nn.Sequential(stem(), strided()))


def check(model, layout, create_graph=False):
    exact = copy.deepcopy(model).double()
    for side in (8, 16, 32):
        x = torch.randn(16, 3, side, side).to(memory_format=layout)
        found, expected = (
            torch.autograd.grad(m(images).sin().sum(), [*m.parameters()], create_graph=create_graph)
            for m, images in ((model, x), (exact, x.double()))
        )
        for pair in zip(found, expected, strict=True):
            assert_near(*pair, tolerance=1e-2)


if __name__ == "__main__":
    torch.manual_seed(0)
    for model in after_our_layers():
        check(model, torch.contiguous_format)
    for model in inside_our_layers():
        check(model, torch.contiguous_format)
        check(model, LAST)
        check(model.to(memory_format=LAST), LAST)
    for model in (Chain(conv(3, 8, 1, stride=2)), FactorizedReduce(3, 16)):
        check(model.to(memory_format=LAST), LAST, create_graph=True)
