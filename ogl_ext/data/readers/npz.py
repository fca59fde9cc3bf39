"""NumPy's .npz archives, with the key names that people and the common libraries use."""

import math
import re
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from ogl_ext.data.images import Part, Request, Source
from ogl_ext.data.limits import check_array_bytes
from ogl_ext.data.readers.common import SPLIT_WORDS, array_part, read_parts
from ogl_ext.data.readers.plain_pickle import load_plain
from ogl_ext.errors import InputError

_IMAGE_WORDS = ("images", "image", "imgs", "img", "x", "data", "inputs", "features", "arr0")
_LABEL_WORDS = ("labels", "label", "y", "targets", "target", "arr1")
_NAME_KEYS = ("classes", "classnames", "labelnames", "targetnames", "categories")


def _plain(key: str) -> str:
    return re.sub(r"[-_ .]", "", key.lower())


class Archive:
    """Reads arrays one at a time, each only after its header has passed the size limit."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                members = archive.namelist()
        except zipfile.BadZipFile, ValueError, NotImplementedError:
            members = []
        except OSError as error:
            raise InputError(
                f"{path}: cannot be read ({error.strerror}). Check the path."
            ) from None
        self.keys = [name.removesuffix(".npy") for name in members if name.endswith(".npy")]
        if not self.keys:
            raise InputError(
                f"{path}: not a readable .npz file. Save one with numpy.savez(FILE, images=..., "
                "labels=...). For images, IDX or CIFAR files, give their folder, unpacked. Save a "
                "table of labels as CSV."
            )

    def read(self, key: str) -> np.ndarray:
        origin = f"{self.path}[{key}]"
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as file:
                check_array_bytes(origin, archive.getinfo(f"{key}.npy").file_size)
                return _read_npy(file, origin)
        except InputError, MemoryError:
            raise
        except Exception as error:  # zipfile, its codecs and NumPy each have their own
            raise InputError(f"{origin}: damaged ({error}). Save the file again.") from error

    def find(self, words: tuple[str, ...]) -> dict[str, str]:
        """The key for each split, among those like `x`, `x_train` and `train_x`."""
        found: dict[str, str] = {}
        for key in self.keys:
            splits = [
                split
                for word in words
                for affix, split in {"": "train", **SPLIT_WORDS}.items()
                if _plain(key) in (affix + word, word + affix)
            ]
            if splits and found.setdefault(splits[0], key) != key:
                # scikit-learn keeps a flattened copy of "images" under "data".
                if {key, found[splits[0]]} != {"images", "data"}:
                    raise InputError(
                        f"{self.path}: both {found[splits[0]]!r} and {key!r} could be meant. "
                        "Keep one of them."
                    )
                found[splits[0]] = "images"
        return found

    def image_keys(self) -> dict[str, str]:
        return self.find(_IMAGE_WORDS)


def _read_npy(file: IO[bytes], origin: str) -> np.ndarray:
    layout = np.lib.format
    old = layout.read_magic(file) == (1, 0)
    shape, _, dtype = (layout.read_array_header_1_0 if old else layout.read_array_header_2_0)(file)
    check_array_bytes(origin, math.prod(shape) * dtype.itemsize)
    if dtype.hasobject:
        return np.asarray(load_plain(file.read(), origin))
    file.seek(0)
    return layout.read_array(file, allow_pickle=False)


def read(path: Path, request: Request) -> Source:
    archive = Archive(path)
    images, labels = archive.image_keys(), archive.find(_LABEL_WORDS)
    unlabelled = []
    if images.keys() > {"test"} and "test" not in labels and not request.test_only:
        unlabelled.append(images.pop("test"))  # as competitions publish them
    if not images or images.keys() != labels.keys():
        listed = ", ".join(map(repr, archive.keys[:12]))
        raise InputError(
            f"{path}: cannot pair images with labels among the keys {listed}. Name them images "
            "and labels, or x_train, y_train, x_test and y_test."
        )
    name_key = next((key for key in archive.keys if _plain(key) in _NAME_KEYS), None)
    names = None if name_key is None else archive.read(name_key).ravel().tolist()

    def read_pair(keys: tuple[str, str], request: Request) -> Part:
        origin = f"{path}[{', '.join(keys)}]"
        return array_part(origin, archive.read(keys[0]), archive.read(keys[1]), names, request)

    pairs = {split: (images[split], labels[split]) for split in images}
    skipped = [{"file": f"{path}[{key}]", "reason": "it has no labels"} for key in unlabelled]
    return Source(read_parts(pairs, read_pair, request), skipped=skipped)
