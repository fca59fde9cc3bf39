"""A timm model, read as a stem and a list of blocks."""

import difflib
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ogl_ext.errors import InputError
from ogl_ext.spaces.pretrained.blocks import Excite, Layers, Template

DEFAULT_MODEL = "tf_efficientnet_lite0"
_FAMILIES = "EfficientNet, MobileNet V2 or V3, or ResNet"
_FUNCTIONS = {
    kind.__name__: kind
    for kind in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.Hardsigmoid, nn.Sigmoid)
}
# In these, the children run in the order in which they were made.
_MOBILE_BLOCKS = ("DepthwiseSeparableConv", "InvertedResidual", "EdgeResidual", "ConvBnAct")
_LEAST_STRIDE_AT_AN_END = 8


class Backbone(NamedTuple):
    stem: Layers
    blocks: tuple[Template, ...]
    # By the number of blocks after which a network may end: the layers that its head comes from.
    ends: dict[int, Layers]
    std: tuple[float, ...]  # that its images were divided by


class _UnsupportedError(Exception):
    """Names the part that cannot be narrowed."""


@cache
def outline(name: str) -> Backbone:
    """The model's layers, without weights. Nothing is downloaded."""
    import timm

    # A name such as "hf-hub:..." would make timm fetch a description, and files bring names too.
    if ":" in name or not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"Use an {_FAMILIES}."
        raise InputError(f"--pretrained {name[:200]!r} is not one of timm's models. {remedy}")
    try:
        with torch.device("meta"):
            return _read(timm.create_model(name))
    except _UnsupportedError as error:
        raise InputError(
            f"--pretrained {name} is not supported, because of its {error}. "
            f"Use a plain {_FAMILIES}, such as {DEFAULT_MODEL}."
        ) from None
    except RuntimeError as error:  # such as an unknown tag of weights
        raise InputError(f"--pretrained {name}: {error}") from None


def load_backbone(name: str, weights: str | None) -> Backbone:
    """The model with its weights, from the file `weights` or else from the model hub."""
    import timm

    outline(name)
    with torch.random.fork_rng(devices=[]):
        if weights is not None:
            return _read(_with_file(timm.create_model(name), name, Path(weights)))
        try:
            model = timm.create_model(name, pretrained=True)
        except Exception as error:  # the hub's client raises many unrelated kinds
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"--pretrained {name}: its weights could not be downloaded ({cause}). Fetch "
                "model.safetensors from the model's page on huggingface.co/timm, and give it as "
                "--weights FILE."
            ) from error
        return _read(model)


def _with_file(model: Any, name: str, file: Path) -> nn.Module:
    from timm.models import load_state_dict

    if not file.is_file():
        raise InputError(f"--weights {file}: there is no such file. Check the path.")
    try:
        found = load_state_dict(str(file), weights_only=True)
    except Exception as error:  # damage can show as any kind
        raise InputError(
            f"--weights {file} is damaged, holds more than plain tensors, or has the format from "
            "before torch 1.6, which torch no longer reads safely. Give model.safetensors from "
            f"the page of {name} on huggingface.co/timm."
        ) from error
    # The classifier is not used, so a model that was tuned on other classes will do.
    unused = (f"{model.pretrained_cfg['classifier']}.", "num_batches_tracked")
    for key, tensor in model.state_dict().items():
        if key.startswith(unused) or key.endswith(unused):
            continue
        given = found.get(key)
        if not isinstance(given, torch.Tensor) or given.shape != tensor.shape:
            problem = "is missing" if given is None else "has another shape"
            raise InputError(
                f"--weights {file} does not fit {name}: {key} {problem}. Give that model's "
                "weights with timm's keys, or name the file's model with --pretrained NAME."
            )
        if not given.isfinite().all():
            raise InputError(f"--weights {file}: {key} is not finite. Give another copy.")
        tensor.copy_(given)
    if extra := [key for key in found.keys() - model.state_dict() if not key.startswith(unused)]:
        raise InputError(
            f"--weights {file} does not fit {name}, which has no {min(extra)}. Name the file's "
            "model with --pretrained NAME."
        )
    return model


