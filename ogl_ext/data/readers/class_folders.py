"""Class folders of image files, with or without train, val and test folders above them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ogl_ext.data.images import Part, Request, Skipped, Source
from ogl_ext.data.labels import class_name
from ogl_ext.data.readers import image_files, masks, tables
from ogl_ext.data.readers.common import read_parts, split_in_name, wanted_splits
from ogl_ext.data.readers.layout import ADVICE, Layout, shared_level_notes
from ogl_ext.data.readers.walk import Walk, files_along_every_link
from ogl_ext.data.versions import FIRST
from ogl_ext.data.wording import ONLY_2D
from ogl_ext.errors import InputError


def read(root: Path, request: Request) -> Source:
    """The folders give the labels. Where they cannot, the tables among them do."""
    if request.version == FIRST:
        return _ClassFolders(root, request).read([])
    look = Layout(request, [])
    top = look.unwrap(root)
    splits = [folder for folder in look.subfolders(top) if split_in_name(folder.name)]
    training = [folder for folder in splits if split_in_name(folder.name) == "train"]
    places = [root, top, *splits]
    classes_in = [folder for folder in training if look.subfolders(folder)] or [top]
    if request.class_level or any(map(look.holds_classes, classes_in)):
        return _ClassFolders(root, request).read(places)
    if len(inner := look.subfolders(top)) == 1:
        places += inner
    unused: list[Skipped] = []
    if source := tables.read_folder(root, places, request, unused):
        return source
    # A stray text file is no reason to speak of tables.
    reasons = [one["reason"] for one in unused if not one["file"].lower().endswith(".txt")]
    try:
        source = _ClassFolders(root, request).read([])
    except InputError as error:
        raise InputError(" ".join([str(error), *reasons[:1]])) from error
    if reasons and all(len(part.classes) == 1 for part in source.parts.values()):
        raise InputError(f"{root} has no class folders, and no usable table. {reasons[0]}")
    return source


class _ClassFolders:
    def __init__(self, root: Path, request: Request) -> None:
        self._root, self._request = root, request
        self._skipped: list[Skipped] = []
        self._notes: list[str] = []
        self._layout = Layout(request, self._skipped)
        self._class_folders: dict[Path, list[Path]] = {}

    def read(self, table_places: Sequence[Path]) -> Source:
        request, places = self._request, self._layout.splits(self._root)
        for split in wanted_splits(places, request):
            exact = split == "train" and not request.test_only
            folders = self._layout.class_folders(places[split], self._notes, exact)
            self._class_folders[places[split]] = folders
        parts = read_parts(places, self._read_classes, request)
        source = Source(parts, skipped=self._skipped, notes=self._notes)
        source = tables.beside_folders(source, table_places, request)
        once = {entry["file"]: entry for entry in source.skipped}
        return replace(source, skipped=list(once.values()))

    def _read_classes(self, place: Path, request: Request) -> Part:
        folders = self._class_folders[place]
        if not folders:
            raise InputError(
                f"{place}: holds no class folders, IDX files or CIFAR batches. {ADVICE}"
            )
        homes = {path: folder for folder, paths in self._files(place).items() for path in paths}
        labelled = [(path, class_name(folder.name)) for path, folder in homes.items()]
        found = image_files.check(labelled, place, request, self._skipped)
        filled = {one.label for one in found}
        for folder in folders:
            if class_name(folder.name) not in filled:
                self._skipped.append({"file": str(folder), "reason": "it has no images"})
        if not found:
            raise InputError(f"{place}: its folders hold no images. {ONLY_2D}. {ADVICE}")
        if request.version == FIRST:
            return image_files.part_of(found, place, request)
        found = self._without_masks(found, homes)
        left = {homes[one.path] for one in found}
        if len(left) == 1 < len(filled):
            return self._read_beside_masks(place, left.pop(), request)
        if not request.class_level:
            self._notes += shared_level_notes(place, [(homes[f.path], f.path) for f in found])
        return image_files.part_of(found, place, request)

    def _files(self, place: Path) -> dict[Path, list[Path]]:
        folders = self._class_folders[place]
        if self._request.version == FIRST:
            return {folder: list(files_along_every_link(folder)) for folder in folders}
        others = [f for at, some in self._class_folders.items() if at != place for f in some]
        walk = Walk(folders, others, self._skipped)
        walk.drop_repeated_files()
        return walk.files

    def _without_masks(
        self, found: list[image_files.Checked], homes: dict[Path, Path]
    ) -> list[image_files.Checked]:
        pictures = [masks.Picture(homes[f.path], f.path, f.survey.size, f.flat) for f in found]
        sure, doubtful = masks.find(pictures)
        self._skipped += [{"file": str(path), "reason": "a segmentation mask"} for path in sure]
        if sure:
            self._notes.append(f"Segmentation masks left out: {len(sure):,}, such as {sure[0]}.")
        if doubtful:
            self._notes.append(
                f"Files that are named like segmentation masks, but are read as pictures: "
                f"{len(doubtful):,}, such as {doubtful[0]}. If they are masks, move them away."
            )
        left_out = set(sure)
        return [one for one in found if one.path not in left_out]

    def _read_beside_masks(self, place: Path, images: Path, request: Request) -> Part:
        """`place` held a folder of images and one of their masks, so neither is a class."""
        inner = self._layout.subfolders(images)
        if not inner:
            raise InputError(
                f"{place}: holds images and their segmentation masks, but no classes. Only whole "
                f"images are classified. {ADVICE}"
            )
        if all(split_in_name(folder.name) for folder in inner):
            raise InputError(f"{place}: holds images and their masks. Give --data {images}.")
        self._class_folders[images] = self._layout.class_folders(images, self._notes, exact=False)
        del self._class_folders[place]
        return self._read_classes(images, request)
