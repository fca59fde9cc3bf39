"""Class folders of image files, with or without train, val and test folders above them."""

import re
from collections.abc import Iterator
from pathlib import Path

from ogl_ext.data.decoding import UnreadableImageError, decode
from ogl_ext.data.images import LazyImages, Part, Skipped, Source, Survey, survey
from ogl_ext.data.labels import class_name, index_names
from ogl_ext.data.pixels import Range
from ogl_ext.data.readers.common import SPLIT_WORDS, Request, read_parts, visible_entries
from ogl_ext.data.workers import for_each_image
from ogl_ext.errors import InputError

_SURVEY_SIDE = 128
# A folder of such files is a class even if none can be read; one of notes or annotations is not.
_PICTURE_SUFFIXES = {
    *("avif", "bmp", "dcm", "gif", "heic", "heif", "jpeg", "jpg"),
    *("pgm", "png", "ppm", "tif", "tiff", "webp"),
}
_LAYOUT = "Put each class's images in a folder of its own: DATA/cat/1.jpg, DATA/dog/2.jpg."


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Visible files at any depth. Links are followed, except back up the tree."""
    if (real := folder.resolve()) not in above:
        for entry in visible_entries(folder):
            yield from files_under(entry, above | {real}) if entry.is_dir() else [entry]


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.is_dir()]


def _loose_files(folder: Path) -> list[Skipped]:
    files = (entry for entry in visible_entries(folder) if not entry.is_dir())
    return [{"file": str(file), "reason": "not in a class folder"} for file in files]


def read(root: Path, request: Request) -> Source:
    skipped: list[Skipped] = []
    root = _unwrap(root, skipped)
    places = _split_folders(root, skipped) or {"train": root}

    def read_one(folder: Path, scale: Range | None) -> Part:
        return _read_classes(_unwrap(folder, skipped), scale, request, skipped)

    return Source(read_parts(places, read_one, request), skipped=skipped)


def _unwrap(folder: Path, skipped: list[Skipped]) -> Path:
    """Step into the extra folders that unpacking adds. A lone folder of files is a class."""
    for _ in range(3):
        inner = _subfolders(folder)
        if len(inner) != 1 or not _subfolders(inner[0]):
            break
        skipped += _loose_files(folder)
        folder = inner[0]
    return folder


def _split_in_name(name: str) -> str | None:
    """The split in a name such as `seg_train`, `Test Set`, `val2017` or `trainset`."""
    words = re.findall(r"[a-z]+?(?=(?:set|data|images)?(?![a-z]))", name.casefold())
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


def _split_folders(root: Path, skipped: list[Skipped]) -> dict[str, Path]:
    """Empty when the folders in `root` are classes; "train" may well be one of those."""
    folders = _subfolders(root)
    named = {folder: SPLIT_WORDS.get(folder.name.casefold().strip()) for folder in folders}
    loosely = {folder: _split_in_name(folder.name) for folder in folders}
    if "train" not in named.values() and {"train"} < set(loosely.values()) - {None}:
        named = loosely
    splits = {folder: split for folder, split in named.items() if split}
    if not any(_subfolders(folder) for folder in splits):
        if len(splits) == len(folders) > 1:
            raise InputError(f"{root}: its split folders hold no class folders. {_LAYOUT}")
        return {}
    if len(splits) == 1 and len(folders) > 2:
        raise InputError(
            f"{root}: cannot tell whether {next(iter(splits)).name!r} is a split or a class. Give "
            "that folder itself if it holds the classes; if it is a class, move its images out "
            "of its subfolders."
        )
    places: dict[str, Path] = {}
    skipped += _loose_files(root)
    for folder, split in named.items():
        if split is None:
            skipped.append({"file": str(folder), "reason": "not a train, val or test folder"})
        elif split != "train" and not _subfolders(folder):
            skipped.append({"file": str(folder), "reason": "it has no class folders, so no labels"})
        elif places.setdefault(split, folder) != folder:
            raise InputError(
                f"{root}: both {places[split].name!r} and {folder.name!r} could be the {split} "
                "split. Merge them or move one away."
            )
    return places


def _read_classes(
    root: Path, scale: Range | None, request: Request, skipped: list[Skipped]
) -> Part:
    folders = _subfolders(root)
    if not folders:
        raise InputError(f"{root}: holds no class folders, IDX files or CIFAR batches. {_LAYOUT}")
    skipped += _loose_files(root)
    files = [(folder, file) for folder in folders for file in files_under(folder)]

    def look(index: int) -> Survey | str:
        path = files[index][1]
        try:
            return survey(decode(path, _SURVEY_SIDE), path)
        except UnreadableImageError as error:
            return error.reason

    paths, names, surveys = [], [], []
    faults: dict[Path, str] = {}
    results = for_each_image(look, len(files), f"Checking {root.name or root}", request.progress)
    for (folder, path), result in zip(files, results, strict=True):
        if isinstance(result, str):
            skipped.append({"file": str(path), "reason": result})
            if path.suffix[1:].lower() in _PICTURE_SUFFIXES:
                faults.setdefault(folder, f"{path.name}: {result}")
        else:
            paths.append(path)
            names.append(class_name(folder.name))
            surveys.append(result)
    labels, classes = index_names(names)
    filled = set(classes)
    for folder in folders:
        if class_name(folder.name) in filled:
            continue
        if folder in faults:
            raise InputError(
                f"{folder}: this class has no readable image ({faults[folder]}). Convert or "
                "replace its files, or remove the folder."
            )
        skipped.append({"file": str(folder), "reason": "it has no images"})
    if not classes:
        raise InputError(f"{root}: its folders hold no images. {_LAYOUT}")
    images = LazyImages(lambda index, side: decode(paths[index], side), surveys, scale)
    return Part(str(root), images, labels, classes)
