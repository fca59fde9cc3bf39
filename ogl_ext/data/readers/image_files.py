"""From labelled image files to a part. Class folders and tables both end here."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ogl_ext.data.decoding import UnreadableImageError, decode
from ogl_ext.data.images import FileImages, LazyImages, Part, Request, Skipped, Survey, survey
from ogl_ext.data.labels import index_names
from ogl_ext.data.readers.masks import is_flat
from ogl_ext.data.versions import FIRST
from ogl_ext.data.workers import for_each_image
from ogl_ext.errors import InputError

_SURVEY_SIDE = 128
# A folder of such files is a class even if none can be read; one of notes or annotations is not.
_PICTURE_SUFFIXES = {
    *("avif", "bmp", "dcm", "gif", "heic", "heif", "jpeg", "jpg"),
    *("pgm", "png", "ppm", "tif", "tiff", "webp"),
}


class Checked(NamedTuple):
    path: Path
    label: str
    survey: Survey
    flat: bool  # as a segmentation mask is


def named_as_picture(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in _PICTURE_SUFFIXES


def check(
    files: Sequence[tuple[Path, str]], origin: Path, request: Request, skipped: list[Skipped]
) -> list[Checked]:
    """Decode each file once. Those that fail are skipped, unless they are a whole class."""

    def look(file: tuple[Path, str]) -> Checked | str:
        path, label = file
        try:
            decoded = decode(path, _SURVEY_SIDE, request.pixel_version)
        except UnreadableImageError as error:
            return error.reason
        return Checked(path, label, survey(decoded, path), is_flat(decoded.pixels))

    readable, faults = [], {}
    results = for_each_image(look, files, f"Checking {origin.name or origin}", request.progress)
    for (path, label), result in zip(files, results, strict=True):
        if isinstance(result, Checked):
            readable.append(result)
            continue
        skipped.append({"file": str(path), "reason": result})
        if named_as_picture(path.name):
            faults[label] = path, result
    for label in sorted(faults.keys() - {one.label for one in readable}):
        path, reason = faults[label]
        raise InputError(
            f"{origin}, class {label}: this class has no readable image ({path}: {reason}). "
            "Convert or replace its files, or remove the class."
        )
    return readable


def part_of(files: Sequence[Checked], origin: Path, request: Request) -> Part:
    paths, surveys = [one.path for one in files], [one.survey for one in files]
    version = request.pixel_version
    images = (LazyImages if request.version == FIRST else FileImages)(
        lambda index, side: decode(paths[index], side, version), surveys, str(origin), request
    )
    return Part(str(origin), images, *index_names([one.label for one in files]), samples=paths)
