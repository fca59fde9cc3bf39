"""What a `Dataset` tells of itself: the data sets in it, their classes and their transforms."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
    members: dict[int, list[tuple[int, int]]] = defaultdict(list)
    sources = {}
    for position in range(len(labels)):
        source, index = path_to(dataset, position)[-1]
        sources[id(source)] = source
        members[id(source)].append((position, index))
    meanings = {
        key: _meanings(sources[key], [(index, int(labels[at])) for at, index in items])
        for key, items in members.items()
    }
    lists = [declared_names(source) for source in sources.values()]
    if len(sources) > 1 and not any(lists):
        return labels, declared_names(dataset), []
    if not any(lists) or all(
        meaning is _AS_DECLARED and names == lists[0] and names
        for meaning, names in zip(meanings.values(), lists, strict=True)
    ):
        return labels, lists[0], []
    for key, names in zip(sources, lists, strict=True):
        if meanings[key] is _AS_DECLARED:
            used = {int(labels[at]) for at, _ in members[key]}
            fits = names and used <= set(range(len(names)))
            meanings[key] = {n: class_name(names[n]) for n in used} if names and fits else None
    if None in meanings.values():
        return labels, None, [_numbers_note([m for m in meanings.values() if m], origin)]
    texts = [""] * len(labels)
    for key, items in members.items():
        for position, _ in items:
            texts[position] = (meanings[key] or {})[int(labels[position])]
    # One data set keeps the order of its labels. Joined ones are sorted by name.
    only = next(iter(meanings.values())) if len(meanings) == 1 else None
    return np.array(texts), [name for _, name in sorted(only.items())] if only else None, []


_AS_DECLARED: dict[int, str] = {}


def _meanings(source: Any, items: Sequence[tuple[int, int]]) -> dict[int, str] | None:
    """The class of each label, from pairs of an index and its label. None if nothing tells."""
    names = [class_name(name) for name in declared_names(source) or ()]
    stored = _stored_classes(source, names, [index for index, _ in items]) if names else None
    if stored is None:
        remapped = names and getattr(source, "target_transform", None) is not None
        fits = {label for _, label in items} == set(range(len(names)))
        # Names that were written for the new labels no longer fit the stored ones.
        rewritten = fits and hasattr(source, "targets")
        return None if remapped and not rewritten else _AS_DECLARED
    pairs = {(label, name) for (_, label), name in zip(items, stored, strict=True)}
    if all(0 <= label < len(names) and names[label] == name for label, name in pairs):
        return _AS_DECLARED
    one_to_one = len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})
    return dict(pairs) if one_to_one else None


def _stored_classes(source: Any, names: list[str], indices: list[int]) -> list[str] | None:
    """Each item's class before any remapping: by its folder, or by its stored number."""
    for holder in (source, *_wrapped(source)):
        try:
            root = holder.root
            folders = [Path(holder.samples[i][0]).relative_to(root).parts[0] for i in indices]
            if set(found := list(map(class_name, folders))) <= set(names):
                return found
        except (AttributeError, TypeError, ValueError, LookupError):
            pass
        try:
            numbers = [int(holder.targets[index]) for index in indices]
            if len(holder.targets) == len(source) and 0 <= min(numbers) <= max(numbers) < len(
                names
            ):
                return [names[number] for number in numbers]
        except (AttributeError, TypeError, ValueError, LookupError, RuntimeError):
            pass
    return None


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
