"""AdaXpert's MobileNetV3 space: each stage's depth, and each layer's kernel and expansion."""

from collections.abc import Sequence
from itertools import batched
from reprlib import repr as brief
from typing import Any

import torch

from ogl_ext.errors import InputError
from ogl_ext.spaces.base import Cost, Decision, Size, Space, Task
from ogl_ext.spaces.cost import total
from ogl_ext.spaces.mobilenet_network import (
    BLOCKS,
    DEPTHS,
    EXPANSIONS,
    KERNELS,
    STAGES,
    STEM_WIDTH,
    Block,
    MobileNetwork,
    Stages,
    layer_cost,
    sites,
    skeleton_cost,
    stem_halvings,
)
from ogl_ext.spaces.network import Network
from ogl_ext.spaces.plain_data import sketch

LAYERS = DEPTHS[-1]
SMALLEST: Stages = ((BLOCKS[0],) * DEPTHS[0],) * STAGES
LARGEST: Stages = ((BLOCKS[-1],) * DEPTHS[-1],) * STAGES
# The lists of the JSON form, with their lengths and their values.
LISTS = {
    "depths": (STAGES, DEPTHS),
    "ks": (STAGES * LAYERS, KERNELS),
    "ratios": (STAGES * LAYERS, EXPANSIONS),
}


def block_name(block: Block) -> str:
    return f"k{block.kernel} e{block.expansion}"


def _padded(blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    return blocks + BLOCKS[:1] * (LAYERS - len(blocks))


def _stage_decisions(stage: int) -> list[Decision]:
    names = tuple(map(block_name, BLOCKS))
    layers = (Decision(f"stage {stage} layer {layer + 1}", names) for layer in range(LAYERS))
    return [Decision(f"stage {stage} depth", tuple(map(str, DEPTHS))), *layers]


class MobileNetSpace(Space[Stages]):
    """`Size.channels` is the stem's width, and scales every other. `Size.cells` has no effect."""

    name = "mobilenet"
    decisions = tuple(each for stage in range(STAGES) for each in _stage_decisions(stage + 1))
    search_size = network_size = Size(cells=STAGES, channels=STEM_WIDTH)

    def stem_halvings(self, task: Task) -> int:
        return stem_halvings(task)

    def supernet(self, task: Task, size: Size) -> Network:
        return MobileNetwork(None, task, size.channels)

    def network(
        self, architecture: Stages, task: Task, size: Size, auxiliary: bool = False
    ) -> Network:
        return MobileNetwork(architecture, task, size.channels)

    def cost(self, architecture: Stages, task: Task, size: Size) -> Cost:
        stages = zip(sites(task, size.channels), architecture, strict=True)
        layers = (layer_cost(*pair) for stage in stages for pair in zip(*stage, strict=False))
        return total([skeleton_cost(task, size.channels), *layers])

    def encode(self, architecture: Stages) -> tuple[int, ...]:
        return tuple(
            choice
            for blocks in architecture
            for choice in (DEPTHS.index(len(blocks)), *map(BLOCKS.index, _padded(blocks)))
        )

    def decode(self, choices: Sequence[int]) -> Stages:
        rows = batched(choices, 1 + LAYERS, strict=True)
        return tuple(tuple(BLOCKS[i] for i in layers[: DEPTHS[depth]]) for depth, *layers in rows)

    def mutate(self, architecture: Stages, generator: torch.Generator) -> Stages:
        # A change to a layer beyond its stage's depth changes nothing.
        while (neighbour := super().mutate(architecture, generator)) == architecture:
            pass
        return neighbour

    def to_json(self, architecture: Stages) -> Any:
        layers = [block for blocks in architecture for block in _padded(blocks)]
        return {
            "depths": [len(blocks) for blocks in architecture],
            "ks": [block.kernel for block in layers],
            "ratios": [block.expansion for block in layers],
        }

    def from_json(self, value: Any) -> Stages:
        depths, kernels, expansions = (_read_list(value, name) for name in LISTS)
        layers = tuple(map(Block, kernels, expansions, strict=True))
        return tuple(layers[stage * LAYERS :][:depth] for stage, depth in enumerate(depths))


def _read_list(value: Any, name: str) -> list[int]:
    length, allowed = LISTS[name]
    entries = value.get(name) if isinstance(value, dict) else None
    if not isinstance(entries, list | tuple) or len(entries) != length:
        raise InputError(
            f"A mobilenet architecture is an object with the lists {', '.join(LISTS)}, and {name!r}"
            f" has {length} numbers; got {sketch(value if entries is None else entries)}."
        )
    for index, entry in enumerate(entries):
        if type(entry) is not int or entry not in allowed:
            raise InputError(
                f"Entry {index} of the mobilenet architecture's {name!r} is {brief(entry)}."
                f" Use one of {', '.join(map(str, allowed))}."
            )
    return list(entries)
