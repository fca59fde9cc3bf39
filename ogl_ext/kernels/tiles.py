"""The twin's batches: the rows and vectors of many slots, cut into tiles of equal width.

Tiles let slots of any sizes share each operation, and split a long sum among a GPU's blocks.
Their order is built on the device, and their sums have a fixed order.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce

import torch
from torch import Tensor

from ogl_ext.kernels.bases import PANEL, Bases
from ogl_ext.kernels.flat import copy_each, portions

# A slot's vector, in parts. A number stands for that many columns whose tensor has no gradient.
Vector = Sequence[Tensor | int]

_TILE = 8 * PANEL
# These bound the working memory: the values that are loaded at a time, and the values and the
# number of the small matrices that are solved together.
_LOADED_VALUES = 2**22
_SOLVED_VALUES = 2**21
_SOLVED_SLOTS = 1024


class Batch:
    """Whole slots of one capacity, or a single large slot, which is then loaded in pieces.

    `starts` has each piece's first column. A piece's rows are (tiles, capacity, width), and its
    vectors are (tiles, 1, width), with zeros after each slot's end.
    """

    def __init__(self, bases: Bases, vectors: Mapping[int, Vector]) -> None:
        shapes = [bases.shapes[slot] for slot in vectors]
        self._device, self._dtype = bases.rows.device, bases.working_dtype
        self._capacity = shapes[0].capacity
        self._sizes = [shape.size for shape in shapes]
        self._stored = [bases.slot_rows(slot) for slot in vectors]
        self._parts = [list(_placed(vector)) for vector in vectors.values()]
        self._width = min(_TILE, PANEL * max(shape.panels for shape in shapes))
        self._span = _TILE * max(1, _LOADED_VALUES // (_TILE * (self._capacity + 1)))
        self.starts = range(0, max(self._sizes), self._span)
        self._loaded: dict[str, Tensor] = {}  # only if one piece is all

    def rows(self, start: int) -> Tensor:
        if "rows" in self._loaded:
            return self._loaded["rows"]
        panels, places, stored = self._room_for_rows(start)
        copy_each(places, stored)
        rows = panels.transpose(1, 2).to(self._dtype, memory_format=torch.contiguous_format)
        return self._keep("rows", rows.flatten(2))

    def vectors(self, start: int) -> Tensor:
        if "vectors" in self._loaded:
            return self._loaded["vectors"]
        tiles, places, parts = self._room_for_vectors(start)
        copy_each(places, parts)
        return self._keep("vectors", tiles.to(self._dtype))

    def present(self, start: int) -> Tensor:
        """1 in the columns that the vectors have, and 0 in the others."""
        tiles, places, _ = self._room_for_vectors(start)
        if places:
            torch._foreach_add_(places, 1)
        return tiles

    def store_rows(self, start: int, rows: Tensor) -> None:
        panels, places, stored = self._room_for_rows(start)
        panels.copy_(rows.unflatten(2, (-1, PANEL)).transpose(1, 2))
        copy_each(stored, places)

    def store_vectors(self, start: int, vectors: Tensor) -> None:
        """Their parts must be contiguous."""
        tiles, places, parts = self._room_for_vectors(start)
        tiles.copy_(vectors)
        copy_each(parts, places)

    def largest(self) -> Tensor:
        """Each vector's largest magnitude, or NaN if it has one: (slots, 1, 1)."""
        of_tiles = [self.vectors(start).abs().amax((1, 2)) for start in self.starts]
        if len(self._sizes) == 1:
            return torch.cat(of_tiles).amax().view(1, 1, 1)
        return torch.where(self._owns, of_tiles[0], 0).amax(1).view(-1, 1, 1)

    def dots(self, left: Tensor, right: Tensor) -> Tensor:
        """Of each row of `left` with each of `right`, summed over each slot's tiles."""
        products = left @ right.mT
        if len(self._sizes) == 1:
            return products.sum(0, keepdim=True)
        # Times 0, a value that is not finite would reach the other slots.
        sums = self._summing @ products.nan_to_num_().flatten(1)
        return sums.unflatten(1, products.shape[1:])

    def spread(self, values: Tensor, tiles: Tensor) -> Tensor:
        """For each of `tiles`, its slot's entry of `values`."""
        if len(self._sizes) == 1:
            return values.expand(len(tiles), -1, -1)
        return values.index_select(0, self._owners)

    def without(self, vectors: Tensor, amounts: Tensor, rows: Tensor) -> Tensor:
        """`vectors`, less these amounts of their slots' `rows`."""
        return torch.baddbmm(vectors, self.spread(amounts, rows), rows, alpha=-1)

    @cached_property
    def _owners(self) -> Tensor:
        slots = torch.arange(len(self._sizes), device=self._device)
        return torch.cat([slot.expand(n) for slot, n in zip(slots, self._tiles(0), strict=True)])

    @cached_property
    def _owns(self) -> Tensor:
        return torch.arange(len(self._sizes), device=self._device)[:, None] == self._owners

    @cached_property
    def _summing(self) -> Tensor:
        return self._owns.to(self._dtype)

    def _keep(self, name: str, tiles: Tensor) -> Tensor:
        if len(self.starts) == 1:
            self._loaded[name] = tiles
        return tiles

    def _tiles(self, start: int) -> list[int]:
        return [-(-min(size - start, self._span) // self._width) for size in self._sizes]

    def _room_for_rows(self, start: int) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Zeroed tiles in the stored order; each slot's place in them; and what belongs there."""
        tiles, capacity = self._tiles(start), self._capacity
        room = self._stored[0].new_zeros(sum(tiles) * capacity * self._width)
        stored = self._stored
        if len(self.starts) > 1:
            stored = [stored[0][start * capacity : (start + self._span) * capacity]]
        places, first = [], 0
        for rows, count in zip(stored, tiles, strict=True):
            places.append(room[first : first + rows.numel()])
            first += count * capacity * self._width
        return room.view(sum(tiles), -1, capacity, PANEL), places, stored

    def _room_for_vectors(self, start: int) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The same for the parts of the vectors."""
        tiles = self._tiles(start)
        room = self._stored[0].new_zeros(sum(tiles) * self._width)
        places, parts, origin = [], [], -start
        for placed, count in zip(self._parts, tiles, strict=True):
            for column, part in placed:
                size = part.numel()
                low, high = max(column, start), min(column + size, start + self._span)
                if low < high:
                    places.append(room[origin + low : origin + high])
                    parts.append(part if high - low == size else part[low - column : high - column])
            origin += count * self._width
        return room.view(-1, 1, self._width), places, parts


class Group:
    """Slots of one limit and capacity, whose small matrices therefore stack."""

    def __init__(self, bases: Bases, vectors: Mapping[int, Vector]) -> None:
        self.bases, self._vectors = bases, vectors
        _, self.limit, self.capacity = bases.shapes[next(iter(vectors))]
        self._portions = list(portions(vectors, self._values, _LOADED_VALUES))

    def batches(self, *per_slot: Tensor) -> Iterator[tuple[Batch, list[Tensor]]]:
        """Each batch, with its entries of `per_slot`. Only a lone batch stays loaded."""
        first = 0
        for slots in self._portions:
            batch = self._lone if len(self._portions) == 1 else self._batch(slots)
            yield batch, [tensor[first : first + len(slots)] for tensor in per_slot]
            first += len(slots)

    def small_state(self) -> tuple[Tensor, Tensor]:
        """Copies of the spectra, (slots, 1 + capacity, capacity), and of the counts."""
        return torch.stack(self._spectra), torch.stack(self._counts)

    def store_small_state(self, spectra: Tensor, counts: Tensor) -> None:
        copy_each(self._spectra, spectra.unbind())
        copy_each(self._counts, counts.unbind())

    @cached_property
    def _spectra(self) -> list[Tensor]:
        return [self.bases.spectrum(slot) for slot in self._vectors]

    @cached_property
    def _counts(self) -> list[Tensor]:
        return [self.bases.counts[slot] for slot in self._vectors]

    @cached_property
    def _lone(self) -> Batch:
        return Batch(self.bases, self._vectors)

    def _batch(self, slots: list[int]) -> Batch:
        return Batch(self.bases, {slot: self._vectors[slot] for slot in slots})

    def _values(self, slot: int) -> int:
        return -(-self.bases.shapes[slot].size // _TILE) * _TILE * (self.capacity + 1)


def rounds(bases: Bases, vectors: Mapping[int, Vector]) -> Iterator[list[Group]]:
    """The slots that have a basis, in groups, as many at a time as one solve should take."""
    slots = [slot for slot in vectors if bases.shapes[slot].capacity]
    side = 1 + max((bases.shapes[slot].capacity for slot in slots), default=0)
    count = min(_SOLVED_SLOTS, _SOLVED_VALUES // side**2)
    for first in range(0, len(slots), count):
        groups: dict[tuple[int, ...], dict[int, Vector]] = defaultdict(dict)
        for slot in slots[first : first + count]:
            groups[bases.shapes[slot][1:]][slot] = vectors[slot]
        yield [Group(bases, members) for members in groups.values()]


def total(of_pieces: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, of_pieces)


def _placed(vector: Vector) -> Iterator[tuple[int, Tensor]]:
    """Each tensor, flattened, after its first column."""
    column = 0
    for part in vector:
        if isinstance(part, int):
            column += part
        else:
            yield column, part if part.dim() == 1 else part.reshape(-1)
            column += part.numel()
