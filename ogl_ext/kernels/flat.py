"""Many tensors as one, so that the number of operations does not grow with their number."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Their values in logical order, end to end. Of a single contiguous tensor, this is a view."""
    return _flatten_dense_tensors(tensors)


def split_like(values: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The reverse of `joined`, as views of `values`. An empty tensor's part has one dimension."""
    return _unflatten_dense_tensors(values.view(-1), tensors)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    _pairwise(torch._foreach_copy_, targets, sources)


def subtract_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    _pairwise(torch._foreach_sub_, targets, sources)


def _pairwise(
    operation: Callable[[list[Tensor], list[Tensor]], object],
    targets: Sequence[Tensor],
    sources: Sequence[Tensor],
) -> None:
    # On CUDA, one pair whose strides differ would make every pair a launch of its own.
    by_layout: dict[bool, tuple[list[Tensor], list[Tensor]]] = {True: ([], []), False: ([], [])}
    for target, source in zip(targets, sources, strict=True):
        if target.numel():
            left, right = by_layout[target.is_contiguous()]
            left.append(target)
            right.append(source)
    for left, right in by_layout.values():
        if left:
            operation(left, right)


def portions[Item](
    items: Iterable[Item], cost: Callable[[Item], int], budget: int
) -> Iterator[list[Item]]:
    """Consecutive items that together cost at most `budget`, or one alone that costs more."""
    portion: list[Item] = []
    spent = 0
    for item in items:
        price = cost(item)
        if portion and spent + price > budget:
            yield portion
            portion, spent = [], 0
        portion.append(item)
        spent += price
    if portion:
        yield portion
