"""Which folders are splits, which are classes, and which only hold those."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ogl_ext.data.images import Request, Skipped
from ogl_ext.data.readers.common import SPLIT_WORDS, split_in_name, visible_entries, words_in
from ogl_ext.data.readers.image_files import named_as_picture
from ogl_ext.data.readers.masks import named_as_mask
from ogl_ext.data.readers.walk import real
from ogl_ext.data.versions import FIRST
from ogl_ext.data.wording import listed
from ogl_ext.errors import InputError

ADVICE = (
    "Put each class's images in a folder of its own, as in DATA/cat/1.jpg and DATA/dog/2.jpg, or "
    "add a CSV table with the columns file and label."
)
_FOLD = re.compile(
    r"(?:\w+[-_ ])?(?:k?fold|cv|split)[-_ ]*(?:\d+|(?<=[-_ ])[a-z])(?:[-_ ]?of[-_ ]?\d+)?"
    r"|\d+(?:st|nd|rd|th)?[-_ ]*fold"
)
_STORAGE_WORDS = {
    *("image", "images", "img", "imgs", "photos", "pictures", "pics", "jpeg", "jpg", "png"),
    *("data", "files"),
}


class Layout:
    """Looks at folders' names alone, and lists what it passes over in `skipped`."""

    def __init__(self, request: Request, skipped: list[Skipped]) -> None:
        self._first = request.version == FIRST
        self._level = request.class_level
        self._skipped = skipped

    def subfolders(self, folder: Path) -> list[Path]:
        """Less links back up the tree."""
        found = [entry for entry in visible_entries(folder) if entry.is_dir()]
        if self._first:
            return found
        return [e for e in found if not (e.is_symlink() and real(folder).is_relative_to(real(e)))]

    def unwrap(self, folder: Path) -> Path:
        """Step into the extra folders that unpacking adds. A lone folder of files is a class."""
        for _ in range(3 if self._first else 8):
            inner = self.subfolders(folder)
            if len(inner) != 1 or not self.subfolders(inner[0]):
                break
            self._skip_files(folder)
            folder = inner[0]
        return folder

    def splits(self, root: Path) -> dict[str, Path]:
        """The folder of each split. One without classes is there only if it is for training."""
        inner = self.unwrap(root)
        if places := self._split_folders(inner):
            return places
        if self._first:
            return {"train": inner}
        # Levels count from the data's own folder, or from a lone split folder in it.
        between = (folder for folder in (inner, *inner.parents) if root in folder.parents)
        return {"train": next((f for f in between if f.name.casefold() in SPLIT_WORDS), root)}

    def class_folders(self, place: Path, notes: list[str], exact: bool) -> list[Path]:
        """Unless `exact`, `place` may have fewer levels than were asked for."""
        folders = [place]
        for level in range(self._level or 0):
            if not exact and not any(map(self.subfolders, folders)):
                break
            if not (folders := self._below(folders)):
                raise InputError(
                    f"--class-level is {self._level}, but the levels of folders in {place} end at "
                    f"{level}. Give a lower level."
                )
        if len(folders) > 1 or (folders != [place] and not self.subfolders(folders[0])):
            return folders
        folders = self._below([self.unwrap(folders[0])])
        return folders if self._first or self._level else self._below_folds(folders, notes)

    def holds_classes(self, place: Path) -> bool:
        """Whether the folders in `place` could be classes, and not just where files are kept."""
        folders = [
            folder for folder in self.subfolders(self.unwrap(place)) if _has_pictures(folder)
        ]
        if {"train"} < {SPLIT_WORDS.get(folder.name.casefold()) for folder in folders} - {None}:
            return False
        if folds := _folds(folders):
            return any(self.holds_classes(fold) for fold in folds)
        names = [f.name for f in folders if not split_in_name(f.name) and not named_as_mask(f.name)]
        words = [{word for word in words_in(name) if not word.isdigit()} for name in names]
        # As in "images_1" and "images_2", or "skin_images_part_1" and "skin_images_part_2".
        storage = all(some & _STORAGE_WORDS for some in words) and all(
            some - _STORAGE_WORDS == words[0] - _STORAGE_WORDS for some in words
        )
        return len(folders) > 1 and bool(names) and not storage

    def _skip_files(self, folder: Path) -> None:
        for entry in visible_entries(folder):
            if not entry.is_dir():
                self._skip(entry, "not in a class folder")

    def _skip(self, path: Path, reason: str) -> None:
        self._skipped.append({"file": str(path), "reason": reason})

    def _below(self, parents: Sequence[Path]) -> list[Path]:
        for parent in parents:
            self._skip_files(parent)
        folders = [folder for parent in parents for folder in self.subfolders(parent)]
        if self._first:
            return folders
        firsts: dict[Path, Path] = {}
        for folder in sorted(folders, key=Path.is_symlink):
            if (first := firsts.setdefault(real(folder), folder)) != folder:
                self._skip(folder, f"a link to the files of {first}")
        return sorted(firsts.values())

    def _below_folds(self, folders: list[Path], notes: list[str]) -> list[Path]:
        if not (folds := _folds(folders)):
            return folders
        names, parent = listed(fold.name for fold in folds), folds[0].parent
        if not any(map(self.subfolders, folds)):
            raise InputError(
                f"{parent}: {names} are named as folds, and hold no class folders. {ADVICE} If "
                "they are the classes, give --class-level 1."
            )
        inner = self._below([self.unwrap(fold) for fold in folds])
        if all(split_in_name(folder.name) for folder in inner):
            raise InputError(
                f"{parent}: each of the folds {names} has its own splits. Give one fold, as in "
                f"--data {folds[0]}."
            )
        for folder in folders:
            if folder not in folds and not split_in_name(folder.name):
                self._skip(folder, "it lies beside folds, and is not one")
        notes.append(
            f"The folders {names} are folds, not classes. Their images are pooled, and the "
            "classes are the folders in them."
        )
        return inner

    def _split_folders(self, root: Path) -> dict[str, Path]:
        """Empty when the folders in `root` are classes; "train" may well be one of those."""
        folders = self.subfolders(root)
        named = {folder: SPLIT_WORDS.get(folder.name.casefold().strip()) for folder in folders}
        loosely = {folder: split_in_name(folder.name) for folder in folders}
        if not self._first:
            loosely |= {folder: None for folder in folders if "mask" in folder.name.casefold()}
        if "train" not in named.values() and {"train"} < set(loosely.values()) - {None}:
            named = loosely
        splits = {folder: split for folder, split in named.items() if split}
        if not self._first and _folds(folders) and "train" not in splits.values():
            for folder in [folder for folder in splits if not self.subfolders(folder)]:
                self._skip(folder, "it has no class folders, so no labels")
                del splits[folder]
            return {"train": root} | {split: folder for folder, split in splits.items()}
        if not any(self.subfolders(folder) for folder in splits):
            if len(splits) == len(folders) > 1:
                raise InputError(f"{root}: its split folders hold no class folders. {ADVICE}")
            return {}
        if len(splits) == 1 and len(folders) > 2:
            raise InputError(
                f"{root}: cannot tell whether {next(iter(splits)).name!r} is a split or a class. "
                "Give that folder itself if it holds the classes; if it is a class, move its "
                "images out of its subfolders."
            )
        places: dict[str, Path] = {}
        self._skip_files(root)
        for folder, split in named.items():
            if split is None:
                self._skip(folder, "not a train, val or test folder")
            elif split != "train" and not self._labelled(folder, splits):
                self._skip(folder, "it has no class folders, so no labels")
            elif places.setdefault(split, folder) != folder:
                raise InputError(
                    f"{root}: both {places[split].name!r} and {folder.name!r} could be the {split} "
                    "split. Merge them or move one away."
                )
        return places

    def _labelled(self, folder: Path, splits: dict[Path, str]) -> bool:
        """A lone folder such as test/images or test/unknown is no class, unless training has it."""
        inner = self.subfolders(folder)
        if self._first or len(inner) != 1 or self.subfolders(inner[0]):
            return bool(inner)
        training = [place for place, split in splits.items() if split == "train"]
        if not training or any((place / inner[0].name).is_dir() for place in training):
            return True
        words = set(words_in(inner[0].name))
        return not words & {*_STORAGE_WORDS, *SPLIT_WORDS, "unknown", "unlabeled", "unlabelled"}


