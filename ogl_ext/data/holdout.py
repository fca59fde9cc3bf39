"""Stratified hold-outs that depend on the pictures alone: not on seeds, names or file order."""

from collections.abc import Callable, Sequence

import numpy as np

from ogl_ext.data.versions import FIRST
from ogl_ext.data.wording import listed
from ogl_ext.errors import InputError

# The share of each class that is held out, and the most images that takes in all.
_SHARES = {"test": (0.2, 10_000), "valid": (0.15, 5_000)}
_PURPOSES = {"train": "training", "valid": "validation", "test": "testing"}


def spread_classes(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """An order in which each class is spread evenly from start to end."""
    by_class = np.lexsort((keys, labels))
    counts = np.bincount(labels)
    sorted_labels = labels[by_class]
    rank = np.arange(len(labels)) - (np.cumsum(counts) - counts)[sorted_labels]
    return by_class[np.argsort(rank / counts[sorted_labels], kind="stable")]


def complete_splits(
    given: dict[str, np.ndarray],
    labels: np.ndarray,
    keys: np.ndarray,
    classes: Sequence[str],
    origin: str,
    sample: Callable[[int], str],
    version: int,
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Positions for "train", "valid" and "test", which share no picture, and notes on how."""
    splits = dict(given)
    notes = [] if version == FIRST else remove_disputed(splits, labels, keys, classes, sample)
    if "test" in splits and not len(splits["test"]):
        raise InputError(f"{origin}: no test image is left. {notes[0]}")
    notes += _remove_copies(splits, keys)
    if "valid" in splits and not len(splits["valid"]):
        del splits["valid"]
    missing = [name for name in _SHARES if name not in splits]
    train = splits["train"]
    counts = np.bincount(labels[train], minlength=len(classes))
    _check_counts(counts, missing, classes, origin, notes)

    identities = keys.copy()
    shares = {name: min(_SHARES[name][0], _SHARES[name][1] / len(train)) for name in missing}
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in (*missing, "train")}
    by_class = train[np.lexsort((keys[train], labels[train]))]
    for label, members in enumerate(np.split(by_class, np.cumsum(counts)[:-1])):
        # Copies of one picture have one key, and go to one split together.
        distinct, group = np.unique(keys[members], return_inverse=True)
        if len(distinct) <= len(missing):
            identities[members] += np.arange(len(members), dtype=np.uint64)
            group = np.arange(len(members))
            notes.append(
                f"Class {classes[label]!r} holds only copies of the same pictures, so its "
                "held-out accuracy means little."
            )
        start = 0
        for name in missing:
            stop = start + max(1, round(shares[name] * (group[-1] + 1)))
            pieces[name].append(members[(start <= group) & (group < stop)])
            start = stop
        pieces["train"].append(members[group >= start])
    splits.update({name: np.concatenate(parts) for name, parts in pieces.items()})

    # In the first version, a picture filed under two classes may have gone to two splits.
    notes += _remove_copies(splits, identities)
    if not len(splits["valid"]) or len(np.unique(labels[splits["train"]])) < len(classes):
        raise InputError(
            f"{origin}: the same pictures are filed under several classes, which leaves too few "
            "to split. Give each picture one class."
        )
    if missing:
        held = " and ".join(f"{len(splits[name]):,} for {_PURPOSES[name]}" for name in missing)
        notes.append(f"Images held out, evenly from each class: {held}.")
    return splits, notes


def remove_disputed(
    splits: dict[str, np.ndarray],
    labels: np.ndarray,
    keys: np.ndarray,
    classes: Sequence[str],
    sample: Callable[[int], str],
) -> list[str]:
    """Leave out every picture that has two classes, since nothing says which is right."""
    order = np.lexsort((labels, keys))
    earlier, later = order[:-1], order[1:]
    clashes = (keys[earlier] == keys[later]) & (labels[earlier] != labels[later])
    if not clashes.any():
        return []
    earlier, later = earlier[clashes], later[clashes]
    disputed = np.isin(keys, keys[earlier])
    splits.update({name: members[~disputed[members]] for name, members in splits.items()})
    names = listed(classes[label] for label in np.unique(labels[disputed]))
    return [
        f"Pictures left out because they are filed under several classes ({names}): "
        f"{len(np.unique(keys[earlier])):,}, such as {sample(earlier[0])} and {sample(later[0])}. "
        "Give each picture one class."
    ]


def _remove_copies(splits: dict[str, np.ndarray], keys: np.ndarray) -> list[str]:
    """Leave each picture in one split: testing if it is there, or else validation."""
    notes = []
    for kept, thinned in (("test", "valid"), ("test", "train"), ("valid", "train")):
        if kept in splits and thinned in splits:
            copies = np.isin(keys[splits[thinned]], keys[splits[kept]])
            splits[thinned] = splits[thinned][~copies]
            if copies.any():
                notes.append(
                    f"Images left out of {_PURPOSES[thinned]}, as copies of images for "
                    f"{_PURPOSES[kept]}: {copies.sum():,}."
                )
    return notes


def _check_counts(
    counts: np.ndarray, missing: list[str], classes: Sequence[str], origin: str, notes: list[str]
) -> None:
    small = np.flatnonzero(counts <= len(missing))
    if not len(small):
        return
    short = ", ".join(f"{classes[label]!r} has {counts[label]}" for label in small[:5].tolist())
    more = f", and so do {len(small) - 5:,} more classes" if len(small) > 5 else ""
    purposes = ", ".join(_PURPOSES[name] for name in ("train", *missing))
    problem = f"{origin}: too few images to split: class {short}{more}."
    need = f"Each class needs at least {len(missing) + 1} ({purposes})."
    raise InputError(" ".join([problem, *notes, need, "Add images, or remove the class."]))
