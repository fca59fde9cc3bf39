"""The folder that one run owns while it lasts."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from filelock import lock_descriptor

from ogl_ext.errors import InputError
from ogl_ext.runs import checkpoints, files, metrics

_CONFIG = "config.json"
_RUN_FILES = (
    _CONFIG,
    "architecture.json",
    "candidates.json",
    "model.safetensors",
    "report.html",
    "result.json",
    "supernet.safetensors",
    checkpoints.FOLDER,
    metrics.FILE,
)


def unused_path(stem: Path) -> Path:
    """`stem`, or else the first of `stem-2`, `stem-3`... that does not exist."""
    numbered = (stem.with_name(f"{stem.name}-{n}") if n > 1 else stem for n in count(1))
    return next(path for path in numbered if not path.exists())


def _lock(folder: Path) -> BinaryIO:
    """Take the folder until the returned file is closed, or the process ends in any way."""
    file = (folder / ".lock").open("ab")
    try:
        # Not `FileLock`, which may fall back on a marker file that outlives a killed run.
        if not lock_descriptor(file.fileno(), blocking=False):
            file.close()
            raise InputError(
                f"{folder}: another process is using this run folder. Wait for it to end, or "
                "choose another --out."
            )
    except OSError as error:
        # Some cluster file systems are mounted without locks; a run there is still worth having.
        warnings.warn(
            f"{folder} cannot be locked ({error.strerror}); start only one run in it.", stacklevel=2
        )
    return file


class RunFolder(AbstractContextManager["RunFolder"]):
    """Holds the folder's lock from construction to `close`. Every write is atomic."""

    def __init__(self, path: str | Path, resume: bool = False) -> None:
        self.path = Path(path)
        self._metrics = metrics.MetricsLog(self.path)
        self._last_good: Path | None = None
        try:
            if resume and not (self.path / _CONFIG).is_file():
                raise InputError(
                    f"{self.path}: no run to resume (it has no {_CONFIG}). Check --out, or leave "
                    "out --resume to start one."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = _lock(self.path)
        except OSError as error:
            raise InputError(
                f"{self.path}: cannot be used as a run folder ({error.strerror}). "
                "Choose another --out."
            ) from error
        found = [name for name in _RUN_FILES if (self.path / name).exists()]
        if found and not resume:
            self.close()
            raise InputError(
                f"{self.path}: already holds a run ({found[0]}), which is never overwritten. "
                "Continue it with --resume, or choose another --out."
            )
        for folder in (self.path, self.path / checkpoints.FOLDER):
            for leftover in folder.glob(f".*{files.PARTIAL_SUFFIX}"):
                leftover.unlink(missing_ok=True)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._lock.close()

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        files.write_json(self.path / name, content)

    def read_json(self, name: str) -> dict[str, Any]:
        return files.read_json(self.path / name)

    def log(self, record: Mapping[str, Any]) -> None:
        """Add a line to metrics.jsonl."""
        self._metrics.append(record)

    def save_checkpoint(self, state: Any) -> None:
        """Save nested dicts, lists, tuples, numbers, strings, None and tensors."""
        self._last_good = checkpoints.write_checkpoint(
            self.path, state, self._metrics.sync(), self._last_good
        )

    def load_checkpoint(self) -> Any:
        """The newest intact state, on the CPU, or None. Metrics logged after it are dropped."""
        checkpoint = checkpoints.read_checkpoint(self.path)
        self._metrics.truncate(checkpoint.metrics_bytes if checkpoint else 0)
        self._last_good = checkpoint.path if checkpoint else None
        return checkpoint.state if checkpoint else None

    def remove_checkpoints(self) -> None:
        """For a finished run. Do not call `load_checkpoint` on it again: that empties the log."""
        checkpoints.remove_checkpoints(self.path)