def _has_pictures(folder: Path) -> bool:
    return any(map(named_as_picture, (name for *_, names in os.walk(folder) for name in names)))


def _folds(folders: Sequence[Path]) -> list[Path]:
    """The folders that are named as folds, if most are."""
    rest = [folder for folder in folders if not split_in_name(folder.name)]
    folds = [folder for folder in rest if _FOLD.fullmatch(folder.name.casefold().strip())]
    return folds if len(folds) > max(1, len(rest) / 2) else []


def shared_level_notes(place: Path, files: Sequence[tuple[Path, Path]]) -> list[str]:
    """Class folders that share their subfolders' names may be sites or cameras instead."""
    level = len(files[0][0].relative_to(place).parts)
    inner = {(folder, file.parent) for folder, file in files}
    paths = sorted({(folder.name, *at.relative_to(folder).parts) for folder, at in inner})
    notes = []
    for depth in range(1, max(map(len, paths))):
        pairs = {(path[0], path[depth]) for path in paths if len(path) > depth}
        owners = Counter(name for _, name in pairs)
        if len(owners) < 2 or max(owners.values()) < 2:
            continue
        names = listed(sorted(owners))
        if all(name.casefold() in SPLIT_WORDS for name in owners):
            notes.append(
                f"The folders {names} lie inside {listed(path[0] for path in paths)}, so their "
                "images are pooled. To keep them as splits, put them on top: DATA/train/cat."
            )
        else:
            notes.append(
                f"The classes are the folders {listed(path[0] for path in paths)} (level {level}), "
                f"but they share the subfolders {names} (level {level + depth}). If those are the "
                f"classes, give --class-level {level + depth}."
            )
    return notes
