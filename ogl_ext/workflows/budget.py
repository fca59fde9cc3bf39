"""`--minutes`: time each kind of work briefly, and plan the phases to fill the budget.

The winner's speed is known only after selection, so the length of retraining is settled then.
`config.json` gets the whole schedule as ordinary settings.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from ogl_ext.config.command import Invocation
from ogl_ext.config.effort import effort_on
from ogl_ext.config.flags import Values
from ogl_ext.config.settings import Settings
from ogl_ext.engine.record import CONFIG
from ogl_ext.engine.run import Run
from ogl_ext.engine.setup import Setup
from ogl_ext.engine.start import with_full_paths
from ogl_ext.errors import InputError
from ogl_ext.phases.result import chosen_architecture
from ogl_ext.phases.standalone import closing_batches, standalone_schedule, standalone_trainer
from ogl_ext.phases.supernet import supernet_trainer
from ogl_ext.selection import selector_of
from ogl_ext.selection.evidence import gather
from ogl_ext.selection.trials import PLAYOFF_LENGTH, trial_trainers
from ogl_ext.spaces import Architecture
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import Trainer, seeded_generator
from ogl_ext.workflows.frontier import limits_below

# Of the minutes. The rest is for Python's start, for checkpoints, and for error.
_PLANNED = 0.93
_NEXT_TIME = 1.2  # a minimum that we name should also pass the next measurement
# Of the time that is left after measuring. Retraining gets all that these do not use.
_SUPERNET_SHARE, _SCORING_SHARE, _TRIALS_SHARE = 0.2, 0.1, 0.15
_LEAST_STEPS, _LEAST_CANDIDATES, _MOST_CANDIDATES = 30, 8, 600
_PROBE_SECONDS, _PROBE_CALLS = 0.7, 200
_FILES_SECONDS = 2.0  # for one model's file, its latency and its report
_SLICING_SECONDS = 8.0
_FORWARD_SHARE = 0.35  # of a training step


class _Speeds(NamedTuple):
    """In seconds."""

    supernet_step: float
    candidate: float
    trial_step: float
    retraining_step: float  # of all models together
    steps_an_epoch: tuple[int, int]  # of the supernet and of retraining


def plan_minutes(run: Run, invocation: Invocation, began: float) -> None:
    """Give a new run the schedule that fits. `began` is when the command did."""
    setup, given, asked = run.setup, invocation.given, run.setup.settings.selection
    is_open = asked.retrain and not _is_given(given, "retrain_")
    is_repeated = not is_open and _is_given(given, "") and "candidates" in given
    if asked.minutes is None or run.stored or is_repeated:
        return
    setup.display.line("Timing this machine")
    speeds = _measure(setup)
    spent = setup.group.from_leader(lambda: time.monotonic() - began)
    seconds = _PLANNED * 60 * asked.minutes - spent
    schedule, retraining = _schedule(setup, given, speeds, seconds)
    needed = (_LEAST_STEPS if is_open else _steps(setup, speeds)[1]) * speeds.retraining_step
    if retraining < needed:
        schedule, shortfall = _schedule(setup, given, speeds, 0)
        if (retraining := seconds + shortfall) < needed:
            least = _NEXT_TIME * (spent - shortfall + needed) / _PLANNED / 60
            raise InputError(
                f"--minutes {asked.minutes:g} is too short: the minimum for this search on this "
                f"machine is about {math.ceil(10 * least) / 10:g}. Raise it, or lower --image-size."
            )
    if is_open:
        schedule["retrain_steps"] = max(int(retraining / speeds.retraining_step), _LEAST_STEPS)
    effort = effort_on(setup.device, setup.data)
    planned = replace(invocation, given=given | schedule).fitted_to(setup.space, setup.data, effort)
    run.setup = replace(setup, settings=Settings.of(with_full_paths(planned)))
    run.config["settings"] = run.setup.settings.values()
    if is_open:
        selection = _selection_seconds(run.setup.settings.values(), speeds)
        run.config["retrain_until"] = seconds - (asked.frontier - 1) * selection


def settle_retraining(run: Run) -> None:
    """With the winner known, give retraining the time that is left."""
    config = run.stored or run.config
    if (until := config.get("retrain_until")) is None:
        return
    step = _retraining_step(run.setup, chosen_architecture(run))
    left = until - run.setup.group.from_leader(lambda: run.seconds) - _closing(run.setup, step)
    run.setup = run.setup.but(retrain_steps=max(int(left / step), _LEAST_STEPS))
    settings = config["settings"] | {"retrain_steps": run.setup.settings.retraining.steps}
    run.write_json(CONFIG, config | {"settings": settings, "retrain_until": None})


def _is_given(given: Values, prefix: str) -> bool:
    return bool(given.keys() & {f"{prefix}steps", f"{prefix}epochs"})


def _steps(setup: Setup, speeds: _Speeds) -> list[int]:
    trainings = setup.settings.supernet, setup.settings.retraining
    return [t.recipe(n).steps for t, n in zip(trainings, speeds.steps_an_epoch, strict=True)]


def _schedule(setup: Setup, given: Values, speeds: _Speeds, seconds: float) -> tuple[Values, float]:
    """The settings of the search that were not given, and the seconds left for retraining.

    With too few `seconds`, they are the least that will do, and what is left is negative.
    """
    asked = setup.settings.selection
    shares = _SUPERNET_SHARE + _SCORING_SHARE + _TRIALS_SHARE * bool(speeds.trial_step)
    scale = max(seconds, 0) / (1 if asked.retrain else shares)
    affordable = int(_SCORING_SHARE * scale / asked.frontier / speeds.candidate)
    schedule: Values = {"candidates": min(max(affordable, _LEAST_CANDIDATES), _MOST_CANDIDATES)}
    if speeds.trial_step:
        trials = int(_TRIALS_SHARE * scale / asked.frontier / speeds.trial_step / asked.trial_steps)
        schedule["finalists"] = max(min(trials, asked.finalists), 1)
        schedule["playoff"] = min(max(trials - asked.finalists, 0) // PLAYOFF_LENGTH, 7)
    schedule = {name: value for name, value in schedule.items() if name not in given}
    selection = asked.frontier * _selection_seconds(setup.settings.values() | schedule, speeds)
    steps = _steps(setup, speeds)[0]
    fixed = _closing(setup, speeds.retraining_step)
    fixed += _SLICING_SECONDS * isinstance(setup.space, PretrainedSpace)
    if not _is_given(given, ""):
        share = _SUPERNET_SHARE * scale if asked.retrain else seconds - selection - fixed
        steps = schedule["steps"] = max(int(share / speeds.supernet_step), _LEAST_STEPS)
    return schedule, seconds - steps * speeds.supernet_step - selection - fixed


def _selection_seconds(values: Values, speeds: _Speeds) -> float:
    trials = values["finalists"] * (values["finalists"] > 1) + PLAYOFF_LENGTH * values["playoff"]
    trial = values["trial_steps"] * speeds.trial_step
    return (values["candidates"] + 4) * speeds.candidate + trials * trial


def _closing(setup: Setup, retraining_step: float) -> float:
    """Validating, recalibrating, testing and writing."""
    files = _FILES_SECONDS * setup.settings.selection.frontier
    return files + closing_batches(setup) * _FORWARD_SHARE * retraining_step


def _measure(setup: Setup) -> _Speeds:
    space, asked, selector = setup.space, setup.settings.selection, selector_of(setup)
    drawn = setup.limits.sample(6, seeded_generator(setup.seed, "timing"))
    drawn.sort(key=lambda each: setup.cost(space.live(each)).madds)
    large = drawn[-1 - len(drawn) // 4]  # selection favours the larger ones
    probe = setup.but(steps=10 * _PROBE_CALLS, trial_steps=10 * _PROBE_CALLS)
    trainer = supernet_trainer(probe)
    supernet_step = _step_seconds(setup, trainer)
    scorer, turns = setup.screening_scorer(trainer.model), iter(_PROBE_CALLS * 2 * drawn[::-1])

    def score() -> None:
        scorer.forget()
        gather(setup, scorer, selector.uses_capacity, next(turns))

    has_trials = selector.uses_trials and asked.trial_steps
    trial = trial_trainers(probe, [large], probe.settings.selection.trial_steps)
    return _Speeds(
        supernet_step,
        _seconds_a_call(setup, score),
        _step_seconds(setup, trial(large)) if has_trials else 0.0,
        _retraining_step(setup, large) if asked.retrain else 0.0,
        (trainer.feed.steps_per_epoch, standalone_schedule(setup)[0].steps_per_epoch),
    )


def _retraining_step(setup: Setup, largest: Architecture) -> float:
    """The seconds of one step of `largest`, and of one of each smaller model of a frontier."""
    probe, models = setup.but(retrain_steps=10 * _PROBE_CALLS), [largest]
    for _ in range(setup.settings.selection.frontier - 1):
        if limits := limits_below(setup, models[-1]):
            with suppress(InputError):  # that model will be left out
                generator = seeded_generator(setup.seed, "timing")
                drawn = setup.but(**limits).limits.sample(4, generator)
                models.append(max(drawn, key=lambda each: setup.cost(each).madds))
    return sum(_step_seconds(setup, standalone_trainer(probe, each)) for each in models)


def _step_seconds(setup: Setup, trainer: Trainer) -> float:
    trainer.index = trainer.recipe.steps // 2  # where drop-path is on
    trainer.recipe = replace(trainer.recipe, lr=0.0)  # a probe must not diverge
    return _seconds_a_call(setup, partial(next, trainer.run()))


def _seconds_a_call(setup: Setup, work: Callable[[], object]) -> float:
    """All processes make the same calls, and get the leader's time."""

    def timed(calls: int) -> float:
        start = time.monotonic()
        for _ in range(calls):
            work()
        if setup.device.type == "cuda":
            torch.cuda.synchronize(setup.device)
        return setup.group.from_leader(lambda: (time.monotonic() - start) / calls)

    # A GPU's first calls also load kernels and capture graphs.
    timed(1 + _PROBE_CALLS // 5 * (setup.device.type == "cuda"))
    calls = min(max(round(_PROBE_SECONDS / timed(1)), 1), _PROBE_CALLS // 2)
    # The first calls also pay for fresh memory, which a long phase does only once.
    return min(timed(calls), timed(calls))
