"""A table's text as a header and rows, and the column that names the images."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise, zip_longest
from pathlib import Path

from ogl_ext.data.readers.common import words_in
from ogl_ext.data.readers.image_files import named_as_picture
from ogl_ext.data.readers.tables.index import PictureIndex
from ogl_ext.errors import InputError
from ogl_ext.runs import read_text
from ogl_ext.runs.spreadsheet import DELIMITERS, HEADER_SEARCH_ROWS, split_rows

Row = tuple[int, list[str]]  # its line, and its cells
JSON_LINES = (".jsonl", ".ndjson")
LABEL_WORDS = {"label", "labels", "class", "classname", "category", "target"}
_FILE_WORDS = {
    *("file", "files", "filename", "filenames", "fname", "path", "filepath", "image", "images"),
    *("img", "imagename", "imageid", "imgid", "photo", "picture"),
}
_IDENTIFIER_WORDS = {"id", "name", "identifier", "uuid"}
_SAMPLED_ROWS = 500


class NoLabelsError(InputError):
    """The file is no table of images, or has no labels. Found in a folder, it is passed over."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    rows: list[Row]  # each as long as the header
    file_column: int
    headless: bool

    def column(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.rows]

    def at(self, row: int) -> str:
        line, cells = self.rows[row]
        return f"{self.path}, line {line} ({cells[self.file_column]})"


def read_sheet(path: Path, index: PictureIndex) -> Sheet:
    try:
        text = read_text(path)
        header, rows = (
            _json_lines(path, text)
            if path.suffix.lower() in JSON_LINES
            else _delimited(path, text, index)
        )
    except InputError as error:
        raise NoLabelsError(str(error)) from error
    if not rows:
        raise NoLabelsError(f"{path}: the table has no rows. Add one for each image.")
    width = len(header) if header else max(len(cells) for _, cells in rows)
    names = header or [f"column {number + 1}" for number in range(width)]
    padded = [(line, cells + [""] * (width - len(cells))) for line, cells in rows]
    sheet = Sheet(path, names, padded, _file_column(path, names, padded, index), not header)
    for row, (_, cells) in enumerate(padded):
        if len(cells) > width:
            raise InputError(
                f"{sheet.at(row)}: {len(cells)} values under a header of {width}. Put quotes "
                "around values that hold the delimiter, and give every column a name."
            )
    return sheet


def _json_lines(path: Path, text: str) -> tuple[list[str], list[Row]]:
    records = {}
    for line, content in enumerate(text.split("\n"), start=1):
        try:
            records[line] = dict(json.loads(content)) if content.strip() else {}
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: not a JSON object. Correct it.") from error
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [(n, [_cell(record.get(key)) for key in header]) for n, record in records.items()]
    return list(map(str, header)), [row for row in rows if any(row[1])]


def _cell(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _cell(value[0])
    return "" if value is None else str(value).strip()


def _delimited(path: Path, text: str, index: PictureIndex) -> tuple[list[str], list[Row]]:
    def names_a_file(cells: list[str]) -> bool:
        return any(index.candidates(cell, path)[0] for cell in cells)

    def merit(delimiter: str) -> tuple[int, bool, int]:
        first = list(islice(split_rows(path, text, delimiter), HEADER_SEARCH_ROWS))
        split = [cells for _, cells in first if len(cells) > 1]
        return sum(map(names_a_file, split)), any(map(_header_rank, split)), len(split)

    delimiter = max(DELIMITERS, key=merit)
    # Lists such as "cat/1.jpg 0".
    if not merit(delimiter)[0] and path.suffix.lower() == ".txt":
        delimiter = " "
    rows = list(split_rows(path, text, delimiter))
    at = _header_row([cells for _, cells in rows[:HEADER_SEARCH_ROWS]], path, index)
    if at is None:
        return [], list(_body([row for row in rows if row[1][1:]] or rows, []))
    return rows[at][1], list(_body(rows[at + 1 :], rows[at][1]))


def _header_row(top: list[list[str]], path: Path, index: PictureIndex) -> int | None:
    """The nearest row of words above the images, in any language. Titles lie further up."""
    files = [
        [next(iter(index.candidates(cell, path)[0]), None) for cell in column]
        for column in zip_longest(*top, fillvalue="")
    ]
    column = max(range(len(files)), key=lambda n: len(set(files[n]) - {None}), default=0)
    found = [row for row, file in enumerate(files[column] if files else ()) if file]
    if not found:
        return max(range(len(top)), key=lambda n: (_header_rank(top[n]), len(top[n])), default=None)
    # A number in a title may happen to name an image.
    start = next((row for row, after in pairwise(found) if after == row + 1), found[0])
    above = [row for row in reversed(range(start)) if len(top[row]) >= min(2, len(top[start]))]
    for row in above:
        cells = top[row]
        heading = cells[column] if column < len(cells) else ""
        worded = not any(map(named_as_picture, cells)) and not any(map(str.isdigit, heading))
        if _header_rank([heading]) or (worded and len(cells) >= len(top[start])):
            # Unless it is an image's row too, under a plain header.
            plain = (n for n in above if n < row and _header_rank(top[n]) == 2)
            return row if _header_rank(cells) else next(plain, row)
    return next((row for row in above if _header_rank(top[row])), None)


def _header_rank(cells: list[str]) -> int:
    """2 if it has headings for both files and labels, 1 if for files alone."""
    if any(map(named_as_picture, cells)):
        return 0
    headings = [words for words in map(words_in, cells) if 0 < len(words) <= 3]
    files = any(set(words) <= _FILE_WORDS | _IDENTIFIER_WORDS for words in headings)
    return files + (files and any(LABEL_WORDS.intersection(words) for words in headings))


def _body(rows: list[Row], header: list[str]) -> Iterator[Row]:
    for line, cells in rows:
        comment = cells[0].startswith("#") and not any(map(named_as_picture, cells))
        if cells != header and not comment:
            yield line, cells


def _file_column(path: Path, header: list[str], rows: list[Row], index: PictureIndex) -> int:
    sample = [cells for _, cells in rows[:: max(1, len(rows) // _SAMPLED_ROWS)]]
    merits, files = {}, {}
    for column, heading in enumerate(header):
        words, values = set(words_in(heading)), [cells[column] for cells in sample]
        files[column] = [index.candidates(value, path)[0] for value in values]
        count = len({some[0] for some in files[column] if some})
        suffixed, told = any(map(named_as_picture, values)), bool(words & _FILE_WORDS)
        labels = words & LABEL_WORDS and not suffixed
        if count and not labels and (suffixed or told or count > len(set(values)) / 2):
            masks = bool(words & {"mask", "segmentation"})
            merits[column] = not masks, suffixed, told, bool(words & _IDENTIFIER_WORDS), count
    if not merits:
        raise NoLabelsError(
            f"{path}: no column names an image file under {index.root}. Give the table a column "
            "of file names, and keep the images beside it or in folders below it."
        )
    best = [column for column, merit in merits.items() if merit == max(merits.values())]
    for other in best[1:]:
        if files[other] != files[best[0]]:
            raise InputError(
                f"{path}: both {header[best[0]]!r} and {header[other]!r} could name the images. "
                "Remove one of these columns."
            )
    return best[0]
