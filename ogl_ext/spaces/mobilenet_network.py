"""The networks of the `mobilenet` space: five stages of inverted residual blocks."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ogl_ext.layers import Branch, Cell, Chain
from ogl_ext.spaces.base import Cost, Task
from ogl_ext.spaces.cost import Shape, halved, measure, total
from ogl_ext.spaces.network import DropPath, Network, Outputs
from ogl_ext.spaces.operations import conv_norm

DEPTHS, KERNELS, EXPANSIONS = (2, 3, 4), (3, 5, 7), (3, 4, 6)
STEM_WIDTH, _HEAD_WIDTH, _FEATURES = 16, 960, 1280
# Width, first stride, activation and squeeze-excite, as published.
_STAGES = (
    (24, 2, nn.ReLU, False),
    (40, 2, nn.ReLU, True),
    (80, 2, nn.Hardswish, False),
    (112, 1, nn.Hardswish, True),
    (160, 2, nn.Hardswish, True),
)
STAGES = len(_STAGES)
# Small images lose strides in this order (0 is the stem), until the last map is large enough.
_STRIDES_DROPPED, _LEAST_MAP = (0, 5, 1, 3, 2), 4


class Block(NamedTuple):
    """What is searched in one layer."""

    kernel: int
    expansion: int


BLOCKS = tuple(Block(kernel, expansion) for kernel in KERNELS for expansion in EXPANSIONS)
# An architecture: the blocks of each stage.
Stages = tuple[tuple[Block, ...], ...]


class Site(NamedTuple):
    """What is fixed in one layer. `shape` is that of its input."""

    inputs: int
    outputs: int
    shape: Shape
    stride: int
    activation: Callable[[], nn.Module]
    excite: bool
    residual: bool


def _scaled(width: int, channels: int) -> int:
    """A published width, for a stem of `channels`."""
    return -(-width * channels // STEM_WIDTH)


def _strides(task: Task) -> list[int]:
    """The stem's stride, and then each stage's."""
    strides = [2, *(stride for _, stride, _, _ in _STAGES)]
    for index in _STRIDES_DROPPED:
        height, width = halved((task.height, task.width), strides.count(2))
        if height * width < _LEAST_MAP**2:
            strides[index] = 1
    return strides


def stem_halvings(task: Task) -> int:
    return _strides(task)[0] - 1


def _after(shape: Shape, stride: int) -> Shape:
    return halved(shape, stride - 1)


@lru_cache(maxsize=64)
def sites(task: Task, channels: int) -> tuple[tuple[Site, ...], ...]:
    """Each stage's layers, at its greatest depth."""
    stem_stride, *strides = _strides(task)
    inputs, shape = channels, _after((task.height, task.width), stem_stride)
    stages = []
    for (width, _, activation, excite), stride in zip(_STAGES, strides, strict=True):
        outputs = _scaled(width, channels)
        first = Site(inputs, outputs, shape, stride, activation, excite, residual=False)
        inputs, shape = outputs, _after(shape, stride)
        later = Site(inputs, outputs, shape, 1, activation, excite, residual=True)
        stages.append((first, *[later] * (DEPTHS[-1] - 1)))
    return tuple(stages)


