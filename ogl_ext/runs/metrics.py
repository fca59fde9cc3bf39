"""metrics.jsonl: one JSON object a line, cut back to the checkpoint when a run resumes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ogl_ext.runs.files import FORMAT_VERSION, check_version, json_bytes, write_failure

FILE = "metrics.jsonl"


class MetricsLog:
    def __init__(self, run: Path) -> None:
        self._path = run / FILE

    def append(self, record: Mapping[str, Any]) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(json_bytes({**record, "format_version": FORMAT_VERSION}))
        except OSError as error:
            raise write_failure(self._path, error) from error

    def sync(self) -> int:
        """Force the log to disk and return its length."""
        try:
            with self._path.open("ab") as file:
                os.fsync(file.fileno())
                return file.tell()
        except OSError as error:
            raise write_failure(self._path, error) from error

    def truncate(self, length: int) -> None:
        """Keep the whole lines among the first `length` bytes."""
        if self._path.exists():
            with self._path.open("r+b") as file:
                file.truncate(file.read(length).rfind(b"\n") + 1)


def read_metrics(run: str | Path) -> list[dict[str, Any]]:
    """A run's logged records, less any line that a crash left unfinished."""
    path = Path(run) / FILE
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict):
            check_version(path, record.pop("format_version", FORMAT_VERSION))
            records.append(record)
    return records
