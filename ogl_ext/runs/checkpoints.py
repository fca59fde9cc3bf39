"""Numbered checkpoints. The one before the newest is kept, in case the newest is damaged."""

import contextlib
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ogl_ext.errors import InputError
from ogl_ext.runs.files import NewerFormatError
from ogl_ext.runs.state import flatten, unflatten
from ogl_ext.runs.tensors import load_tensors, save_tensors

FOLDER = "checkpoints"
_KIND = "checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: Any
    metrics_bytes: int


def _oldest_first(run: Path) -> list[Path]:
    files = (run / FOLDER).glob("*.safetensors")
    return sorted((file for file in files if file.stem.isdecimal()), key=lambda f: int(f.stem))


def write_checkpoint(run: Path, state: Any, metrics_bytes: int, last_good: Path | None) -> Path:
    """Write the next checkpoint, and only then delete the others, except `last_good`."""
    earlier = _oldest_first(run)
    number = int(earlier[-1].stem) + 1 if earlier else 1
    path = run / FOLDER / f"{number:06}.safetensors"
    tree, tensors = flatten(state)
    save_tensors(path, tensors, _KIND, {"state": tree, "metrics_bytes": metrics_bytes})
    for file in earlier:
        if file != last_good:
            file.unlink(missing_ok=True)
    return path


def read_checkpoint(run: Path) -> Checkpoint | None:
    """The newest checkpoint that is intact, or None if the run has not saved one yet."""
    faults: list[str] = []
    for path in reversed(_oldest_first(run)):
        try:
            tensors, metadata = load_tensors(path, _KIND)
        except NewerFormatError:
            raise
        except InputError as error:
            faults.append(str(error))
            continue
        if faults:
            warnings.warn(
                f"The newest checkpoint is damaged; continuing from {path}.", stacklevel=2
            )
        return Checkpoint(path, unflatten(metadata["state"], tensors), metadata["metrics_bytes"])
    if faults:
        raise InputError(
            f"{faults[0]} No earlier checkpoint is usable. To start this run again from its "
            f"first step, delete {run / FOLDER} and use --resume."
        )
    return None


def latest_checkpoint(run: str | Path) -> Any:
    """The state in the newest intact checkpoint, or None. Takes no lock and changes nothing."""
    checkpoint = read_checkpoint(Path(run))
    return checkpoint.state if checkpoint else None


def remove_checkpoints(run: Path) -> None:
    for file in _oldest_first(run):
        file.unlink()
    with contextlib.suppress(OSError):
        (run / FOLDER).rmdir()
