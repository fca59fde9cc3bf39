"""Trials: the first steps of each finalist's own training, to see how fast it learns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from ogl_ext.spaces import Architecture
from ogl_ext.training import DivergedError, Trainer
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.presets import worth_halving
from ogl_ext.workflows.retraining import retraining_trainer
from ogl_ext.workflows.session import Session

PLAYOFF_LENGTH = 5  # in trials


def trial_job(job: Job, steps: int) -> Job:
    """As deep as the retrained network, since depth decides what trains, but no wider than the
    supernet, and with no regularisation."""
    settings = job.settings
    trial = replace(
        settings,
        retrain_channels=min(job.supernet_size.channels, job.network_size.channels),
        retrain_steps=steps,
        retrain_batch_size=settings.trial_batch_size,
        retrain_lr=settings.retrain_lr * settings.trial_batch_size / settings.retrain_batch_size,
        retrain_on_valid=False,
        epoch_decay=None,
        zoom=0.0,
        turn=0.0,
        cutout=0.0,
        drop_path=0.0,
        auxiliary=0.0,
    )
    return replace(job, settings=trial)


def run_trials(
    session: Session, finalists: Sequence[Architecture], playoff: bool = False
) -> list[float]:
    """Each finalist's mean loss in its trial's second half; infinite if it overflowed."""
    title = "Playoff" if playoff else "Trials"
    steps = session.job.settings.trial_steps * (PLAYOFF_LENGTH if playoff else 1)
    job = trial_job(session.job, steps)
    # Halving buys four times the images, which tell finalists apart far better than pixels do.
    halve = worth_halving(job.task) and job.takes_halved_images(finalists, job.network_size)
    inputs = job.halved_inputs if halve else job.inputs
    done: list[float] = session.state.setdefault(title.lower(), [])
    with session.display.progress(title, len(finalists) * steps, len(done) * steps) as advance:
        for architecture in finalists[len(done) :]:
            trainer = retraining_trainer(job, architecture, inputs)
            done.append(_mean_loss(session, trainer, lambda n: advance(len(done) * steps + n)))
    return done


def _mean_loss(session: Session, trainer: Trainer, advance: Callable[[int], object]) -> float:
    losses: list[float] = []
    if saved := session.state.pop("trial", None):
        trainer.load_state_dict(saved["trainer"])
        losses = saved["losses"]
    try:
        for record in trainer.run():
            if record is not None:
                if record["skipped_steps"]:
                    return math.inf
                losses.append(record["loss"])
            advance(trainer.index)
            session.checkpoint(
                lambda: {"trial": {"trainer": trainer.state_dict(), "losses": losses}}, due=False
            )
    except DivergedError:
        return math.inf
    return fmean(losses[len(losses) // 2 :])
