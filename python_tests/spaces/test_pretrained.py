import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from ogl_ext.errors import InputError
from ogl_ext.spaces import Limits, Size, Task, draw_svg, draw_text, get_space, parse_architecture
from ogl_ext.spaces.cost import measure
from ogl_ext.spaces.pretrained import DEFAULT_MODEL
from ogl_ext.spaces.pretrained.backbone import load_backbone, outline
from ogl_ext.spaces.pretrained.blocks import resized
from ogl_ext.spaces.pretrained.network import Slice
from ogl_ext.spaces.pretrained.slicing import Observed, fill_from

TASK, SIZE = Task(3, 3, 33, 40), Size(1, 1)
MODELS = ["test_efficientnet", "test_resnet", "mobilenetv2_035", "mobilenetv3_small_050"]


def whole(space):
    return space.smallest(lambda each: -space.cost(each, TASK, SIZE).params)


def batch(channels=3):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(12, channels, 33, 40, generator=generator), torch.arange(12) % 3


def sliced(name, file, architecture, images, std, task=TASK):
    network = get_space(f"timm/{name}").network(architecture, task, SIZE)
    fill_from(load_backbone(name, file), network, images, batch()[1], std)
    return network


def pooled_features(network, images):
    seen = []
    (head,) = network.heads.values()
    head.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    network.train()(images)
    return seen[0]


@pytest.mark.parametrize("name", MODELS)
def test_the_whole_slice_computes_what_timm_does(name, timm_weights):
    images, std = batch()[0], torch.tensor([0.1, 0.2, 0.4])
    space = get_space(f"timm/{name}")
    network = sliced(name, timm_weights(name), whole(space), images, std.tolist())
    model = timm.create_model(name, checkpoint_path=timm_weights(name)).train()
    own_scale = (std / torch.tensor(model.pretrained_cfg["std"]))[:, None, None]
    expected = model.forward_features(images * own_scale).mean((2, 3))
    torch.testing.assert_close(pooled_features(network, images), expected, atol=2e-3, rtol=1e-2)


def test_gray_images_are_seen_as_their_colour_copies(timm_weights):
    name, gray = "test_resnet", batch(1)[0]
    colour, parts = (
        gray.expand(-1, 3, -1, -1),
        (timm_weights(name), whole(get_space(f"timm/{name}"))),
    )
    one = sliced(name, *parts, gray, [0.3], Task(3, 1, 33, 40))
    three = sliced(name, *parts, colour, [0.3] * 3)
    torch.testing.assert_close(
        pooled_features(one, gray), pooled_features(three, colour), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("kernel", [1, 3])
@torch.no_grad()
def test_narrowing_loses_nothing_if_channels_repeat_each_other(kernel):
    torch.manual_seed(0)
    last = nn.Conv2d(24, 5, kernel, padding=kernel // 2, bias=False)
    wide = [nn.Conv2d(4, 24, 1, bias=False), nn.BatchNorm2d(24), nn.ReLU(), last, nn.BatchNorm2d(5)]
    # The copies stand side by side, so the first 8 channels would be a poor choice.
    wide[0].weight.copy_(wide[0].weight[:8].repeat_interleave(3, 0))
    x, narrow = torch.randn(8, 4, 9, 9), resized(wide, 4, 8)
    observed = Observed(wide, x)
    observed.copy_to(narrow)
    torch.testing.assert_close(nn.Sequential(*narrow)(x), observed.output, atol=0.01, rtol=0)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
def test_costs_and_forms_of_any_slice(name, seed):
    space, generator = get_space(f"timm/{name}"), torch.Generator().manual_seed(seed)
    drawn = space.sample(generator)
    assert space.cost(drawn, TASK, SIZE) == measure(space.network(drawn, TASK, SIZE), 3, 33, 40)
    assert space.decode(space.encode(drawn)) == drawn
    assert space.mutate(drawn, generator) != drawn
    found, parsed = parse_architecture(space.to_text(drawn))
    assert (found.name, parsed) == (space.name, drawn)
    assert f"block {len(drawn.widths)} " in draw_text(space, drawn)
    assert f"block {len(drawn.widths)}<" in draw_svg(space, drawn)


def test_a_confined_supernet_is_small_and_its_draws_nearly_fill_the_limit():
    space, task = get_space(f"timm/{DEFAULT_MODEL}"), Task(6, 3, 32, 32)
    space = space.confined_to([Limits(space, task, SIZE, 200_000).share_used])
    drawn = Limits(space, task, SIZE, 200_000).sample(30, torch.Generator().manual_seed(0))
    counts = sorted(space.cost(each, task, SIZE).params for each in drawn)
    assert 170_000 < counts[15] <= counts[-1] <= 200_000
    assert len({len(each.widths) for each in drawn}) > 1
    assert sum(p.numel() for p in space.supernet(task, SIZE).parameters()) < 3_000_000


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test_vit", "test_vit is not supported.*VisionTransformer"),
        ("resnext50_32x4d", "grouped convolutions"),
        ("seresnet18", "SEModule"),
        ("resnet81", "Did you mean 'resnet"),
        ("hf-hub:timm/resnet18", "not one of timm's models"),
        ("resnet18.no_such_tag", "no_such_tag"),
    ],
)
def test_other_models_are_refused_by_name(name, message):
    with pytest.raises(InputError, match=message):
        outline(name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"widths": [8]}, "can end only after"),
        ({"head": 10**6}, "width of the head"),
        ({"head": "8"}, "width of the head"),
        ({"model": "resnet18"}, "slice of 'resnet18'"),
        ({"widths": None}, "a list of 'widths'"),
    ],
)
def test_a_wrong_slice_is_refused(change, message):
    space = get_space("timm/test_efficientnet")
    with pytest.raises(InputError, match=message):
        space.from_json(space.to_json(whole(space)) | change)


