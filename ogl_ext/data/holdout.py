"""Stratified hold-outs that depend on the pictures alone: not on seeds, names or file order."""

from collections.abc import Sequence

import numpy as np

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
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Positions for "train", "valid" and "test", which share no picture, and notes on how."""
    splits, notes = dict(given), []
    for kept, thinned in (("test", "valid"), ("test", "train"), ("valid", "train")):
        if kept in splits and thinned in splits:
            copies = np.isin(keys[splits[thinned]], keys[splits[kept]])
            splits[thinned] = splits[thinned][~copies]
            if copies.any():
                notes.append(
                    f"{copies.sum():,} images for {_PURPOSES[thinned]} are left out, because "
                    f"they are also among those for {_PURPOSES[kept]}."
                )
            if thinned == "valid" and copies.all():
                del splits[thinned]
    missing = [name for name in _SHARES if name not in splits]
    train = splits["train"]
    counts = np.bincount(labels[train], minlength=len(classes))
    _check_counts(counts, missing, classes, origin, notes)

    shares = {name: min(_SHARES[name][0], _SHARES[name][1] / len(train)) for name in missing}
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in (*missing, "train")}
    by_class = train[np.lexsort((keys[train], labels[train]))]
    for label, members in enumerate(np.split(by_class, np.cumsum(counts)[:-1])):
        # Copies of one picture have one key, and go to one split together.
        distinct, group = np.unique(keys[members], return_inverse=True)
        groups = len(distinct)
        if groups <= len(missing):
            groups, group = len(members), np.arange(len(members))
            notes.append(
                f"Class {classes[label]!r} holds only copies of the same pictures, so its "
                "held-out accuracy means little."
            )
        start = 0
        for name in missing:
            stop = start + max(1, round(shares[name] * groups))
            pieces[name].append(members[(start <= group) & (group < stop)])
            start = stop
        pieces["train"].append(members[group >= start])
    splits.update({name: np.concatenate(parts) for name, parts in pieces.items()})
    if missing:
        held = " and ".join(f"{len(splits[name]):,} for {_PURPOSES[name]}" for name in missing)
        notes.append(f"Images held out, evenly from each class: {held}.")
    return splits, notes


def _check_counts(
    counts: np.ndarray, missing: list[str], classes: Sequence[str], origin: str, notes: list[str]
) -> None:
    small = np.flatnonzero(counts <= len(missing))
    if not len(small):
        return
    listed = ", ".join(f"{classes[label]!r} has {counts[label]}" for label in small[:5])
    more = f", and so do {len(small) - 5:,} more classes" if len(small) > 5 else ""
    purposes = ", ".join(_PURPOSES[name] for name in ("train", *missing))
    raise InputError(
        " ".join(
            [
                f"{origin}: too few images to split: class {listed}{more}.",
                *notes,
                f"Each class needs at least {len(missing) + 1} ({purposes}).",
                "Add images, or remove the class.",
            ]
        )
    )
