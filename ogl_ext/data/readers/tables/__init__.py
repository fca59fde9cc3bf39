"""Labels in tables, as Kaggle, Hugging Face and Tiny ImageNet ship them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ogl_ext.data.images import Part, Request, Skipped, Source
from ogl_ext.data.readers import image_files
from ogl_ext.data.readers.common import read_parts, split_in_name, visible_entries
from ogl_ext.data.readers.tables.index import PictureIndex
from ogl_ext.data.readers.tables.listing import Listing, read_listing, split_of
from ogl_ext.data.readers.tables.sheet import JSON_LINES, NoLabelsError
from ogl_ext.data.wording import ONLY_2D
from ogl_ext.errors import InputError

_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_LINES)
# Folders that keep tables apart from the images.
_TABLE_FOLDERS = {"annotations", "csv", "labels", "lists", "meta", "metadata", "splits"}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def read(table: Path, request: Request) -> Source:
    """This table alone, whatever lies beside it."""
    folder = table.parent
    apart = folder.absolute().name.casefold() in _TABLE_FOLDERS
    index = PictureIndex(folder.absolute().parent if apart else folder)
    split = split_of(table) or ("test" if request.test_only else None)
    return _source([read_listing(table, index, split)], index, request, [])


def read_folder(
    root: Path, places: Sequence[Path], request: Request, unused: list[Skipped]
) -> Source | None:
    """From the tables in `places`, if any labels images. The others go to `unused`."""
    if not (paths := _tables_in(places)):
        return None
    index = PictureIndex(root)
    listings = _listings(paths, index, unused)
    return _source(listings, index, request, unused) if listings else None


def beside_folders(source: Source, places: Sequence[Path], request: Request) -> Source:
    """Class folders hold, but a table may label a split that has none, or contradict them."""
    if not (paths := _tables_in(places)):
        return source
    index, first = PictureIndex(places[0]), next(iter(source.parts.values()))
    known = {
        sample: (split, part.classes[label])
        for split, part in source.parts.items()
        for sample, label in zip(part.samples, part.labels, strict=True)
    }
    parts, skipped, notes = dict(source.parts), list(source.skipped), list(source.notes)
    for path in paths:
        try:
            found = _listings([path], index, [])
        except InputError as error:
            if path.suffix.lower() != ".txt":  # which may be any prose
                notes.append(f"The classes are the folders, and a table is not used. {error}")
            continue
        for listing in found:
            if len({label for _, label in listing.labelled}) < 2:
                continue  # such as a list of files and their licence
            if any(file in known for file, _ in listing.labelled):
                notes += _disagreement(listing, known)
            elif listing.files.keys() & {"train", *parts}:
                continue
            elif not {label for _, label in listing.labelled} <= set(first.classes):
                notes.append(
                    f"{path} is not used, since its labels are not the names of the class "
                    "folders. Spell them alike."
                )
            else:
                further = request if request.test_only else request.after(first)
                extra = _source([listing], None, further, [])
                used = {str(p) for file, _ in listing.labelled for p in (path, *file.parents)}
                skipped = [entry for entry in skipped if entry["file"] not in used] + extra.skipped
                parts |= extra.parts
                notes += extra.notes
    return replace(source, parts=parts, skipped=skipped, notes=notes)


def _tables_in(places: Iterable[Path]) -> list[Path]:
    found: list[Path] = []
    for place in dict.fromkeys(places):
        entries = visible_entries(place)
        for folder in [e for e in entries if e.name.casefold() in _TABLE_FOLDERS and e.is_dir()]:
            entries += [entry for entry in visible_entries(folder) if entry.suffix != ".txt"]
        # A text file with an image's name is that image's caption or boxes.
        captions = {e.with_suffix(".txt") for e in entries if image_files.named_as_picture(e.name)}
        found += [e for e in entries if is_table(e) and e not in captions and e.is_file()]
    return found


def _listings(paths: Sequence[Path], index: PictureIndex, skipped: list[Skipped]) -> list[Listing]:
    """Those of the tables that label images. The others go to `skipped`."""

    def split(path: Path) -> str | None:
        folders = index.folders(path)
        return next(filter(None, map(split_in_name, reversed(folders))), None) or split_of(path)

    listings: list[Listing] = []
    for path in sorted(paths, key=lambda path: split(path) in ("valid", "test")):
        held_out = split(path) in ("valid", "test")
        like = listings[0].headings if listings and held_out else ()
        try:
            listing = read_listing(path, index, split(path), like)
            labels = {label for _, label in listing.labelled}
            if not held_out and len(labels) == len(listing.labelled):
                raise NoLabelsError(f"{path}: no two rows have one class. Give a table of labels.")
            if like and len(labels) == 1 < len(listing.labelled):
                raise NoLabelsError(
                    f"{path}: every row has the label {labels.pop()!r}, as placeholders do. If "
                    "it is right, give this table as --test-data."
                )
            listings.append(listing)
        except NoLabelsError as error:
            skipped.append({"file": str(path), "reason": str(error)})
    return listings


def _source(
    listings: Sequence[Listing],
    index: PictureIndex | None,
    request: Request,
    skipped: list[Skipped],
) -> Source:
    """With `index`, images that no table lists are noted."""
    places: dict[str, tuple[Path, list[tuple[Path, str]]]] = {}
    for listing in listings:
        for split, labelled in listing.files.items():
            if places.setdefault(split, (listing.table, labelled))[1] != labelled:
                raise InputError(
                    f"Both {places[split][0]} and {listing.table} could hold the labels of the "
                    f"{split} split. Give one of them, as in --data {listing.table}."
                )
    for entry in skipped:
        entry["reason"] = entry["reason"].removeprefix(f"{entry['file']}: ")
    skipped += [entry for listing in listings for entry in listing.skipped]
    notes = [note for listing in listings for note in listing.notes]

    def read_one(place: tuple[Path, list[tuple[Path, str]]], request: Request) -> Part:
        table, labelled = place
        if not (found := image_files.check(labelled, table, request, skipped)):
            raise InputError(f"{table}: none of its files is an image. {ONLY_2D}.")
        return image_files.part_of(found, table, request)

    if index and not request.test_only:
        used = {file for listing in listings for file, _ in listing.labelled}
        folders = {file.parent for file in used}
        if unlisted := [f for f in index.files if f.parent in folders and f not in used]:
            notes.append(
                f"Images left out because {listings[0].table.name} gives them no label: "
                f"{len(unlisted):,}, such as {unlisted[0]}."
            )
    return Source(read_parts(places, read_one, request), skipped=skipped, notes=notes)


def _disagreement(listing: Listing, known: dict[object, tuple[str, str]]) -> list[str]:
    """A note, if the table sorts the images into other classes or splits than the folders do."""
    pairs = {(known[file][1], label) for file, label in listing.labelled if file in known}
    same_classes = len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
    swapped = any(ours != theirs and theirs in dict(pairs) for ours, theirs in pairs)
    same_splits = all(
        known[file][0] == split
        for split, labelled in listing.files.items()
        for file, _ in labelled
        if file in known and split != "train"
    )
    if same_classes and not swapped and same_splits:
        return []
    what = "splits" if same_classes and not swapped else "labels"
    return [
        f"The classes and splits are the folders, but {listing.table} gives other {what}. To use "
        f"it, give --data {listing.table}."
    ]