class SqueezeExcite(nn.Module):
    """Scales each channel by a function of all channels' means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        quarter = channels // 4
        hidden = max(8, (quarter + 4) // 8 * 8)
        hidden += 8 * (hidden < 0.9 * quarter)
        self.gate = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Hardsigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3)))[:, :, None, None]


class InvertedResidual(Cell):
    """Expands, filters each channel, and projects. One flat chain, so that its layers fuse."""

    def __init__(self, site: Site, block: Block) -> None:
        super().__init__()
        wide, kernel = site.inputs * block.expansion, block.kernel
        expand = [*conv_norm(site.inputs, wide, 1), site.activation()] if wide > site.inputs else []
        depthwise = nn.Conv2d(wide, wide, kernel, site.stride, kernel // 2, groups=wide, bias=False)
        excite = [SqueezeExcite(wide)] if site.excite else []
        project = conv_norm(wide, site.outputs, 1)
        self.body = Chain(
            *expand, depthwise, nn.BatchNorm2d(wide), site.activation(), *excite, *project
        )
        self.shortcut = nn.Identity() if site.residual else None
        if site.residual:
            # Starting as the identity, a block that is seldom sampled does the others no harm.
            nn.init.zeros_(cast(Tensor, project[-1].weight))

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        shortcut = [] if self.shortcut is None else [Branch(0, self.shortcut)]
        return self.run([x], [[Branch(0, self.body, gate), *shortcut]], [1])


@torch.no_grad()
def _imitate(block: nn.Module, least: nn.Module) -> None:
    """Make `block` compute what the smaller `least` does. Its further weights can still learn."""
    for weight, model in zip(block.parameters(), least.parameters(), strict=True):
        shared = weight[: len(model)].zero_()
        if model.dim() > 1:
            shared = shared[:, : model.shape[1]]
        if rim := (weight.shape[-1] - model.shape[-1]) // 2 * (model.dim() == 4):
            shared = shared[..., rim:-rim, rim:-rim]
        shared.copy_(model)


def _key(stage: int, layer: int, block: Block) -> str:
    return f"{stage}_{layer}_k{block.kernel}_e{block.expansion}"


class MobileNetwork(Network):
    """Without an architecture it is the supernet, with nine separate blocks in every layer."""

    starts_aligned = True

    def __init__(self, architecture: Stages | None, task: Task, channels: int) -> None:
        super().__init__(architecture)
        layout = sites(task, channels)
        self.stem = Chain(*conv_norm(task.channels, channels, 3, _strides(task)[0]), nn.Hardswish())
        self.first = InvertedResidual(
            Site(channels, channels, layout[0][0].shape, 1, nn.ReLU, False, True), Block(3, 1)
        )
        self.blocks = nn.ModuleDict(
            {
                _key(stage, layer, block): InvertedResidual(site, block)
                for stage, layers in enumerate(layout)
                for layer, site in enumerate(layers)
                for block in (
                    BLOCKS if architecture is None else architecture[stage][layer : layer + 1]
                )
            }
        )
        if architecture is None:
            # Unrelated blocks would take thousands of steps to become interchangeable.
            blocks = list(self.blocks.values())
            for index, block in enumerate(blocks):
                if place := index % len(BLOCKS):
                    _imitate(block, blocks[index - place])
        wide, features = _scaled(_HEAD_WIDTH, channels), _scaled(_FEATURES, channels)
        self.head = Chain(*conv_norm(layout[-1][-1].outputs, wide, 1), nn.Hardswish())
        self.features = nn.Sequential(nn.Linear(wide, features, bias=False), nn.Hardswish())
        self.dropout = nn.Dropout(0.1)
        self.classifier = nn.Linear(features, task.classes)

    def embed(self, images: Tensor) -> tuple[Tensor, ...]:
        return (self.first(self._run_stem(self.stem, images)),)

    def run(
        self,
        embedded: tuple[Tensor, ...],
        architecture: Hashable,
        gates: Tensor | None = None,
        drop_path: DropPath | None = None,
    ) -> Outputs:
        (x,) = embedded
        rows = None if gates is None else gates.view(STAGES, -1)
        for stage, blocks in enumerate(cast(Stages, architecture)):
            for layer, block in enumerate(blocks):
                gate = None if rows is None else _gate(rows[stage], layer)
                x = self.blocks[_key(stage, layer, block)](x, gate)
        return Outputs(self.classifier(self.dropout(self.features(self.head(x).mean((2, 3))))))

    def candidates(self) -> list[nn.Module]:
        return list(self.blocks.values())


def _gate(row: Tensor, layer: int) -> Tensor:
    """A stage's row has the depth's gate, which scales the optional layers, then each layer's."""
    return row[1 + layer] * row[0] if layer >= DEPTHS[0] else row[1 + layer]


@lru_cache(maxsize=4096)
def layer_cost(site: Site, block: Block) -> Cost:
    """The cost of one block."""
    with torch.device("meta"):
        return measure(InvertedResidual(site, block), site.inputs, *site.shape)


@lru_cache(maxsize=64)
def skeleton_cost(task: Task, channels: int) -> Cost:
    """The cost of the layers that every architecture has."""
    last = sites(task, channels)[-1][-1]
    with torch.device("meta"):
        empty = MobileNetwork(((),) * STAGES, task, channels)
        front = nn.Sequential(empty.stem, empty.first)
        pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        back = nn.Sequential(empty.head, *pool, empty.features, empty.classifier)
        image = task.channels, task.height, task.width
        return total([measure(front, *image), measure(back, last.outputs, *last.shape)])
