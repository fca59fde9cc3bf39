"""Unlabelled images for prediction, prepared exactly as training images are."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ogl_ext.data.decoding import decode
from ogl_ext.data.images import ArrayImages, Request
from ogl_ext.data.limits import MIN_SIDE
from ogl_ext.data.preprocessing import Preprocessing
from ogl_ext.data.readers import npz
from ogl_ext.data.readers.walk import files_under
from ogl_ext.data.workers import for_each_image
from ogl_ext.errors import InputError

# A name, and either its H×W×C bytes or why it could not be read.
NamedImage = tuple[str, np.ndarray | InputError]


def read_inputs(paths: Sequence[str | Path], preprocessing: Preprocessing) -> Iterator[NamedImage]:
    """Image files, the files under folders, and the images in .npz files, in order."""
    files = [file for path in paths for file in _expand(Path(path))]

    def read_file(file: Path) -> np.ndarray | InputError | None:
        if file.suffix.lower() == ".npz":
            return None
        try:
            return _read_image(file, preprocessing)
        except InputError as error:
            return error

    for file, image in zip(files, for_each_image(read_file, files, "", None), strict=True):
        if image is not None:
            yield str(file), image
            continue
        try:
            yield from _read_arrays(file, preprocessing)
        except InputError as error:
            yield str(file), error


def _expand(path: Path) -> list[Path]:
    try:
        files = files_under(path) if path.is_dir() else [path]
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    if not files:
        raise InputError(f"{path}: the folder holds no files. Give images, or a folder of them.")
    return files


def _read_image(path: Path, preprocessing: Preprocessing) -> np.ndarray:
    image = decode(path, preprocessing.least_side, preprocessing.reader_version).pixels
    return _fit(preprocessing.to_bytes(image, path), preprocessing, path)


def _read_arrays(path: Path, preprocessing: Preprocessing) -> Iterator[NamedImage]:
    archive = npz.Archive(path)
    keys = list(archive.image_keys().values())
    if not keys:
        raise InputError(f"{path}: has no array of images. Save it under the key images.")
    request = Request(None, preprocessing.value_range, version=preprocessing.reader_version)
    for key in keys:
        images = ArrayImages(archive.read(key), f"{path}[{key}]", request)
        if images.sizes[0].min() < MIN_SIDE:  # one H×W×3 image reads as H images of W×3
            raise InputError(
                f"{path}[{key}]: reads as {len(images.array):,} images with a side under "
                f"{MIN_SIDE}. Put images along the first axis, even a single one."
            )
        for index, image in enumerate(images.array):
            yield f"{path}[{key}][{index}]", _fit(image, preprocessing, path)


def _fit(image: np.ndarray, preprocessing: Preprocessing, path: Path) -> np.ndarray:
    try:
        return preprocessing.fit(image)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
