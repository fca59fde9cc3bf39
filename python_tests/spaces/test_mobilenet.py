"""The published figures come from mr-eggplant/adaxpert0."""

import json
from dataclasses import astuple

import pytest
import torch

from ogl_ext import load_model, run_search
from ogl_ext.cli import main
from ogl_ext.errors import InputError
from ogl_ext.layers import set_backend
from ogl_ext.spaces import Size, Task, draw_svg, draw_text, get_space, parse_architecture
from ogl_ext.spaces.cost import count_params, measure
from ogl_ext.spaces.mobilenet import LARGEST, SMALLEST
from ogl_ext.spaces.mobilenet_network import sites
from python_tests.torch_helpers import rng

SPACE = get_space("mobilenet")
IMAGENET, TASK, SIZE = Task(1000, 3, 224, 224), Task(3, 1, 9, 9), Size(5, 2)


def awake(network):
    """Residual blocks start as the identity, which would hide them from a test."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(layer.weight)
    network.dropout.p = 0
    return network


@pytest.mark.parametrize(
    ("text", "params", "madds"),
    [
        (SPACE.to_text(SMALLEST), 3_410_792, 121_278_672),
        (SPACE.to_text(LARGEST), 7_664_760, 566_170_656),
        ("AdaXpert-100", 4_125_728, 258_606_032),
        ("AdaXpert-1000", 5_928_728, 395_937_440),
    ],
    ids=["smallest", "largest", "100", "1000"],
)
def test_published_counts(text, params, madds, capsys):
    assert main(["describe", text, "--image-size", "224", "--classes", "1000", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"params": params, "madds": madds}
    network = SPACE.network(parse_architecture(text)[1], IMAGENET, SPACE.network_size)
    assert measure(network, *astuple(IMAGENET)[1:]) == (params, madds)


def test_published_supernet_count():
    with torch.device("meta"):
        supernet = SPACE.supernet(IMAGENET, SPACE.search_size)
    assert (count_params(supernet), len(supernet.slots())) == (30_382_856, 20 * 9)


@pytest.mark.parametrize(
    ("side", "maps"),
    [
        (224, [56, 28, 14, 14, 7]),
        (64, [32, 16, 8, 8, 4]),
        (28, [14, 7, 4, 4, 4]),
        (8, [8, 4, 4, 4, 4]),
    ],
)
def test_small_images_lose_strides(side, maps):
    assert [stage[-1].shape[0] for stage in sites(Task(2, 1, side, side), 16)] == maps


def test_layers_beyond_the_depth_do_not_count():
    written = SPACE.to_json(SMALLEST)
    written["ks"][3], written["ratios"][2] = 7, 6
    assert (
        SPACE.from_json(written) == SMALLEST == SPACE.smallest(lambda a: SPACE.cost(a, TASK, SIZE))
    )


def test_a_mutation_changes_one_stage():
    generator, current = rng(), SMALLEST
    for _ in range(100):
        previous, current = current, SPACE.mutate(current, generator)
        assert sum(a != b for a, b in zip(previous, current, strict=True)) == 1
        assert parse_architecture(SPACE.to_text(current))[1] == current


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depths": [2, 2]}, "'depths' has 5 numbers"),
        ({"ks": None}, "'ks' has 20 numbers"),
        ({"ks": [3] * 19 + [4]}, "Entry 19 .* 'ks' is 4. Use one of 3, 5, 7"),
        ({"ratios": [[3]] * 20}, "Entry 0 .* 'ratios'"),
    ],
)
def test_a_bad_architecture_is_named(change, message):
    with pytest.raises(InputError, match=message):
        parse_architecture(json.dumps(SPACE.to_json(SMALLEST) | change))


def test_a_supernet_path_is_the_stand_alone_network():
    architecture, images = SPACE.sample(rng()), torch.randn(8, 1, 9, 9, generator=rng())
    supernet = awake(SPACE.supernet(TASK, SIZE))
    reference = awake(SPACE.network(architecture, TASK, SIZE))
    assert not reference.load_state_dict(supernet.state_dict(), strict=False).missing_keys
    set_backend(reference.double(), "torch")
    logits = supernet(images, architecture)
    torch.testing.assert_close(logits, reference(images.double()).float(), atol=1e-4, rtol=1e-3)
    logits.square().sum().backward()
    trained = {name for name, weight in supernet.named_parameters() if weight.grad is not None}
    assert trained == {name for name, _ in reference.named_parameters()}


def test_a_layers_blocks_start_alike_and_can_all_learn():
    supernet, images = SPACE.supernet(TASK, SIZE), torch.randn(8, 1, 9, 9, generator=rng())
    supernet.dropout.eval()
    logits = supernet(images, LARGEST)
    torch.testing.assert_close(logits, supernet(images, SMALLEST), atol=1e-4, rtol=1e-3)
    logits.square().sum().backward()
    body = supernet.blocks["4_0_k7_e6"].body
    depthwise, projection = body[3].weight, body[-2].weight
    assert depthwise.grad[0, 0, 0].any()
    assert projection.grad[:, -1].any()


def test_closing_a_depth_gate_leaves_the_two_fixed_layers():
    supernet, images = awake(SPACE.supernet(TASK, SIZE)).double(), torch.randn(4, 1, 9, 9).double()
    gates = torch.tensor([0.0, 1, 1, 1, 1] * 5).double()
    shallow = tuple(blocks[:2] for blocks in LARGEST)
    torch.testing.assert_close(supernet(images, LARGEST, gates), supernet(images, shallow))
    assert not torch.allclose(supernet(images, LARGEST), supernet(images, shallow))


def test_drawings_show_every_block():
    _, architecture = parse_architecture("AdaXpert-100")
    assert "stage 5  k5 e3 --> k7 e4 --> k5 e3" in draw_text(SPACE, architecture)
    assert draw_svg(SPACE, architecture).count(" e3<") == 12


def test_search(tmp_path, tiny_search):
    result = run_search(out=tmp_path, quiet=True, space="mobilenet", **tiny_search)
    assert count_params(load_model(tmp_path)) == result["params"]
