"""A run in progress: its folder, log and checkpoints, which only the leading process writes."""

import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ogl_ext.runs import RunFolder
from ogl_ext.training import DivergedError, Trainer
from ogl_ext.training.loop import name_last_skipped
from ogl_ext.workflows.display import Display
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.settings import flag
from ogl_ext.workflows.signals import Interrupted, StopRequest

State = dict[str, Any]

# Very short epochs share a checkpoint, so that saving takes at most this share of the time.
_SAVING_SHARE = 0.05


class Session:
    """`state` holds what finished phases produced; a checkpoint adds the running phase's own."""

    def __init__(
        self, job: Job, path: Path, folder: RunFolder | None, display: Display, stop: StopRequest
    ) -> None:
        self.job = job
        self.path = path
        self.display = display
        self.state: State = {}
        self._folder = folder
        self._stop = stop
        self._began = self._saved = time.monotonic()
        self._seconds_to_save = 0.0

    @property
    def seconds(self) -> float:
        """The time spent on the run, including what was saved before it was resumed."""
        return time.monotonic() - self._began

    def load(self) -> None:
        """Continue from the newest intact checkpoint, if there is one."""
        state = self.job.group.from_leader(lambda: self._folder and self._folder.load_checkpoint())
        self.state = state or {}
        self._began -= self.state.pop("seconds", 0.0)

    def write(self, action: Callable[[RunFolder], object]) -> None:
        """Do something to the folder, in the leading process."""
        if self._folder is not None:
            action(self._folder)

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self.write(lambda folder: folder.write_json(name, content))

    def write_architecture(self, architecture: Any) -> None:
        """`architecture` is in its JSON form."""
        job = self.job
        network = {"task": asdict(job.task), "size": asdict(job.network_size)}
        content = {"space": job.settings.space, "architecture": architecture}
        self.write_json("architecture.json", content | network)

    def checkpoint(self, running: Callable[[], State] = dict, due: bool = True) -> None:
        """Save if `due`, if the interval has passed, or if a signal came; after a signal, stop."""
        signal_number = self.job.group.largest(self._stop.signal_number)
        late = time.monotonic() - self._saved >= self.job.settings.checkpoint_seconds
        if self._folder is not None and (due or late or signal_number):
            began = time.monotonic()
            self._folder.save_checkpoint(self.state | running() | {"seconds": self.seconds})
            self._saved = time.monotonic()
            self._seconds_to_save = self._saved - began
        if signal_number:
            raise Interrupted(
                "Stopped and saved. To continue, repeat the command with: "
                f"--out {shlex.quote(str(self.path))} --resume",
                signal_number,
            )

    def train(
        self, phase: str, trainer: Trainer, validate: Callable[[], float | None] = lambda: None
    ) -> None:
        """Run `trainer` to its end, from the checkpoint if that is of this phase.

        `validate` is called after every logged step, and may give an accuracy to log with it.
        """
        if "trainer" in self.state:
            trainer.load_state_dict(self.state.pop("trainer"))
        recipe, searching = trainer.recipe, phase == "search"
        title = "Supernet" if searching else "Retraining"
        skipped, valid_note = 0, ""
        with self.display.progress(title, recipe.steps, trainer.index) as advance:
            try:
                for record in trainer.run():
                    note = None
                    if record is not None:
                        if (accuracy := validate()) is not None:
                            record["valid_accuracy"] = accuracy
                            valid_note = f"  valid {accuracy:.1%}"
                        if self._folder is not None:
                            self._folder.log({"phase": phase} | record)
                        if record["loss"] is not None:
                            note = f"loss {record['loss']:.3f}{valid_note}"
                        if record["skipped_steps"] > 2 * skipped:
                            skipped = record["skipped_steps"]
                            self.display.warn(
                                f"{skipped} of {trainer.index} steps were skipped, because the "
                                f"loss or a gradient was not finite.{name_last_skipped(record)}"
                            )
                    advance(trainer.index, note)
                    epoch_ended = trainer.index % recipe.steps_per_epoch == 0
                    cheap = self._seconds_to_save <= _SAVING_SHARE * (
                        time.monotonic() - self._saved
                    )
                    due = (epoch_ended and cheap) or trainer.index == recipe.steps
                    self.checkpoint(lambda: {"trainer": trainer.state_dict()}, due)
            except DivergedError as error:
                rate = flag("lr" if searching else "retrain_lr")
                raise DivergedError(f"{error} Start a new run with a lower {rate}.") from None
        trainer.synchronise_buffers()
