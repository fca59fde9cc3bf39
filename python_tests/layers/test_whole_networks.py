"""Loaded models of every space, under the tools that people use on stock models."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

from ogl_ext import load_model
from ogl_ext.data import load_data
from ogl_ext.deploy.model_file import save_model
from ogl_ext.layers import Chain, function
from ogl_ext.spaces import SPACES, Choice, Size, Task, get_space
from python_tests.torch_helpers import rng

OWN = f"{__name__}:own_space"
SIZE = Size(cells=3, channels=4)


def own_space(task, size):
    def block(kernel):
        return Chain(nn.Conv2d(task.channels, 4, kernel, padding=kernel // 2, bias=False))

    first = Choice("first", {"small": block(1), "large": block(3)})
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, task.classes)
    return nn.Sequential(first, nn.Conv2d(4, 8, 1, stride=2), *head)


@pytest.fixture(scope="module", params=[*SPACES, OWN])
def stored(request, tmp_path_factory, write_stripes):
    """A model's file, and the name of its space."""
    folder, name = tmp_path_factory.mktemp("model"), request.param
    data, space = load_data(write_stripes(folder / "stripes.npz")), get_space(name)
    torch.manual_seed(0)
    network = space.network(space.sample(rng()), Task(3, 1, 8, 8), SIZE)
    save_model(folder / "model.safetensors", network, space, name, SIZE, data)
    return folder, name


@pytest.fixture(params=["auto", "torch"])
def model(request, stored):
    return load_model(stored[0], space=stored[1], backend=request.param)


def convolutions(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)}


def test_fx_traces_a_loaded_model(model):
    traced, images = torch.fx.symbolic_trace(model), torch.rand(2, 1, 9, 11)
    torch.testing.assert_close(traced(images), model(images))
    # Quantisers look for torch's own layers.
    called = {node.target for node in traced.graph.nodes if node.op == "call_module"}
    assert called >= convolutions(model).keys()
    torch.testing.assert_close(copy.deepcopy(model)(images), model(images))


def test_fx_traces_the_network_alone(model):
    traced, images = torch.fx.symbolic_trace(model.network), torch.rand(2, 1, 8, 8)
    torch.testing.assert_close(traced(images), model.network(images))
    with pytest.raises(AssertionError, match="only images"):
        traced(images, None, torch.ones(3))


def test_hooks_and_torchvision_extract_the_same_features(model):
    (name, layer), images = list(convolutions(model).items())[-1], torch.rand(2, 1, 16, 16)
    extracted, seen = create_feature_extractor(model, [name])(images)[name], []
    layer.register_forward_hook(lambda _, __, output: seen.append(output.view(2, -1)))
    model(images)
    torch.testing.assert_close(seen, [extracted.flatten(1)])


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("channels", [1, 3])
def test_only_the_images_are_converted_to_the_native_layout(name, channels, monkeypatch):
    space, task, run, layouts = get_space(name), Task(3, channels, 16, 16), function.run, []

    def watched(graph, tensors):
        layouts.extend(map(function.is_channels_last, tensors[: graph.inputs]))
        return run(graph, tensors)

    monkeypatch.setattr(function, "run", watched)
    architecture, images = (
        space.sample(rng()),
        torch.rand(2, channels, 16, 16),
    )
    space.supernet(task, SIZE)(images, architecture)
    space.network(architecture, task, SIZE)(images)
    assert layouts
    assert all(layouts)
