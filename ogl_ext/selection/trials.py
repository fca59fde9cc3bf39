"""Trials: the first steps of each finalist's own training, to see how fast it learns."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean

from ogl_ext.config.presets import worth_halving
from ogl_ext.config.settings import RetrainingSettings
from ogl_ext.engine.run import Run
from ogl_ext.engine.setup import Setup
from ogl_ext.phases.standalone import standalone_trainer
from ogl_ext.spaces import Architecture
from ogl_ext.training import DivergedError, Trainer

PLAYOFF_LENGTH = 5  # in trials
_AS_IN_RETRAINING = (
    "cells",
    "warmup",
    "nesterov",
    "weight_decay",
    "grad_clip",
    "balance",
    "label_smoothing",
)


def _trial_setup(setup: Setup, steps: int) -> Setup:
    """As deep as the retrained network, since depth decides what trains, but no wider than the
    supernet. What is not named here, such as regularisation, is off."""
    full, batch_size = setup.settings.retraining, setup.settings.selection.trial_batch_size
    short = RetrainingSettings(
        channels=min(setup.supernet_size.channels, setup.network_size.channels),
        steps=steps,
        batch_size=batch_size,
        lr=full.lr * batch_size / full.batch_size,
        **{name: getattr(full, name) for name in _AS_IN_RETRAINING},
    )
    return setup.but(**short.values())


def run_trials(
    run: Run, finalists: Mapping[int, Architecture], playoff: bool = False
) -> dict[int, float]:
    """Each finalist's mean loss in its trial's second half; infinite if it overflowed."""
    title, architectures = "Playoff" if playoff else "Trials", list(finalists.values())
    steps = run.setup.settings.selection.trial_steps * (PLAYOFF_LENGTH if playoff else 1)
    setup = _trial_setup(run.setup, steps)
    # Halving buys four times the images, which tell finalists apart far better than pixels do.
    halve = worth_halving(setup.task) and setup.takes_halved_images(
        architectures, setup.network_size
    )
    inputs = setup.halved_inputs if halve else setup.inputs
    done: list[float] = run.state.setdefault(title.lower(), [])
    with run.progress(title, len(finalists) * steps, len(done) * steps) as reached:
        for architecture in architectures[len(done) :]:
            trainer = standalone_trainer(setup, architecture, inputs)
            done.append(_mean_loss(run, trainer, reached, before=len(done) * steps))
    if not any(map(math.isfinite, done)):
        raise DivergedError(
            "Every finalist overflowed in its trial. Start a new run with a lower --retrain-lr."
        )
    return dict(zip(finalists, done, strict=True))


def _mean_loss(run: Run, trainer: Trainer, reached: Callable[..., None], before: int) -> float:
    losses: list[float] = []
    if saved := run.state.pop("trial", None):
        trainer.load_state_dict(saved["trainer"])
        losses = saved["losses"]
    try:
        for line in trainer.run():
            if line is not None:
                if line["skipped_steps"]:
                    return math.inf
                losses.append(line["loss"])
            reached(
                before + trainer.index,
                running=lambda: {"trial": {"trainer": trainer.state_dict(), "losses": losses}},
            )
    except DivergedError:
        return math.inf
    return fmean(losses[len(losses) // 2 :])
