"""What a call prints."""

from collections.abc import Mapping
from typing import Any

from ogl_ext.adaxpert.condition import Change
from ogl_ext.adaxpert.history import History
from ogl_ext.adaxpert.settings import AdaptSettings
from ogl_ext.data.wording import listed
from ogl_ext.engine.data_summary import accuracy_rows, data_rows, warn_of_skipped_files
from ogl_ext.engine.display import Display, format_duration
from ogl_ext.engine.setup import Setup
from ogl_ext.phases.standalone import standalone_schedule

NO_CHANGE = "no change needed"


def print_data(setup: Setup, history: History) -> None:
    rows = data_rows(setup.data) | {
        "Current model": str(history.current or "none yet"),
        "Device": f"{setup.device}; {setup.backend} back end",
    }
    setup.display.table(f"Call {len(history.calls) + 1}", rows)
    warn_of_skipped_files(setup.display, setup.data)


def print_change(display: Display, change: Change, options: AdaptSettings, reason: str) -> None:
    rows = {
        "Accuracy": f"{change.accuracy_before:.2%} on the data that it was built from, "
        f"{change.accuracy_now:.2%} on this data",
        "Drop": f"{change.accuracy_drop:.4f}, against a threshold of {options.threshold:g}",
        "Distance": f"{change.distances[options.distance]:.3g} ({options.distance})",
        "Decision": reason if reason == NO_CHANGE else f"adapt ({reason})",
    }
    display.table("The current model", rows)


def print_schedule(setup: Setup, options: AdaptSettings, first: bool) -> None:
    settings, (feed, recipe) = setup.settings, standalone_schedule(setup)
    asked, candidates = settings.supernet, settings.selection.candidates
    length = f"{asked.steps:,} steps" if asked.steps else f"{asked.epochs:,} epochs"
    widths = [
        f"{n} channels; " if n else "" for n in (asked.channels, settings.retraining.channels)
    ]
    rows = {"Supernet": f"{widths[0]}{length}, method {asked.method}"}
    if not first:
        rows["Controller"] = f"{candidates:,} candidates, lambda {options.trade_off:g}"
    length = f"{recipe.steps:,} steps of {feed.batch_size} images"
    rows["Retraining"] = widths[1] + length
    setup.display.table(f"Plan ({settings.run.preset} preset, seed {setup.seed})", rows)


def print_result(setup: Setup, history: History, result: Mapping[str, Any]) -> None:
    size = f"{result['params']:,} parameters, {result['madds']:,} multiply-adds"
    outcome = "is the first" if result["adapted"] else f"stays: {NO_CHANGE}"
    if result["adapted"] and len(history.calls) > 1:
        before = history.calls[-2]
        same = before["architecture"] == result["architecture"]
        outcome = f"is retrained, with {'the same' if same else 'an adjusted'} architecture"
        size += f" (before: {before['madds']:,})"
    rows = {
        "Model": f"{result['model']} {outcome}",
        "Architecture": setup.space.to_text(setup.space.from_json(result["architecture"])),
        "Size": size,
        **accuracy_rows(setup.data, result),
        "Time": format_duration(result["seconds"]),
        "Folder": str(history.path),
    }
    setup.display.table("Result", rows)
    if result["unlearnt_classes"]:
        setup.display.warn(
            f"The model cannot predict the new classes {listed(result['unlearnt_classes'])}, "
            "since the drop is within the threshold. To learn them now, add --force."
        )
    for name in ("params", "madds"):
        if result[name] > (getattr(setup.settings.selection, f"max_{name}") or result[name]):
            setup.display.warn(
                f"The current model is over --max-{name}. To replace it, add --force."
            )
