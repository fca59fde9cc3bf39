"""`forgetting` (the paper's Figures 1 and 4): every method on the same seeds, in one folder."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from ogl_ext.config.command import Command, FolderFlags
from ogl_ext.config.flags import Values
from ogl_ext.config.precedence import resolve
from ogl_ext.config.settings import FLAGS, Settings
from ogl_ext.engine.record import CONFIG, check_same_settings, is_run
from ogl_ext.engine.run import RESULT, Run
from ogl_ext.engine.start import start
from ogl_ext.errors import InputError
from ogl_ext.runs.files import read_record
from ogl_ext.spaces.pretrained import PREFIX
from ogl_ext.studies.forgetting_plots import plot_study
from ogl_ext.studies.measures import print_measures, summarise
from ogl_ext.studies.stages import CONTROL, PLAIN, Contender, Design, Scope, StagedTraining
from ogl_ext.training import DivergedError

_TRIALS = "trials.json"
_QUICK_CELLS = {"darts": 3, "nb201": 1}


def run_forgetting(**flags: Any) -> None:
    invocation = COMMAND.invocation(**flags)
    given = invocation.given
    if given.get("space", "").startswith(PREFIX):
        raise InputError("--space: the study trains from scratch. Give a space that is not timm's.")
    # A misspelt name is refused before the data is read.
    for name in Scope.of(given).names():
        Contender.named(name)
    if not (invocation.resume and is_run(invocation.out)):
        invocation = replace(invocation, given=resolve(given, file=_defaults(Settings.of(given))))
    with start(invocation) as run:
        if run.setup.group.size > 1:
            raise InputError("The study runs in one process. Start it without torchrun.")
        stored = run.stored or {"scope": {}, "design": {}}
        check_same_settings(run.path, stored["design"], given)
        design, scope = Design.of(stored["design"] | given), Scope.of(stored["scope"] | given)
        seeds, names = range(run.setup.seed, run.setup.seed + scope.seeds), scope.names()
        # Bad options are refused here, before anything is written or trained.
        probe = StagedTraining(run.setup, design, seeds[0], on_step=lambda: None)
        for name in names:
            steps = probe.trainer(probe.new_method(Contender.named(name)), 0).recipe.steps
        run.config |= {"design": design.values(), "scope": scope.values()}
        with run.opened():
            run.write_json(CONFIG, (run.stored or run.config) | {"scope": scope.values()})
            phases = {
                "trials": partial(_run_missing, design, seeds, names, steps),
                "result": partial(_summarise, names),
            }
            run.perform(phases)


# The settings that the study reads, with a help text where the search's own does not fit.
_READ = (
    *("data", "test_data", "class_level", "space", "cells", "channels", "weight_decay"),
    *("calibration_batches", "device", "backend", "cuda_graphs", "quiet"),
)
_REWORDED = {
    "preset": "paper gives the published supernet and 30 epochs a stage",
    "seed": "the first seed",
    "image_size": "resize images to this side (quick: 14, except for digits)",
    "steps": "steps in each stage (quick: 200)",
    "epochs": "epochs in each stage, in place of steps",
    "batch_size": "images a step (default: 64)",
    "lr": "learning rate at the start of each stage (quick: 0.05)",
    "rank": "gradient directions that ogl keeps per slot (default: 64)",
    "final_images": "validation images to score on (quick: 1000)",
}
COMMAND = Command(
    "forgetting",
    run_forgetting,
    {name: FolderFlags.flags()[name] for name in ("out", "resume")}
    | Scope.flags()
    | Design.flags()
    | {name: FLAGS[name] for name in _READ}
    | {name: FLAGS[name].but(help=text) for name, text in _REWORDED.items()},
    common=("data", "out", "methods", "seeds", "space", "resume"),
    epilog="A resumed study may have other --methods and --seeds, and runs only what is missing.",
)


def _defaults(chosen: Settings) -> Values:
    """Every setting that the study reads, so that the search's presets cannot change it."""
    values: Values = {"batch_size": 64, "rank": 64, "weight_decay": 3e-4, "padding": "black"}
    off = ("half_split", "align", "half_resolution", "valid_genotypes", "plain_pools")
    values |= dict.fromkeys(off, False)
    if chosen.run.preset == "paper":
        return values | {"epochs": 30, "lr": 0.025, "calibration_batches": 4, "final_images": 10000}
    values |= {"steps": 200, "lr": 0.05, "calibration_batches": 2, "final_images": 1000}
    if chosen.data.source != "digits":
        values["image_size"] = 14
    if chosen.run.space in _QUICK_CELLS:
        values |= {"cells": _QUICK_CELLS[chosen.run.space], "channels": 8}
    return values


def _run_missing(design: Design, seeds: range, names: Sequence[str], steps: int, run: Run) -> None:
    """Each method's curve is saved as soon as it is complete, so no checkpoint is needed."""
    setup, size, file = run.setup, run.setup.supernet_size, run.path / _TRIALS
    batch_size = setup.settings.supernet.batch_size
    plan = {
        "Data": f"{setup.data.name}, at {setup.task.height}×{setup.task.width}",
        "Supernet": f"{setup.settings.run.space}, --cells {size.cells} --channels {size.channels}",
        "Stages": f"{design.stages}, each {steps:,} steps of {batch_size} images",
        "Methods": ", ".join(names),
        "Seeds": f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else str(seeds[0]),
    }
    run.display.table("Plan", plan | {"Folder": str(run.path)})
    saved = read_record(file, seeds=dict)["seeds"] if run.stored and file.exists() else {}
    run.write_json(_TRIALS, {"seeds": saved})
    trials = run.state["trials"] = {s: saved.setdefault(str(s), {"curves": {}}) for s in seeds}
    missing = {seed: [n for n in names if n not in trials[seed]["curves"]] for seed in seeds}
    left = sum(design.stages_left(missing[seed], "alone" in trials[seed]) for seed in seeds)
    with run.progress("Training", left * steps) as reached:
        taken = count(1)
        for seed, trial in trials.items():
            stages, name = StagedTraining(setup, design, seed, lambda: reached(next(taken))), PLAIN
            trial["architectures"] = list(map(setup.space.to_json, stages.architectures))
            try:
                if "alone" not in trial:
                    trial["alone"] = stages.alone()
                    run.write_json(_TRIALS, {"seeds": saved})
                for name in missing[seed]:
                    trial["curves"][name] = stages.in_turn(Contender.named(name))
                    run.write_json(_TRIALS, {"seeds": saved})
            except DivergedError as error:
                # Plain SGD and the control run whatever the methods are.
                optional = name not in (PLAIN, CONTROL)
                remedy = "Resume with other --methods, or start" if optional else "Start"
                raise DivergedError(
                    f"{name}, seed {seed}: {error} {remedy} a new study with a lower --lr."
                ) from None


def _summarise(names: Sequence[str], run: Run) -> None:
    result = summarise(run.state["trials"], names)
    run.write_json(RESULT, result)
    plots = plot_study(run.path, run.state["trials"], names)
    print_measures(run.display, result)
    run.display.line(f"Wrote {', '.join([RESULT, *plots])} in {run.path}")
