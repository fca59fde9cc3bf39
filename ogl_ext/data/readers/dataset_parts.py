"""What a `Dataset` tells of itself: the data sets in it, their classes and their transforms."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from ogl_ext.data.labels import class_name
from ogl_ext.data.wording import listed
from ogl_ext.errors import InputError


def path_to(dataset: Any, index: int) -> list[tuple[Any, int]]:
    """The data sets that an item passes through, outermost first, with its index in each."""
    path = [(dataset, index)]
    if isinstance(dataset, Subset):
        return path + path_to(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index := index % len(dataset))
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return path + path_to(dataset.datasets[part], index - start)
    return path


def declared_names(dataset: Any) -> list[object] | None:
    if isinstance(dataset, Subset):
        return declared_names(dataset.dataset)
    names = getattr(dataset, "classes", None)
    return list(names) if isinstance(names, list | tuple | np.ndarray) else None


def true_names(
    dataset: Any, labels: np.ndarray, origin: str
) -> tuple[np.ndarray, list[object] | None, list[str]]:
    """Labels and class names that belong together, and notes. `labels` has one per item."""
    if labels.dtype.kind in "US":
        return labels, declared_names(dataset), []
    members: dict[int, _Member] = {}
    owners = []
    for position, label in enumerate(labels.tolist()):
        source, index = path_to(dataset, position)[-1]
        if id(source) not in members:
            members[id(source)] = _Member(source)
        members[id(source)].items.append((index, int(label)))
        owners.append(members[id(source)])
    parts = list(members.values())
    if not any(part.names for part in parts):
        return labels, declared_names(dataset), []
    if all(part.names == parts[0].names and part.as_declared for part in parts):
        return labels, list(parts[0].names), []
    if not all(part.meaning for part in parts):
        return labels, None, [_numbers_note([part.meaning for part in parts], origin)]
    texts = np.array([part.meaning[int(n)] for part, n in zip(owners, labels, strict=True)])
    # One data set keeps the order of its labels. Joined ones are sorted by name.
    order: list[object] = [name for _, name in sorted(parts[0].meaning.items())]
    return texts, order if len(parts) == 1 else None, []


class _Member:
    """A data set that is not made of others, and the index and label of each item taken."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.names = [class_name(name) for name in declared_names(source) or ()]
        self.items: list[tuple[int, int]] = []

    @cached_property
    def _pairs(self) -> set[tuple[int, str]]:
        """Labels with the classes that their items are stored under. Empty if nothing tells."""
        stored = _stored_classes(self._source, self.names, [index for index, _ in self.items])
        return {(label, name) for (_, label), name in zip(self.items, stored, strict=False)}

    @cached_property
    def as_declared(self) -> bool:
        """Whether nothing suggests that the labels have left their names behind."""
        if self._pairs:
            return self._pairs <= set(enumerate(self.names))
        if getattr(self._source, "target_transform", None) is None:
            return True
        # Names that were written for the new labels fit those, and not the stored ones.
        used = {label for _, label in self.items}
        return used == set(range(len(self.names))) and hasattr(self._source, "targets")

    @cached_property
    def meaning(self) -> dict[int, str]:
        """The class of each label. Empty if some label has no name of its own."""
        if self.as_declared:
            declared = dict(enumerate(self.names))
            return declared if all(label in declared for _, label in self.items) else {}
        meaning = dict(self._pairs)
        return meaning if len(self._pairs) == len(meaning) == len(set(meaning.values())) else {}


def _stored_classes(source: Any, names: list[str], indices: list[int]) -> list[str]:
    """Each item's class before any remapping: by its folder, or by its stored number."""
    for holder in (source, *_wrapped(source)):
        try:
            root = holder.root
            folders = [Path(holder.samples[i][0]).relative_to(root).parts[0] for i in indices]
            if set(found := list(map(class_name, folders))) <= set(names):
                return found
        except AttributeError, TypeError, ValueError, LookupError:
            pass
        try:
            numbers = [int(holder.targets[index]) for index in indices]
            named = 0 <= min(numbers) <= max(numbers) < len(names)
            if named and len(holder.targets) == len(source):
                return [names[number] for number in numbers]
        except AttributeError, TypeError, ValueError, LookupError, RuntimeError:
            pass
    return []


def _wrapped(source: Any) -> Iterator[Any]:
    """A data set that `source` holds, and seems to pass on item for item."""
    for inner in getattr(source, "__dict__", {}).values():
        alike = isinstance(inner, Dataset) and declared_names(inner) == declared_names(source)
        if alike and hasattr(inner, "__len__") and len(inner) == len(source):
            yield inner


def _numbers_note(named: list[dict[int, str]], origin: str) -> str:
    seen: dict[int, str] = {}
    for meaning in named:
        for label, name in meaning.items():
            if seen.setdefault(label, name) != name:
                raise InputError(
                    f"{origin}: label {label} is each of the classes {listed([seen[label], name])} "
                    "in its parts, and another part has no class names that fit its labels. Give "
                    "every part a `classes` list, or return names as labels."
                )
    return (
        f"{origin}: the classes are called by their numbers, since its labels are merged, "
        "remapped or joined in a way that its class names do not cover. To name them, return "
        "names as labels."
    )
