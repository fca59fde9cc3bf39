"""The forgetting study (Figures 1 and 4): every method on the same seeds, in one run folder."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS
from ogl_ext.runs import RunFolder, unused_path
from ogl_ext.runs.files import read_record
from ogl_ext.studies.intervals import CONFIDENCE, Estimate
from ogl_ext.studies.measures import MEASURES, Trial, summarise
from ogl_ext.studies.stage_plots import plot_study
from ogl_ext.studies.stages import CONTROL, PLAIN, Design, Entry, Stages
from ogl_ext.studies.tables import print_columns, with_interval
from ogl_ext.training import DivergedError
from ogl_ext.workflows import config
from ogl_ext.workflows.display import Display
from ogl_ext.workflows.lifecycle import RESULT, Launch, Request, launch
from ogl_ext.workflows.settings import Settings, flag
from ogl_ext.workflows.signals import Interrupted, StopRequest

COMMAND = "forgetting"
DEFAULT_METHODS, DEFAULT_SEEDS = "none,ogl,ogl-filter,di", 5
_TRIALS = "trials.json"
_QUICK_CELLS = {"darts": 3, "nb201": 1}
_HEADER = "Method", "Forgetting", "New architecture", "Mean at the end", "Order (tau-b)"


@dataclass(frozen=True)
class Scope:
    """Which trials are reported. A resumed study may change it, and runs only what is missing."""

    methods: str = DEFAULT_METHODS
    seeds: int = DEFAULT_SEEDS

    def names(self) -> list[str]:
        # A comma before a digit belongs to an option's number, as in di:alpha=0,1.
        listed = [name.strip() for name in re.split(r",(?!\d)", self.methods)]
        names = [one for name in listed for one in (METHODS if name == "all" else [name])]
        return list(dict.fromkeys([*[PLAIN] * (PLAIN in names), CONTROL, *names]))


def run_forgetting(request: Request, scope: Mapping[str, Any], design: Mapping[str, Any]) -> None:
    """`scope` and `design` hold the fields of `Scope` and `Design` that the user gave."""
    for name, value in {**scope, **design}.items():
        least = 2 if name == "stages" else 1
        if type(value) is int and value < least:
            raise InputError(f"{flag(name)} is {value}, but must be at least {least}.")
    # A misspelt name is refused before the data is read.
    for name in Scope(**scope).names():
        Entry.named(name)
    if not (request.resume and Path(request.out or "", config.FILE).is_file()):
        request = replace(request, given=_preset(request.given) | request.given)
    with launch(request) as launched:
        if launched.job.group.size > 1:
            raise InputError("The study runs in one process. Start it without torchrun.")
        stored = launched.stored or {"scope": {}, "design": design}
        for name, value in design.items():
            if value != stored["design"][name]:
                raise InputError(
                    f"{request.out} cannot be resumed: {flag(name)} was {stored['design'][name]} "
                    f"and is now {value}. Leave it out, or choose another --out."
                )
        _run(launched, Scope(**stored["scope"] | scope), Design(**stored["design"]))


def _preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting that the study reads, so that the search's presets cannot change it."""
    chosen = Settings(**given)
    values: dict[str, Any] = {"batch_size": 64, "rank": 64, "weight_decay": 3e-4}
    values |= {"padding": "black"}
    off = ("half_split", "align", "half_resolution", "valid_genotypes", "plain_pools")
    values |= dict.fromkeys(off, False)
    if chosen.preset == "paper":
        return values | {"epochs": 30, "lr": 0.025, "calibration_batches": 4, "final_images": 10000}
    values |= {"lr": 0.05, "calibration_batches": 2, "final_images": 1000}
    if "epochs" not in given:
        values["steps"] = 200
    if chosen.data != "digits":
        values["image_size"] = 14
    if chosen.space in _QUICK_CELLS:
        values |= {"cells": _QUICK_CELLS[chosen.space], "channels": 8}
    return values


def _run(launched: Launch, scope: Scope, design: Design) -> None:
    job, display, names = launched.job, launched.display, scope.names()
    seeds = range(job.settings.seed, job.settings.seed + scope.seeds)
    # Bad options are refused here, before anything is written or trained.
    probe = Stages(job, design, seeds[0], on_step=lambda: None)
    for name in names:
        steps = probe.trainer(probe.new_method(Entry.named(name)), 0).recipe.steps
    with _open(launched, scope, design) as folder:
        size, task = job.supernet_size, job.task
        plan = {
            "Data": f"{job.data.name}, at {task.height}×{task.width}",
            "Supernet": f"{job.settings.space}, --cells {size.cells} --channels {size.channels}",
            "Stages": f"{design.stages}, each {steps:,} steps of {job.settings.batch_size} images",
            "Methods": ", ".join(names),
            "Seeds": f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else str(seeds[0]),
            "Folder": str(folder.path),
        }
        display.table("Plan", plan)
        trials = _run_missing(launched, folder, design, seeds, names, steps)
        result = summarise(trials, names)
        folder.write_json(RESULT, result)
        plots = plot_study(folder.path, trials, names)
    _print(display, result)
    display.line(f"Wrote {', '.join([RESULT, *plots])} in {folder.path}")


