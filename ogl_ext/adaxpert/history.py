"""An adapt folder: every model in a run folder of its own, and a copy of the current on top."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ogl_ext.adaxpert.growth import Ledger
from ogl_ext.adaxpert.settings import SPACE
from ogl_ext.deploy.model_file import MODEL_FILE
from ogl_ext.engine.record import CONFIG, read_config
from ogl_ext.errors import InputError
from ogl_ext.runs import RunFolder, read_json, write_bytes, write_json
from ogl_ext.runs.files import read_record
from ogl_ext.spaces import Architecture, Space

FILE = "history.json"
_LEDGER = "splits.safetensors"
_PUBLISHED = (MODEL_FILE, "architecture.json", CONFIG, "report.html")
_RECORDED = (
    *("model", "adapted", "reason", "accuracy_drop", "distance", "architecture"),
    *("params", "madds", "test_accuracy", "classes", "samples", "seconds"),
)


class History:
    """Reading needs no lock. Write only inside `locked`."""

    def __init__(self, path: Path, can_start: bool = False) -> None:
        """With `can_start`, a refusal may advise --start, which the call does not have yet."""
        self.path = path
        try:
            self._started = (path / CONFIG).is_file()
        except OSError as error:
            raise InputError(f"--out {path}: {error.strerror}. Choose another.") from error
        config = read_json(path / CONFIG) if self._started else {}
        if self._started and (command := config.get("command")) != "adapt":
            settings = config.get("settings")
            fits = isinstance(settings, dict) and settings.get("space") == SPACE
            raise InputError(
                f"{path} holds a run of `ogl {command}`, which is never overwritten. Choose "
                f"another --out{', and name this folder with --start' * (can_start and fits)}."
            )
        self.calls = self._read_calls()

    @property
    def models(self) -> int:
        return self.calls[-1]["model"] if self.calls else 0

    @property
    def current(self) -> Path | None:
        return self.folder(self.models) if self.models else None

    def folder(self, model: int) -> Path:
        return self.path / "models" / f"{model:03}"

    def given(self, resume: bool) -> dict[str, Any]:
        """The flags that built the current model or, with `resume`, began the next."""
        for model in range(self.models + resume, 0, -1):
            file = self.folder(model) / CONFIG
            if model == self.models or file.exists():
                return read_record(file, given=dict)["given"]
        return {}

    def reading(self) -> dict[str, Any]:
        """The way of reading files that the first model was begun with."""
        if not (self.folder(1) / CONFIG).exists():
            return {}
        return {"reader_version": read_config(self.folder(1))["settings"]["reader_version"]}

    def start(self, space: Space) -> Architecture | None:
        """The architecture that the first model was begun with."""
        file = self.folder(1) / CONFIG
        return space.from_json(read_json(file)["architecture"]) if file.exists() else None

    def ledger(self) -> Ledger:
        return Ledger.load(self.path / _LEDGER) if self.models else Ledger()

    @contextmanager
    def locked(self) -> Iterator[None]:
        with RunFolder(self.path, resume=self._started) as folder:
            if self._read_calls() != self.calls:
                raise InputError(f"{self.path}: another call has just changed it. Call again.")
            if not self._started:
                folder.write_json(CONFIG, {"command": "adapt"})
                self._started = True
            if not self.calls:
                folder.write_json(FILE, {"calls": []})
            yield

    def record(self, result: Mapping[str, Any], ledger: Ledger) -> None:
        """End a call. The history is written last: until then, calling again repeats this."""
        ledger.save(self.path / _LEDGER)
        for name in _PUBLISHED:
            source, target = self.folder(result["model"]) / name, self.path / name
            if source.exists():
                content = source.read_bytes()
                if not target.exists() or target.read_bytes() != content:
                    write_bytes(target, content)
        write_json(self.path / "result.json", result)
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self.calls.append({"time": time} | {name: result[name] for name in _RECORDED})
        write_json(self.path / FILE, {"calls": self.calls})

    def _read_calls(self) -> list[dict[str, Any]]:
        if not (self._started and (self.path / "models").exists()):
            return []
        calls = read_json(self.path / FILE).get("calls")
        if not isinstance(calls, list) or not all(
            isinstance(call, dict) and isinstance(call.get("model"), int) for call in calls
        ):
            raise InputError(f"{self.path / FILE}: has no list of calls. Restore it from a copy.")
        return calls
