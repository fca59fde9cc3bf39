"""A piece of work with a run folder of its own, which is resumed if it is still the same work."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ogl_ext.adaxpert.settings import LOCAL, Options
from ogl_ext.errors import InputError
from ogl_ext.report import write_report
from ogl_ext.runs import RunFolder, read_json, unused_path
from ogl_ext.training import DivergedError
from ogl_ext.workflows import config, model_file, supernet
from ogl_ext.workflows.display import Display
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.session import Session
from ogl_ext.workflows.settings import Settings, completed
from ogl_ext.workflows.signals import Interrupted, StopRequest

Result = dict[str, Any]
# The data may move, since its content is compared. The threshold only decides whether to begin.
_FREE = (*LOCAL, "data", "test_data", "threshold")


@dataclass(frozen=True)
class Work:
    path: Path
    job: Job
    options: Options
    given: Mapping[str, Any]
    architecture: Any = None  # in its JSON form, if it is fixed in advance

    @property
    def begun(self) -> bool:
        """Whether the folder holds this very work, finished or not."""
        file = self.path / config.FILE
        return file.exists() and _identity(read_json(file)) == _identity(self._as_begun()._config())

    def finish(self, work: Callable[[Session], Result], display: Display) -> Result:
        """`work` gives the content of `result.json`, and is not called if that exists."""
        resume = self.begun
        if not resume and self.path.exists():
            self._set_aside(display)
        with RunFolder(self.path, resume) as folder, StopRequest() as stop:
            if not resume:
                folder.write_json(config.FILE, self._config())
            if not (self.path / "result.json").exists():
                if resume:
                    display.line(f"Resuming {self.path}")
                session = Session(self._as_begun().job, self.path, folder, display, stop)
                session.load()
                try:
                    folder.write_json("result.json", work(session))
                except Interrupted as stopped:
                    message = "Stopped and saved. To continue, repeat the command."
                    raise Interrupted(message, stopped.signal_number) from None
                except DivergedError as error:
                    # Nothing is resumed from weights that led here, and earlier models stay.
                    folder.remove_checkpoints()
                    (self.path / supernet.FILE).unlink(missing_ok=True)
                    raise DivergedError(f"{error} Nothing of this attempt is kept.") from None
            if (self.path / model_file.FILE).exists():
                write_report(self.path, self.job.space)
            folder.remove_checkpoints()
            return folder.read_json("result.json")

    def _as_begun(self) -> "Work":
        """Settings that are newer than the folder keep their old behaviour, unless given."""
        known = read_json(self.path / config.FILE).get("settings", {}).keys() | self.given.keys()
        values = {name: value for name, value in asdict(self.job.settings).items() if name in known}
        return replace(self, job=replace(self.job, settings=Settings(**values)))

    def _config(self) -> dict[str, Any]:
        own = {"options": asdict(self.options), "given": dict(self.given)}
        return config.describe_run(self.job, "adapt", self.architecture) | own

    def _set_aside(self, display: Display) -> None:
        aside = unused_path(self.path.with_name(f"{self.path.name}-abandoned"))
        try:
            self.path.rename(aside)
        except OSError as error:
            raise InputError(f"{self.path}: cannot be moved ({error.strerror}). Move it.") from None
        display.warn(
            f"{self.path} was begun with other data or settings, so it starts again. "
            f"What it held is now in {aside}, which you can delete."
        )


def _identity(described: Mapping[str, Any]) -> tuple[Any, ...]:
    values = completed(described.get("settings", {})) | described.get("options", {})
    fixed = {name: value for name, value in values.items() if name not in _FREE}
    return fixed, described.get("data", {}).get("fingerprint"), described.get("architecture")