@contextmanager
def _open(launched: Launch, scope: Scope, design: Design) -> Iterator[RunFolder]:
    path, stored = launched.request.out or unused_path(Path("runs", COMMAND)), launched.stored
    current = config.describe_run(launched.job, COMMAND) | {"design": asdict(design)}
    for warning in config.check_same_run(path, stored, current) if stored else ():
        launched.display.warn(warning)
    with RunFolder(path, resume=stored is not None) as folder:
        folder.write_json(config.FILE, (stored or current) | {"scope": asdict(scope)})
        if stored is None or not (path / _TRIALS).exists():
            folder.write_json(_TRIALS, {"seeds": {}})
        yield folder


def _run_missing(
    launched: Launch,
    folder: RunFolder,
    design: Design,
    seeds: Sequence[int],
    names: Sequence[str],
    steps: int,
) -> dict[int, Trial]:
    """Each method's curve is saved as soon as it is complete."""
    job, saved = launched.job, read_record(folder.path / _TRIALS, seeds=dict)["seeds"]
    trials = {seed: saved.setdefault(str(seed), {"curves": {}}) for seed in seeds}
    missing = {seed: [n for n in names if n not in trials[seed]["curves"]] for seed in seeds}
    total = sum(_stages_left(design, missing[seed], "alone" in trials[seed]) for seed in seeds)
    if not total:
        return trials
    with _stepping(launched.display, folder.path, total * steps) as on_step:
        for seed, trial in trials.items():
            stages, name = Stages(job, design, seed, on_step), PLAIN
            trial["architectures"] = list(map(job.space.to_json, stages.architectures))
            try:
                if "alone" not in trial:
                    trial["alone"] = stages.alone()
                    folder.write_json(_TRIALS, {"seeds": saved})
                for name in missing[seed]:
                    trial["curves"][name] = stages.in_turn(Entry.named(name))
                    folder.write_json(_TRIALS, {"seeds": saved})
            except DivergedError as error:
                # Plain SGD and the control run whatever the methods are.
                optional = name not in (PLAIN, CONTROL)
                remedy = "Resume with other --methods, or start" if optional else "Start"
                raise DivergedError(
                    f"{name}, seed {seed}: {error} {remedy} a new study with a lower --lr."
                ) from None
    return trials


def _stages_left(design: Design, names: Sequence[str], has_alone: bool) -> int:
    """Trials with plain SGD share their first stage."""
    plain = (not has_alone) + sum(name in (PLAIN, CONTROL) for name in names)
    return design.stages * (len(names) + (not has_alone)) - max(plain - 1, 0)


@contextmanager
def _stepping(display: Display, path: Path, total: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step. It shows progress, and stops after a signal."""
    done = 0
    with StopRequest() as stop, display.progress("Training", total) as advance:

        def on_step() -> None:
            nonlocal done
            done += 1
            advance(done)
            if stop.signal_number:
                raise Interrupted(
                    "Stopped; finished trials are saved. To continue, repeat the command with: "
                    f"--out {shlex.quote(str(path))} --resume",
                    stop.signal_number,
                )

        yield on_step


def _print(display: Display, result: Mapping[str, Any]) -> None:
    def row(name: str, entry: Mapping[str, Any], sign: str) -> list[str]:
        *points, order = (Estimate(entry[key], entry["intervals"][key]) for key in MEASURES)
        cells = [with_interval(estimate, f"{{:{sign}.1f}}", 100) for estimate in points]
        return [name, *cells, with_interval(order, f"{{:{sign}.2f}}")]

    methods, seeds = result["methods"], len(result["seeds"])
    spread = f"mean of {seeds} seeds [{CONFIDENCE:.0%} interval]" if seeds > 1 else "one seed"
    rows = [row(name, entry, "") for name, entry in methods.items()]
    print_columns(display, f"Points of accuracy, {spread}", _HEADER, rows)
    for other in (PLAIN, CONTROL):
        paired = {name: entry["minus"].get(other) for name, entry in methods.items()}
        if rows := [row(name, entry, "+") for name, entry in paired.items() if entry]:
            print_columns(display, f"Minus {other}, paired by seed", _HEADER, rows)
