"""The networks of a pretrained space: the supernet, and one slice alone."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from ogl_ext.errors import InputError
from ogl_ext.layers import Chain
from ogl_ext.spaces.base import Task
from ogl_ext.spaces.network import DropPath, Network, Outputs
from ogl_ext.spaces.pretrained.backbone import Backbone
from ogl_ext.spaces.pretrained.blocks import Block, Head, output_channels, resized


class Slice(NamedTuple):
    """An architecture: the hidden channels of each block up to its end, and those of its head.

    A width of 0 leaves the block out, or puts the classifier right behind the last block.
    """

    widths: tuple[int, ...]
    head: int


class Menu(NamedTuple):
    """The widths on offer, in rising order: for each block, and for the head at each end."""

    blocks: Sequence[Sequence[int]]
    heads: Mapping[int, Sequence[int]]

    def to_json(self) -> dict[str, Any]:
        return {"blocks": self.blocks, "heads": list(self.heads.items())}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Menu:
        return cls(value["blocks"], dict(value["heads"]))


def input_channels(backbone: Backbone, image_channels: int) -> list[int]:
    """Of each block, and then of what follows the last."""
    counts = [output_channels(backbone.stem, image_channels)]
    for block in backbone.blocks:
        counts.append(output_channels(block.body, counts[-1]))
    return counts


class SlicedNetwork(Network):
    """Every option has weights of its own, under the same name in the supernet and alone."""

    starts_aligned = True

    def __init__(self, backbone: Backbone, task: Task, holds: Menu | Slice) -> None:
        super().__init__(holds if isinstance(holds, Slice) else None)
        if isinstance(holds, Slice):
            holds = Menu([[width] for width in holds.widths], {len(holds.widths): [holds.head]})
        self._ends, inputs = list(holds.heads), input_channels(backbone, task.channels)
        self.stem = Chain(*resized(backbone.stem, task.channels))
        self.blocks = nn.ModuleDict(
            {
                f"{site}_{width}": Block(backbone.blocks[site], inputs[site], width)
                for site, widths in enumerate(holds.blocks)
                for width in filter(None, widths)
            }
        )
        self.heads = nn.ModuleDict(
            {
                f"{end}_{width}": Head(backbone.ends[end], inputs[end], width, task.classes)
                for end, widths in holds.heads.items()
                for width in widths
            }
        )

    @property
    def classifier(self) -> nn.Linear:
        """Of a stand-alone network."""
        (head,) = self.heads.values()
        return cast(Head, head).classifier

    def options_at(self, place: int) -> tuple[list[Block], list[Head]]:
        """The blocks and the heads that read the output of the first `place` blocks."""
        blocks, heads = (
            [option for key, option in table.items() if key.startswith(f"{place}_")]
            for table in (self.blocks, self.heads)
        )
        return cast(list[Block], blocks), cast(list[Head], heads)

    def embed(self, images: Tensor) -> tuple[Tensor, ...]:
        return (self._run_stem(self.stem, images),)

    def run(
        self,
        embedded: tuple[Tensor, ...],
        architecture: Hashable,
        gates: Tensor | None = None,
        drop_path: DropPath | None = None,
    ) -> Outputs:
        """The gates are those of the end, of each end's head, and of each block."""
        (x,), (widths, head) = embedded, cast(Slice, architecture)
        masks = drop_path.masks(len(widths), x) if drop_path else None
        for site, width in enumerate(widths):
            gate = None if gates is None else gates[1 + len(self._ends) + site]
            if width:
                block = _option(self.blocks, site, width)
                if masks and isinstance(block.shortcut, nn.Identity):
                    gate = masks[site] if gate is None else masks[site] * gate
                x = block(x, gate)
        logits = _option(self.heads, len(widths), head)(x)
        if gates is not None:
            logits = logits * gates[0] * gates[1 + self._ends.index(len(widths))]
        return Outputs(logits)

    def candidates(self) -> list[nn.Module]:
        return [*self.blocks.values(), *self.heads.values()]


def _option(table: nn.ModuleDict, place: int, width: int) -> nn.Module:
    if f"{place}_{width}" not in table:
        raise InputError(
            f"The supernet has no option of {width} channels behind block {place}. It holds only "
            "the widths that suit its search's limits."
        )
    return table[f"{place}_{width}"]
