"""Which blocks of a pretrained model are kept, how wide each is, and where the network ends."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import prod
from reprlib import repr as brief
from typing import Any, NamedTuple

import torch
from torch import nn

from ogl_ext.errors import InputError
from ogl_ext.layers import Chain
from ogl_ext.spaces.base import Cost, Decision, Size, Space, Task, pick
from ogl_ext.spaces.cost import measure, total
from ogl_ext.spaces.network import Network
from ogl_ext.spaces.plain_data import sketch
from ogl_ext.spaces.pretrained.backbone import Backbone, outline, stride_of
from ogl_ext.spaces.pretrained.blocks import Block, Head, Template, output_channels, resized
from ogl_ext.spaces.pretrained.draws import Load, draw_near_limit, menu_for, nearest
from ogl_ext.spaces.pretrained.network import Menu, Slice, SlicedNetwork, input_channels

PREFIX = "timm/"
_SHARES = (1 / 16, 1 / 10, 1 / 7, 1 / 5, 2 / 7, 2 / 5, 4 / 7, 3 / 4)
_DRAWS_FOR_A_MENU = 200


class Piece(NamedTuple):
    """A part of a network whose cost does not depend on the other parts."""

    kind: str  # stem, block or head
    place: int = 0
    width: int = 0


def _widths(full: int) -> list[int]:
    """Vector units like multiples of 16, or at least of 8."""
    steps = ((share * full, 8 if share * full < 32 else 16) for share in _SHARES)
    return sorted({min(max(round(wish / step), 1) * step, full) for wish, step in steps} | {full})


def _block_widths(block: Template) -> list[int]:
    return [0] * block.can_skip + (_widths(block.hidden) if block.can_narrow else [block.hidden])


@cache
def whole_menu(model: str) -> Menu:
    backbone = outline(model)
    heads = {
        end: [0, *(_widths(output_channels(front, 0)) if front else ())]
        for end, front in backbone.ends.items()
    }
    return Menu(list(map(_block_widths, backbone.blocks)), heads)


def build_piece(model: str, task: Task, piece: Piece) -> tuple[nn.Module, tuple[int, int, int]]:
    """The piece alone, with random weights, and the shape of its input."""
    backbone, (kind, place, width) = outline(model), piece
    if kind == "stem":
        stem = Chain(*resized(backbone.stem, task.channels))
        return stem, (task.channels, task.height, task.width)
    before = [*backbone.stem, *(layer for each in backbone.blocks[:place] for layer in each.body)]
    stride, inputs = prod(map(stride_of, before)), input_channels(backbone, task.channels)[place]
    shape = inputs, -(-task.height // stride), -(-task.width // stride)
    if kind == "head":
        return Head(backbone.ends[place], inputs, width, task.classes), shape
    return Block(backbone.blocks[place], inputs, width), shape


@lru_cache(maxsize=4096)
def _piece_cost(model: str, task: Task, piece: Piece) -> Cost:
    with torch.random.fork_rng(devices=[]):
        module, shape = build_piece(model, task, piece)
    return measure(module, *shape)


class PretrainedSpace(Space[Slice]):
    """`Size` has no effect. Any slice can be built alone; `menu` is what the supernet holds."""

    search_size = network_size = Size(cells=1, channels=1)
    has_size = False

    def __init__(self, model: str, menu: Menu | None = None) -> None:
        self.model, self.name = model, PREFIX + model
        self._whole = whole_menu(model)
        self.menu = menu or self._whole
        self._ends = list(self.menu.heads)
        offers: dict[str, Sequence[int]] = {"end": self._ends}
        offers |= {f"head after block {end}": widths for end, widths in self.menu.heads.items()}
        offers |= {f"block {site}": widths for site, widths in enumerate(self.menu.blocks, 1)}
        self._offers: list[Sequence[int]] = list(offers.values())
        self.decisions = tuple(Decision(n, tuple(map(str, each))) for n, each in offers.items())

    def parts(self, task: Task, architecture: Any = None) -> tuple[Backbone, Task, Menu | Slice]:
        """What a network is built from; without an architecture, the supernet."""
        return outline(self.model), task, architecture or self.menu

    def supernet(self, task: Task, size: Size) -> Network:
        return SlicedNetwork(*self.parts(task))

    def network(
        self, architecture: Slice, task: Task, size: Size, auxiliary: bool = False
    ) -> Network:
        return SlicedNetwork(*self.parts(task, architecture))

    def every_piece(self) -> list[Piece]:
        blocks, heads = enumerate(self._whole.blocks), self._whole.heads.items()
        return [
            *[Piece("stem")] * bool(outline(self.model).stem),
            *(Piece("block", site, width) for site, widths in blocks for width in widths if width),
            *(Piece("head", end, width) for end, widths in heads for width in widths),
        ]

    def pieces(self, architecture: Slice) -> list[Piece]:
        widths, head = architecture
        stem = [Piece("stem")] * bool(outline(self.model).stem)
        blocks = (Piece("block", site, width) for site, width in enumerate(widths) if width)
        return [*stem, *blocks, Piece("head", len(widths), head)]

    def cost(self, architecture: Slice, task: Task, size: Size) -> Cost:
        return total(_piece_cost(self.model, task, each) for each in self.pieces(architecture))

    def shares(self, architecture: Slice) -> list[tuple[str, int, int]]:
        """Each part's name, its width, and its width in the whole model."""
        widths, head = architecture
        blocks = [(f"block {i + 1}", n, self._whole.blocks[i][-1]) for i, n in enumerate(widths)]
        return [*blocks, ("head", head, self._whole.heads[len(widths)][-1])]

    def even_slices(self) -> list[Slice]:
        """Those on the menu whose blocks and head all keep about the same share."""
        whole = self._whole
        return [
            Slice(
                tuple(
                    nearest(widths, share * full[-1])
                    for widths, full in zip(self.menu.blocks[:end], whole.blocks, strict=False)
                ),
                nearest(heads, share * whole.heads[end][-1]),
            )
            for end, heads in self.menu.heads.items()
            for share in (*_SHARES[2:], 1)
        ]

    def confined_to(self, loads: Sequence[Load], needed: Sequence[Slice] = ()) -> PretrainedSpace:
        """Every option has its own weights, so those that the limits rule out would be waste."""
        generator, whole = torch.Generator().manual_seed(0), self._whole
        groups = [
            [draw_near_limit(whole, whole, load, generator) for _ in range(_DRAWS_FOR_A_MENU)]
            for load in loads
        ]
        menu = menu_for(whole, [needed, *(list(filter(None, group)) for group in groups)])
        return PretrainedSpace(self.model, menu)

    def draw_within(
        self, allows: Callable[[Slice], bool], load: Load, generator: torch.Generator
    ) -> Slice | None:
        drawn = draw_near_limit(self.menu, self._whole, load, generator)
        return drawn if drawn and allows(drawn) else None

    def encode(self, architecture: Slice) -> tuple[int, ...]:
        """A width that is not on the menu counts as the nearest one that is."""
        (widths, head), end = architecture, len(architecture.widths)
        heads = [head * (each == end) for each in self._ends]
        values = [end, *heads, *widths, *[0] * len(self.menu.blocks)]
        return tuple(
            min(range(len(offer)), key=lambda index: abs(offer[index] - value))
            for offer, value in zip(self._offers, values, strict=False)
        )

    def decode(self, choices: Sequence[int]) -> Slice:
        end, *rest = (offer[index] for offer, index in zip(self._offers, choices, strict=True))
        return Slice(tuple(rest[len(self._ends) :][:end]), rest[choices[0]])

    def mutate(self, architecture: Slice, generator: torch.Generator) -> Slice:
        """One width, or the end, moves to the next on the menu."""
        return self._stepped(architecture, (-1, 1), generator)

    def exchange(self, architecture: Slice, generator: torch.Generator) -> Slice:
        """One part shrinks and one grows, which at a limit is the only way to gain."""
        return self._stepped(self._stepped(architecture, (-1,), generator), (1,), generator)

    def _stepped(self, start: Slice, steps: Sequence[int], generator: torch.Generator) -> Slice:
        choices, first_block = list(self.encode(start)), 1 + len(self._ends)
        in_use = [0, 1 + choices[0], *range(first_block, first_block + len(start.widths))]
        moves = [
            (index, choices[index] + step)
            for index in in_use
            for step in steps
            if 0 <= choices[index] + step < len(self._offers[index])
        ]
        if moves:
            index, choice = moves[pick(len(moves), generator)]
            choices[index] = choice
        return self.decode(choices)

    def to_json(self, architecture: Slice) -> Any:
        return {"model": self.model, "widths": list(architecture.widths), "head": architecture.head}

    def from_json(self, value: Any) -> Slice:
        if not isinstance(value, dict) or not isinstance(value.get("widths"), list | tuple):
            raise InputError(
                "A slice of a pretrained model is an object with its 'model', a list of 'widths' "
                f"and a 'head'; got {sketch(value)}."
            )
        if (model := value.get("model", self.model)) != self.model:
            raise InputError(f"This is a slice of {brief(model)}, and not of {self.model}.")
        widths, head = value["widths"], value.get("head")
        if len(widths) not in self._whole.heads:
            raise InputError(
                f"The slice has {len(widths)} widths, but {self.model} can end only after "
                f"{', '.join(map(str, self._whole.heads))} blocks."
            )
        for site, (width, block) in enumerate(
            zip(widths, outline(self.model).blocks, strict=False)
        ):
            least = 1 if block.can_narrow else block.hidden
            _check_width(f"block {site + 1}", width, least, block.hidden, block.can_skip)
        _check_width("the head", head, 0, self._whole.heads[len(widths)][-1], True)
        return Slice(tuple(widths), value["head"])


def _check_width(part: str, width: Any, least: int, most: int, can_skip: bool) -> None:
    if type(width) is not int or not (least <= width <= most or (can_skip and width == 0)):
        raise InputError(
            f"The width of {part} is {brief(width)}. Use a whole number from {least} to {most}"
            + (", or 0 to leave it out." if can_skip and least else ".")
        )
