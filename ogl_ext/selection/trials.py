"""Trials: the first steps of each finalist's own training, to see how fast it learns."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean

from ogl_ext.config.presets import worth_halving
from ogl_ext.config.settings import RetrainingSettings
from ogl_ext.engine.run import Run
from ogl_ext.engine.setup import Setup
from ogl_ext.phases.pretrained import inherit
from ogl_ext.phases.standalone import standalone_trainer
from ogl_ext.spaces import Architecture, Network
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import DivergedError, Trainer

PLAYOFF_LENGTH = 5  # in trials
_AS_IN_RETRAINING = (
    "cells",
    "optimizer",
    "lr_falls_above",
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


def trial_trainers(
    setup: Setup, architectures: Sequence[Architecture], steps: int
) -> Callable[[Architecture], Trainer]:
    """Gives the trainer of each of these architectures."""
    setup = _trial_setup(setup, steps)
    # Halving buys four times the images, which tell finalists apart far better than pixels do.
    halve = (
        worth_halving(setup.task)
        and not isinstance(setup.space, PretrainedSpace)
        and setup.takes_halved_images(architectures, setup.network_size)
    )
    return partial(standalone_trainer, setup, inputs=setup.halved_inputs if halve else setup.inputs)


def run_trials(
    run: Run, finalists: Mapping[int, Architecture], supernet: Network, playoff: bool = False
) -> dict[int, float]:
    """Each finalist's mean loss in its trial's second half; infinite if it overflowed."""
    title, architectures = "Playoff" if playoff else "Trials", list(finalists.values())
    steps = run.setup.settings.selection.trial_steps * (PLAYOFF_LENGTH if playoff else 1)
    trainer_of = trial_trainers(run.setup, architectures, steps)
    done: list[float] = run.state.setdefault(title.lower(), [])
    with run.progress(title, len(finalists) * steps, len(done) * steps) as reached:
        for architecture in architectures[len(done) :]:
            trainer = trainer_of(architecture)
            if isinstance(run.setup.space, PretrainedSpace):
                inherit(trainer.model, supernet)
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
