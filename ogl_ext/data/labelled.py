"""Labelled images in the terms of a trained model: its preprocessing and its classes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ogl_ext.data.holdout import remove_disputed
from ogl_ext.data.images import Part, SampleNames, Skipped, Source
from ogl_ext.data.labels import are_integers
from ogl_ext.data.preprocessing import Preprocessing
from ogl_ext.data.readers import DataSource, Request, read_source, source_name
from ogl_ext.data.split import Pool, Split
from ogl_ext.data.versions import FIRST, NEWEST
from ogl_ext.data.wording import listed
from ogl_ext.data.workers import Progress
from ogl_ext.errors import InputError

UNKNOWN = -1


class Labelled(NamedTuple):
    name: str
    split: str  # "train", "valid", "test" or "all"
    images: Split  # labelled with indices into the model's classes
    skipped: Sequence[Skipped]
    notes: Sequence[str]


def read_labelled(
    source: DataSource,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    *,
    class_levels: Sequence[int | None] = (None,),
    skip_unknown: bool = False,
    progress: Progress | None = None,
) -> Labelled:
    """The source's test split, or all of it if it has none. Nothing is held out.

    The first of `class_levels` that gives the model's classes is used.
    """
    own = preprocessing.reader_version
    # An older model can be scored on newer layouts, such as tables. Its pixels stay as they were.
    versions = dict.fromkeys([NEWEST, own] if isinstance(source, str | PathLike) else [own])
    request = Request(progress, preprocessing.value_range, model_version=own)
    first, *others = (
        replace(request, version=version, class_level=level)
        for version in versions
        for level in class_levels
    )

    def read(request: Request) -> Labelled:
        found = read_source(source, request)
        return _scored(source_name(source), found, preprocessing, classes, skip_unknown)

    try:
        return read(first)
    except InputError:
        for other in others:
            with suppress(InputError):
                return read(other)
        raise


def match_classes(names: Sequence[str], classes: Sequence[str], notes: list[str]) -> np.ndarray:
    """Each name's index in `classes`, or UNKNOWN. Bare numbers count through named classes."""
    index = {name: position for position, name in enumerate(classes)}
    if are_integers(names) and not any(are_integers([name]) for name in classes):
        numbers = [int(name) for name in names]
        if all(number in range(len(classes)) for number in numbers):
            notes.append(
                "The labels are numbers, taken to follow the order of the model's classes: "
                f"0 is {classes[0]!r}, 1 is {classes[1]!r}."
            )
            return np.array(numbers, np.int64)
    return np.array([index.get(name, UNKNOWN) for name in names], np.int64)


def unknown_classes(origin: str, names: Sequence[str], classes: Sequence[str]) -> str:
    spellings = {name.casefold(): name for name in classes}
    close = get_close_matches(names[0].casefold(), spellings, n=1, cutoff=0.8)
    hint = f" Is {names[0]!r} meant to be {spellings[close[0]]!r}?" if close else ""
    return (
        f"{origin}: has classes that the model does not know: {listed(names)}. The model's are "
        f"{listed(classes)}.{hint}"
    )


def _scored(
    name: str,
    found: Source,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    skip_unknown: bool,
) -> Labelled:
    notes, tested = list(found.notes), "test" in found.parts
    parts = [found.parts["test"]] if tested else list(found.parts.values())
    for part in parts:
        channels = {part.images.channels, preprocessing.channels}
        if len(channels) > 1 and channels != {1, 3}:
            raise InputError(
                f"{part.origin}: images have {part.images.channels} channels, but the model takes "
                f"{preprocessing.channels}. Store them as the training images were."
            )
        notes += part.images.notes
    labels = np.concatenate([match_classes(p.classes, classes, notes)[p.labels] for p in parts])
    pool = Pool([part.images for part in parts], labels, preprocessing, SampleNames(parts))
    kept, skipped = labels != UNKNOWN, _skipped_among(found, parts)
    if not kept.all():
        strangers = _class_names(parts)[~kept].tolist()
        if not (skip_unknown and kept.any()):
            advice = ", or leave them out with --skip-unknown" if kept.any() else ""
            problem = unknown_classes(name, strangers, classes)
            raise InputError(" ".join([problem, f"Name them as the model does{advice}.", *notes]))
        skipped += [
            {"file": pool.name(position), "reason": f"the model has no class {stranger!r}"}
            for position, stranger in zip(np.flatnonzero(~kept).tolist(), strangers, strict=True)
        ]
    if tested and "train" in found.parts and preprocessing.reader_version > FIRST:
        disputed = _disputed_in_test(found.parts)
        skipped += [
            {"file": pool.name(position), "reason": "the same picture has another class too"}
            for position in np.flatnonzero(disputed & kept).tolist()
        ]
        kept &= ~disputed
        if not kept.any():
            raise InputError(
                f"{name}: every test picture is also filed under another class. Give each picture "
                "one class, or give the test images alone."
            )
    if not tested and len(parts) > 1:
        notes.append("There is no test split, so both others are scored. --split chooses one.")
    images = Split(pool, np.flatnonzero(kept))
    return Labelled(name, "test" if tested else "all", images, skipped, list(dict.fromkeys(notes)))


def _class_names(parts: Sequence[Part]) -> np.ndarray:
    return np.concatenate([np.array(part.classes, object)[part.labels] for part in parts])


def _skipped_among(found: Source, scored: Sequence[Part]) -> list[Skipped]:
    """Less the files in the folders of splits that are not scored."""
    own = [Path(part.origin) for part in scored]
    others = {Path(part.origin) for part in found.parts.values()}
    others -= {folder for origin in own for folder in (origin, *origin.parents)}
    return [entry for entry in found.skipped if others.isdisjoint(Path(entry["file"]).parents)]


def _disputed_in_test(splits: Mapping[str, Part]) -> np.ndarray:
    """A mask of the test images that a search leaves out, so that the two give one accuracy."""
    parts = [splits["test"], *(part for name, part in splits.items() if name != "test")]
    names, labels = np.unique(_class_names(parts), return_inverse=True)
    keys = np.concatenate([part.images.keys for part in parts])
    positions = np.arange(len(parts[0].labels))
    left = {"test": positions}
    remove_disputed(left, labels, keys, names.tolist(), SampleNames(parts))
    return ~np.isin(positions, left["test"])