def test_a_block_without_a_shortcut_cannot_be_left_out():
    space = get_space("timm/test_efficientnet")
    widths, head = whole(space)
    with pytest.raises(InputError, match="width of block 2"):
        space.from_json(space.to_json(Slice((widths[0], 0, *widths[2:]), head)))


def test_wrong_weights_are_refused_by_name(timm_weights, tmp_path):
    (tmp_path / "text.pth").write_text("not weights")
    tensors = load_file(timm_weights("test_resnet"))
    save_file(tensors | {"layer1.7.weight": torch.ones(1)}, tmp_path / "deeper.safetensors")
    for file, message in {
        tmp_path / "absent.pth": "no such file",
        tmp_path / "text.pth": "text.pth is damaged",
        timm_weights("test_efficientnet"): "does not fit test_resnet: conv1",
        tmp_path / "deeper.safetensors": "has no layer1.7.weight",
    }.items():
        with pytest.raises(InputError, match=message):
            load_backbone("test_resnet", str(file))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older versions may read such a file")
def test_a_file_in_torchs_first_format_is_refused_with_the_cause(timm_weights, tmp_path):
    tensors = load_file(timm_weights("test_resnet"))
    torch.save(tensors, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"old.pth .* before torch 1.6.*model.safetensors"):
        load_backbone("test_resnet", str(tmp_path / "old.pth"))


def test_a_checkpoint_with_another_classifier_will_do(timm_weights, tmp_path):
    tensors = load_file(timm_weights("test_resnet")) | {"fc.weight": torch.ones(2, 2)}
    torch.save({"state_dict": {f"module.{n}": v for n, v in tensors.items()}}, tmp_path / "own.pth")
    backbone = load_backbone("test_resnet", str(tmp_path / "own.pth"))
    assert torch.equal(backbone.stem[0].weight, tensors["conv1.0.weight"])


def test_a_failed_download_points_to_the_flag(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    with pytest.raises(InputError, match=r"could not be downloaded \(no route\).*--weights FILE"):
        load_backbone("test_resnet", None)


def test_weights_come_from_the_hub(monkeypatch):
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url("timm/resnet18.a1_in1k", "model.safetensors"), timeout=3)
    except Exception:
        pytest.skip("needs the model hub")
    assert load_backbone("resnet18.a1_in1k", None).stem[1].running_mean.abs().max() > 0.01