def _read(model: Any) -> Backbone:
    family = type(model).__name__
    if family == "ResNet":
        stem, last = _plain(model.conv1, model.bn1, model.act1, model.maxpool), []
        groups = model.layer1, model.layer2, model.layer3, model.layer4
        stages = [list(map(_residual_block, group)) for group in groups]
    elif family in ("EfficientNet", "MobileNetV3"):
        stem = _plain(model.conv_stem, model.bn1)
        stages = [list(map(_mobile_block, group)) for group in model.blocks]
        is_pooled_early = family == "MobileNetV3"  # so that its own head is of no use here
        last = list(stages.pop()[0].body) if is_pooled_early else _plain(model.conv_head, model.bn2)
        first = stages[0][0]
        if first.shortcut is None and not first.can_narrow:
            # Joined to the stem it is an ordinary block, whose hidden channels are the stem's.
            stages[0][0], stem = Template([*stem, *first.body]), []
    else:
        raise _UnsupportedError(f"family, {family}")
    blocks = tuple(block for stage in stages for block in stage)
    ends: dict[int, Layers] = {}
    count = 0
    for stage in stages[:-1]:
        count += len(stage)
        layers = [*stem, *(layer for block in blocks[:count] for layer in block.body)]
        if prod(map(stride_of, layers)) >= _LEAST_STRIDE_AT_AN_END:
            ends[count] = blocks[count].front
    return Backbone(stem, blocks, ends | {len(blocks): last}, model.pretrained_cfg["std"])


def stride_of(layer: nn.Module) -> int:
    stride: Any = getattr(layer, "stride", 1)
    return stride if isinstance(stride, int) else stride[0]


def _mobile_block(block: Any) -> Template:
    if type(block).__name__ not in _MOBILE_BLOCKS:
        raise _UnsupportedError(type(block).__name__)
    return Template(_plain(*block.children()), () if block.has_skip else None)


def _residual_block(block: Any) -> Template:
    *body, after = (each for each in block.children() if each is not block.downsample)
    return Template(_plain(*body), _plain(block.downsample), _plain(after))


def _plain(*layers: Any) -> list[nn.Module]:
    """Stock layers that share the weights of timm's own, so that the native kernels take them."""
    return [plain for layer in layers if layer is not None for plain in _converted(layer)]


def _converted(layer: Any) -> list[nn.Module]:
    kind = type(layer).__name__
    if kind in ("Identity", "Sequential"):
        return _plain(*layer.children())
    if kind in _FUNCTIONS:
        return [_FUNCTIONS[kind]()]
    if kind in ("MaxPool2d", "AvgPool2d"):
        return [layer]
    if kind in ("Conv2d", "Conv2dSame"):
        return [_convolution(layer)]
    if kind in ("BatchNorm2d", "BatchNormAct2d"):
        norm = nn.BatchNorm2d(layer.num_features, layer.eps)
        norm.load_state_dict(layer.state_dict(), assign=True)
        return [norm, *_plain(getattr(layer, "act", None))]
    if kind == "SqueezeExcite":
        excite = Excite(1, 1, *_plain(layer.act1, layer.gate))
        excite.reduce, excite.expand = layer.conv_reduce, layer.conv_expand
        return [excite]
    raise _UnsupportedError(kind)


def _convolution(layer: Any) -> nn.Conv2d:
    """TensorFlow's uneven padding becomes even, which moves the map by a pixel at most."""
    (kernel, other_side), channels = layer.kernel_size, (layer.in_channels, layer.out_channels)
    if layer.groups != 1 and channels != (layer.groups, layer.groups):
        raise _UnsupportedError("grouped convolutions")
    if kernel != other_side or kernel % 2 == 0 or layer.dilation != (1, 1):
        raise _UnsupportedError("even, oblong or dilated convolutions")
    if layer.bias is not None:
        raise _UnsupportedError("convolutions with a bias")
    plain = nn.Conv2d(*channels, kernel, layer.stride, kernel // 2, groups=layer.groups, bias=False)
    plain.weight = layer.weight
    return plain
