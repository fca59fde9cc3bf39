"""Folders of IDX files, the format of MNIST and its relatives, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from ogl_ext.data.images import Part, Request, Source
from ogl_ext.data.limits import check_array_bytes
from ogl_ext.data.readers.common import (
    SPLIT_WORDS,
    array_part,
    first_folder,
    read_parts,
    visible_entries,
)
from ogl_ext.errors import InputError

_NAME = re.compile(r"(.*?)[-_.]?(images|labels)[-_.]idx\d?([-_.]?[a-z]+)?(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# Fashion-MNIST's files have the names of MNIST's. Its first training labels tell it apart.
_FASHION_LABELS = [9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9, 5, 5, 7, 9]


def read(root: Path, request: Request) -> Source | None:
    """None if the folder has no IDX files."""
    folder = first_folder(root, ["raw"], lambda place: bool(_find_files(place)))
    if folder is None:
        return None

    def read_pair(files: dict[str, Path], request: Request) -> Part:
        for role in ("images", "labels"):
            if role not in files:
                raise InputError(
                    f"{next(iter(files.values()))}: its {role} file is missing. Add it."
                )
        images, labels = read_array(files["images"]), read_array(files["labels"])
        return array_part(str(files["images"]), images, labels, None, request)

    parts = read_parts(_find_files(folder), read_pair, request)
    labels = parts["train"].labels if "train" in parts else ()
    return Source(parts, flip=np.array_equal(labels[: len(_FASHION_LABELS)], _FASHION_LABELS))


def _find_files(folder: Path) -> dict[str, dict[str, Path]]:
    found: dict[str, dict[str, Path]] = {}
    prefixes: dict[str, str] = {}
    for path in visible_entries(folder):
        match = _NAME.fullmatch(path.name)
        if not match or not path.is_file():
            continue
        prefix, role = match[1].lower(), match[2].lower()
        split = SPLIT_WORDS.get(re.split(r"[-_.]", prefix)[-1], "train")
        if prefixes.setdefault(split, prefix) != prefix:
            raise InputError(
                f"{folder}: holds more than one IDX data set ({prefixes[split]} and {prefix}). "
                "Give each a folder of its own."
            )
        # Of a file and its archive, the archive sorts last and wins: it has a checksum.
        found.setdefault(split, {})[role] = path
    return found


def read_array(path: Path) -> np.ndarray:
    def damaged(cause: object) -> InputError:
        return InputError(f"{path}: not a whole IDX file ({cause}). Download or write it again.")

    with path.open("rb") as raw:
        # By content, since browsers unpack downloads without renaming them.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            zero, type_code, dimensions = struct.unpack(">HBB", file.read(4))
            if zero or type_code not in _TYPES or not 1 <= dimensions <= 4:
                raise damaged("it starts with other bytes")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            dtype = np.dtype(_TYPES[type_code])
            size = math.prod(shape) * dtype.itemsize
            if not size:
                raise damaged(f"its shape, {shape}, is empty")
            check_array_bytes(path, size)
            content = file.read(size + 1)
        except (struct.error, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise damaged(error) from error
    if len(content) != size:
        raise damaged(f"its length does not match the shape {shape}")
    return np.frombuffer(content, dtype).reshape(shape)
