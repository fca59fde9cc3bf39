"""The files under folders, each once, whatever links lead to them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ogl_ext.data.images import Skipped
from ogl_ext.data.readers.common import visible_entries


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a circle of links


def files_under(folder: Path) -> list[Path]:
    """Visible files at any depth, in order. A folder that links lead to is read once."""
    return sorted(Walk([folder], (), []).files[folder], key=lambda file: file.parts)


def files_along_every_link(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The first version's walk, which reads a file once for each way to it."""
    if (place := folder.resolve()) not in above:
        for entry in visible_entries(folder):
            yield from files_along_every_link(entry, above | {place}) if entry.is_dir() else [entry]


class Walk:
    """`files` has the files of each folder. What a link leads to belongs to the nearest folder.

    Links to what belongs to another of `folders`, or to one of `others`, go to `skipped`.
    """

    def __init__(
        self, folders: Sequence[Path], others: Iterable[Path], skipped: list[Skipped]
    ) -> None:
        self.files: dict[Path, list[Path]] = {folder: [] for folder in folders}
        self._skipped = skipped
        self._owners: dict[Path, Path] = {}  # by real path
        self._above: set[Path] = set()
        self._listed: set[Path] = set()
        self._file_links: list[tuple[Path, Path]] = []
        for folder in (*others, *folders):
            self._claim(folder, folder)
        starts = [(folder, folder) for folder in folders]
        while starts:
            links = [link for owner, start in starts for link in self._list(owner, start)]
            starts = [(owner, link) for owner, link in links if self._follows(owner, link)]

    def drop_repeated_files(self) -> None:
        """Keep a link to a file only if its class does not have the file, nor another class."""
        repeated, targets = set(), set()
        for owner, link in self._file_links:
            target = real(link)
            home = self._owner(target) if target.parent in self._listed else self._other(target)
            # The same class in another split may share files, which the splitting then settles.
            shared = home is None or (home not in self.files and home.name == owner.name)
            if not shared or (owner, target) in targets:
                repeated.add(link)
                self._skip(owner, link, home or owner)
            targets.add((owner, target))
        for files in self.files.values():
            files[:] = [file for file in files if file not in repeated]

    def _claim(self, owner: Path, folder: Path) -> None:
        place = real(folder)
        self._owners[place] = owner
        self._above.update(place.parents)

    def _owner(self, place: Path) -> Path | None:
        return next((self._owners[p] for p in (place, *place.parents) if p in self._owners), None)

    def _other(self, place: Path) -> Path | None:
        """The owner, if it is one of `others`. A hidden folder's files belong to no class."""
        owner = self._owner(place)
        return None if owner in self.files else owner

    def _list(self, owner: Path, start: Path) -> Iterator[tuple[Path, Path]]:
        """Gather the files below `start`, and give the links to folders."""
        pending = [(start, real(start))]
        while pending:
            folder, place = pending.pop()
            if place in self._listed or self._owners.get(place, owner) != owner:
                continue
            self._listed.add(place)
            for entry in visible_entries(folder):
                if not entry.is_dir():
                    self.files[owner].append(entry)
                    if entry.is_symlink() and entry.exists():
                        self._file_links.append((owner, entry))
                elif entry.is_symlink():
                    yield owner, entry
                else:
                    pending.append((entry, place / entry.name))

    def _follows(self, owner: Path, link: Path) -> bool:
        target = real(link)
        home = self._owner(target) if target in self._listed else self._other(target)
        home = self._owners.get(target, home)
        if home:
            self._skip(owner, link, home)
        elif target in self._above:
            self._skipped.append({"file": str(link), "reason": "a link to a folder above a class"})
        else:
            self._claim(owner, link)
            return True
        return False

    def _skip(self, owner: Path, link: Path, home: Path) -> None:
        if home != owner:
            self._skipped.append({"file": str(link), "reason": f"a link to files of {home}"})
