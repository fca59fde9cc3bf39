"""One call: measure the change, and build the next model if the condition holds."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from ogl_ext.adaxpert import summary
from ogl_ext.adaxpert.adjustment import adjust, check_supernet, fine_tuner
from ogl_ext.adaxpert.condition import Change, Survey, measure_change
from ogl_ext.adaxpert.history import History
from ogl_ext.adaxpert.settings import SPACE, Options, resolve
from ogl_ext.adaxpert.work import Result, Work
from ogl_ext.data import Data
from ogl_ext.errors import InputError
from ogl_ext.spaces import Limits, get_space
from ogl_ext.spaces.mobilenet import LARGEST
from ogl_ext.spaces.mobilenet_network import Stages
from ogl_ext.training import Group, Tally
from ogl_ext.workflows import config
from ogl_ext.workflows.display import Display
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.lifecycle import read_result
from ogl_ext.workflows.memory import check_memory
from ogl_ext.workflows.model_file import Classifier, load_model
from ogl_ext.workflows.retraining import retrain
from ogl_ext.workflows.session import Session
from ogl_ext.workflows.summary import build_result
from ogl_ext.workflows.supernet import load_supernet, save_supernet


@dataclass(frozen=True)
class Caller:
    """Everything that a call needs besides its data."""

    history: History
    given: dict[str, Any]
    start: Stages
    device: torch.device
    backend: str
    display: Display

    def prepare(self, data: Data) -> tuple[Job, Options]:
        """Fill in the preset, and refuse what could not finish."""
        given = self.given | {"reader_version": data.preprocessing.reader_version}
        if (current := self.history.current) is not None:
            channels = config.read_config(current)["settings"]["channels"]
            if given.get("channels", channels) != channels:
                raise InputError(
                    f"--channels is {given['channels']}, but the supernet in {self.history.path} "
                    f"has {channels}, and it persists. Leave it out, or choose another --out."
                )
            given = given | {"channels": channels}
        settings, options = resolve(given, len(data.train))
        job = Job(settings, data, get_space(SPACE), self.device, self.backend, Group())
        limits = Limits(
            job.space, job.task, job.network_size, settings.max_params, settings.max_madds
        )
        limits.check()
        if current is None and not limits.allows(self.start):
            raise InputError("--start is over --max-params or --max-madds. Raise the limit.")
        check_memory(job, LARGEST, job.supernet_size, settings.batch_size)
        check_memory(job, self.start, job.network_size, settings.retrain_batch_size)
        return job, options

    def load(self, folder: Path, job: Job) -> Classifier:
        return load_model(folder, self.device, backend=job.backend_request)

    def call(self, job: Job, options: Options, force: bool) -> Result:
        """With the history locked. Returns the content of `result.json`."""
        began, history, current = time.monotonic(), self.history, self.history.current
        fixed = None if current else job.space.to_json(self.start)
        work = Work(history.folder(history.models + 1), job, options, self.given, fixed)
        summary.print_data(self.display, job, history)
        change, reason = None, "first model"
        if current is not None:
            model = self.load(current, job)
            change = measure_change(job, model, Survey.load(current), options.check_images)
            reason = _reason(change, options, force or work.begun)
            summary.print_change(self.display, change, options, reason)
        adapted = reason != summary.NO_CHANGE
        distance = change.distances[options.distance] if change else None
        if adapted:
            summary.print_schedule(self.display, job, options, first=current is None)
            result = work.finish(lambda run: self._build(run, options, distance), self.display)
        else:
            result = _retested(job, model, history.folder(history.models))
        known = set(result["classes"])
        result |= {
            "adapted": adapted,
            "reason": reason,
            "model": history.models + adapted,
            "accuracy_drop": change and change.accuracy_drop,
            "distance": distance,
            "distances": change and change.distances,
            "unlearnt_classes": [name for name in job.data.classes if name not in known],
            "seconds": round(time.monotonic() - began, 1),
        }
        history.record(result, history.ledger().including(job.data))
        summary.print_result(self.display, job, history, result)
        return result

    def _build(self, session: Session, options: Options, distance: float | None) -> Result:
        job, state = session.job, session.state
        if "selected" not in state:
            state["selected"] = self._select(session, options, distance)
            session.write_architecture(state["selected"]["architecture"])
            session.checkpoint()
        architecture = job.space.from_json(state["selected"]["architecture"])
        retrained = retrain(session, architecture)
        Survey.take(job, self.load(session.path, job), options.check_images).save(session.path)
        accuracy = state["selected"]["accuracy"]
        return build_result(job, architecture, accuracy, retrained, session.seconds)

    def _select(self, session: Session, options: Options, distance: float | None) -> Result:
        job, earlier = session.job, self.history.current
        if session.state.get("supernet_saved"):
            supernet = load_supernet(session.path, job)
        else:
            trainer = fine_tuner(job, earlier)
            session.train("search", trainer)
            supernet = trainer.model
            check_supernet(job, supernet)
            save_supernet(session.path, job, supernet)
            session.state["supernet_saved"] = True
            session.checkpoint()
        if earlier is None or distance is None:
            return {"architecture": job.space.to_json(self.start), "accuracy": None}
        return adjust(session, options, supernet, earlier, distance)


def _reason(change: Change, options: Options, force: bool) -> str:
    if change.accuracy_drop > options.threshold:
        return "accuracy dropped"
    return "forced" if force else summary.NO_CHANGE


@torch.no_grad()
def _retested(job: Job, model: Classifier, folder: Path) -> Result:
    """The current model's result, on today's test images. Classes that it lacks are errors."""
    test, known, classes = job.data.test, len(model.classes), len(job.data.classes)
    tally = Tally(classes, job.device)
    for images, labels in job.inputs.evaluation(test, job.settings.batch_size, slice(None)):
        logits = functional.pad(model.network(images), (0, classes - known), value=-torch.inf)
        tally.add(logits, labels)
    today = build_result(job, model.network.architecture, None, {}, 0.0)
    confusion = tally.confusion()
    return read_result(folder) | {
        **{name: today[name] for name in ("backend", "samples", "skipped", "data")},
        "test_accuracy": sum(row["correct"] for row in tally.per_class()) / len(test),
        "macro_f1": tally.macro_f1(),
        "per_class": tally.per_class()[:known],
        "confusion": confusion and [row[:known] for row in confusion[:known]],
    }
