"""What a call prints."""

from collections.abc import Mapping
from typing import Any

from ogl_ext.adaxpert.condition import Change
from ogl_ext.adaxpert.growth import listed
from ogl_ext.adaxpert.history import History
from ogl_ext.adaxpert.settings import Options
from ogl_ext.workflows.data_summary import accuracy_rows, data_rows, warn_of_skipped_files
from ogl_ext.workflows.display import Display, format_duration
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.retraining import retraining_schedule

NO_CHANGE = "no change needed"


def print_data(display: Display, job: Job, history: History) -> None:
    rows = data_rows(job.data) | {
        "Current model": str(history.current or "none yet"),
        "Device": f"{job.device}; {job.backend} back end",
    }
    display.table(f"Call {len(history.calls) + 1}", rows)
    warn_of_skipped_files(display, job.data)


def print_change(display: Display, change: Change, options: Options, reason: str) -> None:
    rows = {
        "Accuracy": f"{change.accuracy_before:.2%} on the data that it was built from, "
        f"{change.accuracy_now:.2%} on this data",
        "Drop": f"{change.accuracy_drop:.4f}, against a threshold of {options.threshold:g}",
        "Distance": f"{change.distances[options.distance]:.3g} ({options.distance})",
        "Decision": reason if reason == NO_CHANGE else f"adapt ({reason})",
    }
    display.table("The current model", rows)


def print_schedule(display: Display, job: Job, options: Options, first: bool) -> None:
    settings, (feed, recipe) = job.settings, retraining_schedule(job)
    length = f"{settings.steps:,} steps" if settings.steps else f"{settings.epochs:,} epochs"
    rows = {"Supernet": f"{settings.channels} channels; {length}, method {settings.method}"}
    if not first:
        rows["Controller"] = f"{settings.candidates:,} candidates, lambda {options.trade_off:g}"
    rows["Retraining"] = (
        f"{settings.retrain_channels} channels; {recipe.steps:,} steps of {feed.batch_size} images"
    )
    display.table(f"Plan ({settings.preset} preset, seed {settings.seed})", rows)


def print_result(display: Display, job: Job, history: History, result: Mapping[str, Any]) -> None:
    size = f"{result['params']:,} parameters, {result['madds']:,} multiply-adds"
    outcome = "is the first" if result["adapted"] else f"stays: {NO_CHANGE}"
    if result["adapted"] and len(history.calls) > 1:
        before = history.calls[-2]
        same = before["architecture"] == result["architecture"]
        outcome = f"is retrained, with {'the same' if same else 'an adjusted'} architecture"
        size += f" (before: {before['madds']:,})"
    rows = {
        "Model": f"{result['model']} {outcome}",
        "Architecture": job.space.to_text(job.space.from_json(result["architecture"])),
        "Size": size,
        **accuracy_rows(job.data, result),
        "Time": format_duration(result["seconds"]),
        "Folder": str(history.path),
    }
    display.table("Result", rows)
    if result["unlearnt_classes"]:
        display.warn(
            f"The model cannot predict the new classes {listed(result['unlearnt_classes'])}, "
            "since the drop is within the threshold. To learn them now, add --force."
        )
    for name in ("params", "madds"):
        if result[name] > (getattr(job.settings, f"max_{name}") or result[name]):
            display.warn(f"The current model is over --max-{name}. To replace it, add --force.")
