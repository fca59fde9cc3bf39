"""The one way to run a job: open or resume its folder, and go through its phases."""

import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ogl_ext.config.flags import Values
from ogl_ext.engine import record
from ogl_ext.engine.setup import Setup
from ogl_ext.engine.signals import Interrupted, StopRequest
from ogl_ext.errors import InputError
from ogl_ext.report import write_report
from ogl_ext.runs import RunFolder, read_json, unused_path
from ogl_ext.runs.files import read_record

RESULT = "result.json"
Result = dict[str, Any]
State = dict[str, Any]
Phase = Callable[["Run"], object]

# Very short epochs share a checkpoint, so that saving takes at most this share of the time.
_SAVING_SHARE = 0.05
# A checkpoint of release 0.1 names no phases. Each of these keys shows which ones had finished.
_FINISHED_IF = {
    "candidates": ["supernet"],
    "supernet_saved": ["supernet"],
    "selected": ["supernet", "selection"],
}


class Run:
    """One job in one folder, which only the leading process writes.

    A phase leaves in `state` what later phases need. A checkpoint holds `state`, the names of the
    finished phases, and the running phase's own state. `stored` is the `config.json` of a run
    that is resumed, and `needs_resume_flag` says whether the user must ask for that.
    """

    def __init__(
        self,
        setup: Setup,
        command: str,
        out: Path | None,
        stored: Values | None = None,
        needs_resume_flag: bool = True,
    ) -> None:
        self.setup = setup
        self.display = setup.display
        self.path = out or Path("runs", command)
        self.config = record.describe_run(setup, command)
        self.stored = stored
        self.state: State = {}
        self.supernet_folder: Path | None = None  # if another run trained it
        self._is_unnamed = out is None
        self._needs_resume_flag = needs_resume_flag
        self._folder: RunFolder | None = None
        self._saves = False
        self._finished: list[str] = []
        self._stop = StopRequest()
        self._began = self._saved = time.monotonic()
        self._seconds_to_save = 0.0

    @property
    def seconds(self) -> float:
        """The time spent on the run, including what was saved before it was resumed."""
        return time.monotonic() - self._began

    @property
    def saving_is_cheap(self) -> bool:
        return self._seconds_to_save <= _SAVING_SHARE * (time.monotonic() - self._saved)

    def complete(
        self, phases: Mapping[str, Phase], announce: Phase | None = None, report: bool = True
    ) -> Result:
        """Take the run from its last checkpoint to its end. The last phase writes `result.json`.

        `announce` is called before any work. With `report`, the result must be `write_result`'s.
        """
        from_leader, self._saves = self.setup.group.from_leader, True
        with self.opened():
            if from_leader((self.path / RESULT).exists):
                self.display.line(f"{self.path} is already finished.")
            else:
                self._load_checkpoint()
                if announce:
                    announce(self)
                self.perform(phases)
            # As written, so that even the time taken is the same in every process.
            read = read_result if report else lambda path: read_json(path / RESULT)
            result = from_leader(lambda: read(self.path))
            if report:
                self.write(lambda folder: write_report(folder.path, self.setup.space))
            self.write(RunFolder.remove_checkpoints)
        return result

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder's lock. A new run gets its `config.json`; a resumed one must match it."""

        def lock() -> str:
            path = _claim_unused(self.path) if self._is_unnamed else self.path
            if self.stored:
                changes = record.check_same_run(path, self.stored, self.config, self.setup.data)
                for change in () if self._saves and (path / RESULT).exists() else changes:
                    self.display.warn(change)
            self._folder = stack.enter_context(RunFolder(path, resume=bool(self.stored)))
            if not self.stored:
                self._folder.write_json(record.CONFIG, self.config)
            return str(path)

        with StopRequest(), ExitStack() as stack:
            self.path = Path(self.setup.group.from_leader(lock))
            yield

    def perform(self, phases: Mapping[str, Phase]) -> None:
        """Run the phases that are not finished. Only within `complete` are checkpoints written."""
        remaining = [name for name in phases if name not in self._finished]
        try:
            with self._stop:
                for name in remaining:
                    phases[name](self)
                    self._finished.append(name)
                    if name != remaining[-1]:
                        self.checkpoint()
        except Interrupted as stop:
            flags = f" with: --out {shlex.quote(str(self.path))} --resume"
            advice = f"To continue, repeat the command{flags if self._needs_resume_flag else '.'}"
            raise Interrupted(f"Stopped and saved. {advice}", stop.signal_number) from None

    @contextmanager
    def progress(self, title: str, total: int, start: int = 0) -> Iterator[Callable[..., None]]:
        """Gives the function to call after each unit of work, where the run can stop."""
        with self.display.progress(title, total, start) as advance:

            def reached(
                done: int, note: str | None = None, running: Any = dict, due: bool = False
            ) -> None:
                advance(done, note)
                self.checkpoint(running, due)

            yield reached

    def checkpoint(self, running: Callable[[], State] = dict, due: bool = True) -> None:
        """Save if `due`, if the interval has passed, or if a signal came; after a signal, stop."""
        signal_number, began = self.setup.group.largest(self._stop.signal_number), time.monotonic()
        late = began - self._saved >= self.setup.settings.run.checkpoint_seconds
        if self._saves and self._folder and (due or late or signal_number):
            own = {"phases": self._finished, "seconds": self.seconds}
            self._folder.save_checkpoint(self.state | running() | own)
            self._saved = time.monotonic()
            self._seconds_to_save = self._saved - began
        if signal_number:
            raise Interrupted("", signal_number)

    def write(self, action: Callable[[RunFolder], object]) -> None:
        """Do something to the folder, in the leading process."""
        if self._folder is not None:
            action(self._folder)

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self.write(lambda folder: folder.write_json(name, content))

    def log(self, line: Mapping[str, Any]) -> None:
        self.write(lambda folder: folder.log(line))

    def _load_checkpoint(self) -> None:
        self._began = self._saved = time.monotonic()
        state = self.setup.group.from_leader(
            lambda: self._folder and self._folder.load_checkpoint()
        )
        self.state = state or {}
        self._began -= self.state.pop("seconds", 0.0)
        implied = [name for key in self.state for name in _FINISHED_IF.get(key, ())]
        self._finished = self.state.pop("phases", implied)


def read_result(run: Path) -> Result:
    return read_record(run / RESULT, classes=list, data=dict, params=int)


def _claim_unused(stem: Path) -> Path:
    """Making the folder claims it, so runs that start together get different ones."""
    while True:
        path = unused_path(stem)
        try:
            path.mkdir(parents=True)
            return path
        except OSError as error:
            if not path.exists():
                raise InputError(
                    f"{path}: cannot be made ({error.strerror}). Give --out."
                ) from None
