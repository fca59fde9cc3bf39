"""Tables as spreadsheets save them: any usual delimiter, title rows and decimal commas."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ogl_ext.errors import InputError
from ogl_ext.runs.text import read_text

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)


@dataclass(frozen=True)
class Table:
    """The wanted columns of a file, as stripped text, and the line each row came from."""

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]

    def numbers(self, column: str) -> list[float]:
        """A column as finite floats. A comma is a decimal mark; a percent sign is dropped."""
        values = []
        for line, cell in zip(self.lines, self.columns[column], strict=True):
            text = cell.removesuffix("%").strip().replace("−", "-")
            value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
            if not math.isfinite(value):
                raise InputError(
                    f"{self.path}, line {line}: {column} is {cell[:40]!r}, which is not a number. "
                    "Write it like 93.5 or 93,5, with no thousands separator, or remove the row."
                )
            values.append(value)
        return values


def read_table(path: str | Path, columns: Sequence[str]) -> Table:
    """Read the lower-case `columns`, found by their header in any order and letter case."""
    path = Path(path)
    text = read_text(path)
    for delimiter in DELIMITERS:
        rows = split_rows(path, text, delimiter)
        for _, cells in islice(rows, HEADER_SEARCH_ROWS):
            header = [cell.casefold() for cell in cells]
            if set(columns) <= set(header):
                return _read_body(path, header, rows, columns)
    raise InputError(
        f"{path}: no header row with the columns {', '.join(columns)}. Add one, separated by "
        "commas, semicolons or tabs."
    )


def split_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty: its line, and its stripped cells up to the last filled one."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}: not a readable table ({error}). Save it as CSV.") from error


def _read_body(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], columns: Sequence[str]
) -> Table:
    for name in columns:
        if header.count(name) > 1:
            raise InputError(f"{path}: two columns are called {name}. Rename or remove one.")
    table = Table(path, {name: [] for name in columns}, [])
    for line, cells in rows:
        if cells[0].startswith("#") or [cell.casefold() for cell in cells] == header:
            continue
        if len(cells) > len(header):
            raise InputError(
                f"{path}, line {line}: {len(cells)} values under a header of {len(header)}. "
                "Put quotes around values that hold the delimiter, such as decimal commas."
            )
        cells += [""] * (len(header) - len(cells))
        table.lines.append(line)
        for name in columns:
            table.columns[name].append(cells[header.index(name)])
    if not table.lines:
        raise InputError(f"{path}: the table has a header but no rows. Add them.")
    return table
