"""Models that were written for stock torch, on the native layers."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torchvision.models import efficientnet, mobilenetv2, mobilenetv3

from ogl_ext.layers import Chain, function, set_backend
from ogl_ext.layers.adoption import adopt, count_convolutions
from python_tests.layers.samples import compare, is_native, needs_torchscript


def stock():
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))


def adopted(model):
    adopt(model)
    return model


@pytest.mark.parametrize(
    ("build", "convolutions"),
    [
        (lambda: mobilenetv2.InvertedResidual(8, 16, 2, 6), 3),
        (
            lambda: mobilenetv3.InvertedResidual(
                mobilenetv3.InvertedResidualConfig(8, 5, 32, 16, True, "HS", 1, 1, 1),
                nn.BatchNorm2d,
            ),
            5,
        ),
        (
            lambda: efficientnet.MBConv(
                efficientnet.MBConvConfig(4, 3, 1, 8, 16, 1), 0, nn.BatchNorm2d
            ),
            5,
        ),
    ],
)
def test_torchvision_s_blocks_take_one_native_call(build, convolutions, monkeypatch):
    torch.manual_seed(0)
    model, calls, run = adopted(build()), [], function.run
    monkeypatch.setattr(function, "run", lambda *given: calls.append(1) or run(*given))
    compare(model, torch.randn(4, 8, 16, 32))
    assert len(calls) == 1
    assert count_convolutions(model) == (convolutions, convolutions)


def test_a_users_own_chain_is_counted_as_it_runs(monkeypatch):
    calls, run = [], function.run
    monkeypatch.setattr(function, "run", lambda *given: calls.append(1) or run(*given))

    class Wrapped(nn.Sequential):
        pass

    model = adopted(Chain(Wrapped(*stock())))
    model(torch.randn(2, 4, 6, 6))
    assert not calls
    assert count_convolutions(model) == (0, 1)


def test_the_model_looks_and_copies_as_before():
    model = nn.Sequential(stock(), nn.Identity(), stock())
    text, keys, x = repr(model), list(model.state_dict()), torch.randn(2, 4, 6, 6)
    expected = copy.deepcopy(model)(x)
    adopt(model)
    assert (repr(model), list(model.state_dict())) == (text, keys)
    unpickled = pickle.loads(pickle.dumps(model))  # noqa: S301
    copies = [model, model[:], unpickled, torch.fx.symbolic_trace(model)]
    for each in copies:
        torch.testing.assert_close(each(input=x), expected)
    assert is_native(model(x))
    set_backend(model, "torch")
    assert not is_native(model(x))
    assert not is_native(model[:1](x))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_can_be_scripted():
    model, x = adopted(stock()).eval(), torch.randn(2, 4, 6, 6)
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("where", ["0", "0.0", "0.1", "0.2"])
def test_a_hook_that_is_added_later_sees_its_layer(where):
    model, x = nn.Sequential(stock(), stock()), torch.randn(2, 4, 6, 6)
    seen = []
    for each in (copy.deepcopy(model), adopted(model)):
        each.get_submodule(where).register_forward_hook(lambda _, __, y: seen.append(y.clone()))
        each(x)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("base", [nn.Conv2d, nn.Sequential])
def test_a_subclass_keeps_its_own_forward(base):
    class Doubled(base):
        def forward(self, x):
            return 2 * super().forward(x)

    torch.manual_seed(0)
    layer = Doubled(4, 4, 1) if base is nn.Conv2d else Doubled(nn.Conv2d(4, 4, 1))
    model = adopted(nn.Sequential(layer, stock()))
    compare(model, torch.randn(3, 4, 6, 6))
    assert count_convolutions(model) == (1, 2)


def test_an_input_may_change_in_place_wherever_torch_allows_it():
    model = adopted(nn.Sequential(nn.ReLU(), stock()))
    x = torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last).requires_grad_()
    in_place = x * 1
    in_place += model(in_place)
    gradients = [torch.autograd.grad(y.square().sum(), x) for y in (in_place, x + model(x))]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("first", [nn.MaxPool2d(3, 1, 1), nn.Conv2d(4, 4, 1).requires_grad_(False)])
def test_so_may_the_input_of_a_frozen_layer(first):
    model, gradients = nn.Sequential(first, nn.Conv2d(4, 4, 1)), []
    images = torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last)
    for each in (copy.deepcopy(model), adopted(model)):
        x = images.clone()
        x += each(x)
        gradients.append(torch.autograd.grad(x.square().sum(), each[1].weight))
    torch.testing.assert_close(*gradients)


def test_the_output_has_torch_s_layout_for_any_strides():
    model = stock()
    plain, x = copy.deepcopy(model), torch.randn(4, 4, 4, 4)
    adopt(model)
    views = [x.permute(order) for order in itertools.permutations(range(4))]
    for view in [*views, x[:, :1].expand(-1, 4, -1, -1), x.permute(0, 3, 1, 2)[:, :, ::2, 1:]]:
        assert model(view).stride() == plain(view).stride()


def test_a_function_mode_sees_the_layers_but_a_default_device_need_not():
    class Passing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    model, x = adopted(stock()), torch.randn(2, 4, 6, 6)
    with Passing():
        assert not is_native(model(x))
    with torch.device("cpu"):
        assert is_native(model(x))
