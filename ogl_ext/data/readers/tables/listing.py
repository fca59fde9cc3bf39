"""One table as labelled files, by split."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ogl_ext.data.images import Skipped
from ogl_ext.data.readers.common import split_in_name, words_in
from ogl_ext.data.readers.tables.columns import interpret
from ogl_ext.data.readers.tables.index import PictureIndex
from ogl_ext.data.readers.tables.sheet import NoLabelsError, read_sheet
from ogl_ext.errors import InputError

_UNKNOWN = {"", "-1", "?"}


@dataclass(frozen=True)
class Listing:
    table: Path
    headings: tuple[str, ...]  # of the labels
    files: dict[str, list[tuple[Path, str]]] = field(default_factory=dict)  # by split
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def labelled(self) -> list[tuple[Path, str]]:
        return [pair for pairs in self.files.values() for pair in pairs]


def split_of(table: Path) -> str | None:
    """From the table's name, such as `trainLabels.csv`."""
    named = {split_in_name(word) for word in words_in(table.stem)} - {None}
    return named.pop() if len(named) == 1 else None


def read_listing(
    table: Path, index: PictureIndex, split: str | None, like: Sequence[str] = ()
) -> Listing:
    """`split` is that of rows which name none. `like` is as in `interpret`."""
    if "submission" in table.stem.casefold():
        raise NoLabelsError(f"{table}: a form for predictions. If its labels are true, rename it.")
    sheet = read_sheet(table, index)
    reading = interpret(sheet, like)
    splits = [own or split for own in reading.splits]
    choices = index.resolve(sheet.column(sheet.file_column), splits, table)
    listing = Listing(table, reading.headings, notes=reading.notes)
    pairs = zip(splits, reading.labels, strict=True)
    labelled_splits = {own for own, label in pairs if label not in _UNKNOWN}
    if not labelled_splits:
        raise NoLabelsError(f"{table}: has no labels. Give a table that has.")
    missing = []
    for row, (own, label, found) in enumerate(zip(splits, reading.labels, choices, strict=True)):
        if own not in labelled_splits:
            listing.skipped.append({"file": sheet.at(row), "reason": "its split has no labels"})
        elif not found:
            missing.append(sheet.at(row))
        elif len(found) > 1:
            raise InputError(
                f"{sheet.at(row)}: could mean {found[0]} or {found[1]}. Write each file's folder "
                "and extension in the table."
            )
        elif not label:
            raise InputError(f"{sheet.at(row)}: has no label. Add one, or remove the row.")
        else:
            listing.files.setdefault(own or "train", []).append((found[0], label))
    if missing:
        listing.skipped.extend({"file": at, "reason": "no such image file"} for at in missing)
        listing.notes.append(
            f"Rows left out because their image is not under {index.root}: {len(missing):,} of "
            f"{len(splits):,}, such as {missing[0]}."
        )
    if not listing.files:
        raise NoLabelsError(f"{table}: none of its images is under {index.root}. Put them there.")
    for some in listing.files.values():
        some[:] = dict.fromkeys(some)  # a table of boxes has a row for each box
    return listing
