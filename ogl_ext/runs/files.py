"""Atomic writes and versioned JSON."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ogl_ext.errors import InputError
from ogl_ext.runs.text import read_text

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"


class NewerFormatError(InputError):
    """A file from a later release. Unlike a damaged file, it is never passed over."""


def check_version(path: str | Path, version: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path}: format_version is {version!r}. Restore the file from a copy.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path}: written in format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade ogl_ext."
        )


def write_failure(path: str | Path, error: OSError) -> InputError:
    return InputError(
        f"{path}: cannot be written ({error.strerror or error}). What was saved before is intact. "
        "Free some space or check the folder and its permissions, then try again; "
        "a run continues with --resume."
    )


def write_bytes(path: str | Path, content: bytes) -> None:
    """Replace `path` in one step: after any crash it holds the old content or the new."""
    path = Path(path)
    partial = path.parent / f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise write_failure(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    # Makes the rename survive a power cut. Windows and some network mounts cannot do this.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def json_bytes(value: Any, indent: int | None = None) -> bytes:
    """Strict JSON and a newline, in UTF-8. NaN and infinity, which JSON lacks, become null."""
    text = json.dumps(_finite(value), indent=indent, ensure_ascii=False)
    # File names that are not valid Unicode hold lone surrogates; this writes JSON's own escape.
    return text.encode(errors="backslashreplace") + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: str | Path, content: Mapping[str, Any]) -> None:
    """Write an object atomically, with its `format_version`."""
    write_bytes(path, json_bytes({"format_version": FORMAT_VERSION, **content}, indent=2))


def read_json(path: str | Path) -> dict[str, Any]:
    """Read an object. One that a person wrote may leave out `format_version`."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Correct or restore it.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: holds no JSON object. It should start with '{{'.")
    check_version(path, content.get("format_version", FORMAT_VERSION))
    return content


def read_record(path: str | Path, **parts: type) -> dict[str, Any]:
    """Read an object that a run wrote, and that must have these parts."""
    content = read_json(path)
    for name, kind in parts.items():
        if not isinstance(content.get(name), kind):
            raise InputError(f"{path}: {name!r} is missing or damaged. Restore it from a copy.")
    return content
