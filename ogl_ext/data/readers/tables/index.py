"""Finds the image file that a cell of a table means."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ogl_ext.data.labels import class_name
from ogl_ext.data.readers.common import split_in_name
from ogl_ext.data.readers.image_files import named_as_picture
from ogl_ext.data.readers.masks import named_as_mask
from ogl_ext.data.readers.walk import files_under

_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?", re.ASCII)


def _parts(cell: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", class_name(cell)) if part not in ("", ".")]


def _keys(name: str) -> list[tuple[str, str]]:
    """From the strictest to the loosest. Spreadsheets drop an identifier's leading zeros."""
    stem = name.rpartition(".")[0] if named_as_picture(name) else name
    keys = [("name", name), ("stem", stem), ("caseless", stem.casefold())]
    number = _NUMBER.fullmatch(stem)
    return [*keys, ("number", number[1])] if number else keys


class PictureIndex:
    """The image files under `root`, by name."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = [file for file in files_under(root) if named_as_picture(file.name)]
        self._by_key: dict[tuple[str, str], list[Path]] = defaultdict(list)
        self._in_folder: dict[tuple[str, tuple[str, str]], list[Path]] = defaultdict(list)
        for file in self.files:
            folder = class_name(file.absolute().parent.name).casefold()
            for key in _keys(class_name(file.name)):
                self._by_key[key].append(file)
                self._in_folder[folder, key].append(file)

    def candidates(self, cell: str, table: Path) -> tuple[list[Path], bool]:
        """The files that `cell` could mean, and whether a folder in it chose them."""
        parts = _parts(cell)
        if not parts:
            return [], False
        keys = _keys(parts[-1])
        if len(parts) > 1:
            folder = parts[-2].casefold()
            for key in keys:
                if found := self._in_folder.get((folder, key)):
                    return _closest(found, parts), True
        if (len(parts) > 1 or "." in cell) and _is_file(path := table.parent / cell):
            return [path], len(parts) > 1
        return next((self._by_key[key] for key in keys if key in self._by_key), []), False

    def resolve(
        self, cells: Sequence[str], splits: Sequence[str | None], table: Path
    ) -> list[list[Path]]:
        """For each cell, no file, its file, or the files that nothing tells apart.

        What holds for most rows must hold for all, so that a row whose file is missing never
        takes a namesake from another folder.
        """
        found = [self.candidates(cell, table) for cell in cells]
        with_folder = [hit for cell, (_, hit) in zip(cells, found, strict=True) if _parts(cell)[1:]]
        if sum(with_folder) > len(with_folder) / 2:
            pairs = zip(cells, found, strict=True)
            return [some if hit or not _parts(cell)[1:] else [] for cell, (some, hit) in pairs]
        choices = [some for some, _ in found]
        for split in set(splits):
            rows = [row for row, own in enumerate(splits) if own == split]
            # A validation table often lists files in the training folder.
            for home in (split, "train"):
                kept = [[f for f in choices[row] if self._split_of(f) == home] for row in rows]
                if home and self._narrow(choices, rows, kept):
                    break
            kept = [[f for f in choices[row] if not self._among_masks(f)] for row in rows]
            self._narrow(choices, rows, kept)
        return choices

    @staticmethod
    def _narrow(choices: list[list[Path]], rows: list[int], kept: list[list[Path]]) -> bool:
        if sum(map(bool, kept)) <= sum(bool(choices[row]) for row in rows) / 2:
            return False
        # Names that are all unique leave no doubt, wherever their files lie.
        if any(len(choices[row]) > 1 for row in rows):
            for row, some in zip(rows, kept, strict=True):
                choices[row] = some
        return True

    def folders(self, file: Path) -> tuple[str, ...]:
        return file.parts[len(self.root.parts) : -1]

    def _split_of(self, file: Path) -> str | None:
        return next(filter(None, map(split_in_name, self.folders(file))), None)

    def _among_masks(self, file: Path) -> bool:
        return any(map(named_as_mask, self.folders(file)))


def _closest(files: list[Path], parts: list[str]) -> list[Path]:
    """Those whose folders agree with `parts` furthest up, and of those the least deep."""

    def agreement(file: Path) -> tuple[int, int]:
        pairs = zip(reversed(file.absolute().parts[:-1]), reversed(parts[:-1]), strict=False)
        same = [class_name(ours).casefold() == theirs.casefold() for ours, theirs in pairs]
        return [*same, False].index(False), -len(file.parts)

    best = max(map(agreement, files))
    return [file for file in files if agreement(file) == best]


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a long caption is no file name
        return False
