"""What a search and a retraining share: from the user's settings to an open, finished run."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ogl_ext.data.readers import DataSource
from ogl_ext.errors import InputError
from ogl_ext.report import write_report
from ogl_ext.runs import RunFolder, read_json, unused_path
from ogl_ext.runs.files import read_record
from ogl_ext.spaces import Space, get_space
from ogl_ext.training import join_group, resolve_device
from ogl_ext.workflows import config
from ogl_ext.workflows.display import Display
from ogl_ext.workflows.job import PYTHON_OBJECT, Job, prepare_job
from ogl_ext.workflows.memory import naming_flags_when_out_of_memory
from ogl_ext.workflows.session import Session
from ogl_ext.workflows.settings import Settings, normalise
from ogl_ext.workflows.signals import StopRequest
from ogl_ext.workflows.summary import print_result

RESULT = "result.json"
Result = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """What the user asked for. Values that are Python objects are kept apart from `given`."""

    command: str
    out: Path | None
    resume: bool
    given: dict[str, Any]
    objects: dict[str, Any]

    @classmethod
    def of(
        cls, command: str, out: str | os.PathLike[str] | None, resume: bool, **settings: Any
    ) -> "Request":
        objects: dict[str, DataSource] = {
            name: settings[name]
            for name in ("data", "test_data", "cost")
            if not isinstance(settings.get(name), str | os.PathLike | None)
        }
        given = {name: value for name, value in settings.items() if value is not None}
        if isinstance(given.get("device"), torch.device):
            given["device"] = str(given["device"])
        given = normalise(given | dict.fromkeys(objects, PYTHON_OBJECT))
        if resume and out is None:
            raise InputError("--resume needs --out, naming the run's folder.")
        return cls(command, None if out is None else Path(out), resume, given, objects)


@dataclass(frozen=True)
class Launch:
    """A request whose settings and data are accepted. Nothing is written yet."""

    request: Request
    job: Job
    display: Display
    stored: dict[str, Any] | None  # the `config.json` of the run that is resumed

    def execute(self, work: Callable[[Session], Result], architecture: Any = None) -> Result:
        """Open the run's folder and finish the run. `work` gives the content of `result.json`."""
        job, group = self.job, self.job.group
        current = config.describe_run(job, self.request.command, architecture)
        with ExitStack() as stack:
            stop = stack.enter_context(StopRequest())
            folders: list[RunFolder] = []

            def open_folder() -> tuple[str, Result | None]:
                folder = stack.enter_context(self._open(current))
                folders.append(folder)
                finished = (folder.path / RESULT).exists()
                return str(folder.path), read_result(folder.path) if finished else None

            path, result = group.from_leader(open_folder)
            session = Session(job, Path(path), next(iter(folders), None), self.display, stop)
            if result is None:
                session.load()
                session.write_json(RESULT, work(session))
                # As written, so that even the time taken is the same in every process.
                result = group.from_leader(lambda: read_json(session.path / RESULT))
            else:
                self.display.line(f"{path} is already finished.")
            session.write(lambda folder: _finish(folder, job.space))
        print_result(self.display, job, session.path, result)
        return result

    def _open(self, current: Mapping[str, Any]) -> RunFolder:
        path = self.request.out or _fresh_folder(self.request.command)
        if self.stored is not None:
            for warning in config.check_same_run(path, self.stored, current):
                self.display.warn(warning)
        with ExitStack() as unless_opened:
            folder = unless_opened.enter_context(RunFolder(path, resume=self.stored is not None))
            if self.stored is None:
                folder.write_json(config.FILE, current)
            unless_opened.pop_all()
        return folder


@contextmanager
def launch(request: Request, space: Space | None = None) -> Iterator[Launch]:
    """Check the request, join the other processes and read the data."""
    given = request.given
    device = resolve_device(given.get("device", Settings.device))
    with join_group(device) as group, ExitStack() as stack:
        stored = group.from_leader(lambda: _stored_config(request))
        if stored is not None and request.out is not None:
            config.check_same_settings(request.out, stored, request.command, given)
            given = config.stored_settings(request.out, stored, {"quiet": False} | given)
            device = resolve_device(given["device"])
        # The loop seeds torch's default generators; a caller in Python gets its own state back.
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(naming_flags_when_out_of_memory())
        display = Display(quiet=given.get("quiet", False) or not group.is_leader)
        space = space or get_space(given.get("space", Settings.space))
        job = prepare_job(given, space, device, display, group, request.objects)
        yield Launch(request, job, display, stored)


def read_result(run: Path) -> Result:
    return read_record(run / RESULT, classes=list, data=dict, params=int)


def _stored_config(request: Request) -> dict[str, Any] | None:
    out = request.out
    if out is None:
        return None
    if not request.resume:
        if os.path.exists(out / config.FILE):  # noqa: PTH110
            # Refuses the earlier run's folder now, and not after reading all the data.
            RunFolder(out).close()
        return None
    if not os.path.isdir(out):  # noqa: PTH112 (Path's raises on names that are too long)
        raise InputError(
            f"--out {out}: there is no such run to resume. Check the path, or leave out --resume."
        )
    # A run that was killed before its first write has nothing to continue, and starts again.
    return config.read_config(out) if (out / config.FILE).exists() else None


def _fresh_folder(command: str) -> Path:
    """Making the folder claims it, so runs that start together get different ones."""
    while True:
        path = unused_path(Path("runs", command))
        try:
            path.parent.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"runs: cannot be made ({error.strerror}). Give --out.") from error
        try:
            path.mkdir()
        except OSError:
            if path.exists():
                continue
        return path


def _finish(folder: RunFolder, space: Space) -> None:
    write_report(folder.path, space)
    folder.remove_checkpoints()
