"""The last phase: training one architecture from scratch, and testing it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ogl_ext.data import Split
from ogl_ext.methods import Method, MethodSetup
from ogl_ext.samplers import FixedSampler
from ogl_ext.spaces import Architecture, Network
from ogl_ext.training import (
    DivergedError,
    Feed,
    Inputs,
    Recipe,
    Tally,
    Trainer,
    derive_seed,
    evaluate,
)
from ogl_ext.training.buffers import BufferBlocks
from ogl_ext.training.recalibration import recalibrate
from ogl_ext.workflows import model_file
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.session import Session

# The validation curve has about this many points, each from at most this many images.
_CURVE_POINTS, _CURVE_IMAGES = 10, 1000
_RECALIBRATION_BATCHES = 16


def retraining_schedule(job: Job, inputs: Inputs | None = None) -> tuple[Feed, Recipe]:
    settings, data = job.settings, job.data
    augmentation = job.augmentation(settings.cutout)
    if not augmentation.resized_crop:
        augmentation = replace(augmentation, zoom=settings.zoom, turn=settings.turn)
    feed = (inputs or job.inputs).feed(
        data.train + data.valid if settings.retrain_on_valid else data.train,
        data.valid,
        settings.retrain_batch_size,
        augmentation,
        derive_seed(settings.seed, "retrain"),
        job.group,
        settings.balance,
    )
    return feed, Recipe(
        steps=settings.retrain_steps or settings.retrain_epochs * feed.steps_per_epoch,
        steps_per_epoch=feed.steps_per_epoch,
        lr=settings.retrain_lr,
        warmup=settings.retrain_warmup,
        epoch_decay=settings.epoch_decay,
        grad_clip=settings.retrain_grad_clip,
        label_smoothing=settings.label_smoothing,
        drop_path=settings.drop_path,
        auxiliary=settings.auxiliary,
        bf16=settings.bf16,
    )


def retraining_trainer(
    job: Job, architecture: Architecture, inputs: Inputs | None = None
) -> Trainer:
    """A trainer at its first step, with a new stand-alone network."""
    settings = job.settings
    feed, recipe = retraining_schedule(job, inputs)
    setup = MethodSetup(
        weight_decay=settings.retrain_weight_decay,
        nesterov=settings.retrain_nesterov,
        backend=job.backend_request,
    )
    method = Method(job.new_network(architecture), job.space, setup)
    sampler = FixedSampler(job.space, job.device, architecture)
    return Trainer(sampler, method, recipe, feed, derive_seed(settings.seed, "retrain"), job.group)


def retrain(session: Session, architecture: Architecture) -> dict[str, Any]:
    """Train, test and save the model. Returns its part of `result.json`."""
    job, settings, data = session.job, session.job.settings, session.job.data
    trainer = retraining_trainer(job, architecture)
    network = trainer.model

    def tally(split: Split, images: int | None = None) -> Tally:
        share = slice(job.group.rank, images, job.group.size)
        batches = job.inputs.evaluation(split, settings.retrain_batch_size, share)
        return evaluate(network, batches, len(data.classes), job.group)

    def curve_point() -> float | None:
        point = _CURVE_POINTS * trainer.index // trainer.recipe.steps
        if settings.retrain_on_valid or point == session.state.get("curve_point", 0):
            return None
        session.state["curve_point"] = point
        trainer.synchronise_buffers()
        return tally(data.valid, _CURVE_IMAGES).score().accuracy

    session.train("retrain", trainer, curve_point)
    if settings.recalibrate:
        _recalibrate(session, network, lambda: tally(data.valid).score().accuracy)
    session.display.line(f"Testing on {len(data.test):,} images")
    test = tally(data.test)
    if math.isnan(test.score().accuracy):
        raise DivergedError(
            "The retrained network's outputs are not finite. "
            "Start a new run with a lower --retrain-lr."
        )
    session.write(
        lambda folder: model_file.save_model(
            folder.path / model_file.FILE,
            network,
            job.space,
            settings.space,
            job.network_size,
            data,
        )
    )
    return {
        "valid_accuracy": None if settings.retrain_on_valid else tally(data.valid).score().accuracy,
        "test_accuracy": test.score().accuracy,
        "macro_f1": test.macro_f1(),
        "per_class": test.per_class(),
        "confusion": test.confusion(),
    }


def _recalibrate(session: Session, network: Network, accuracy: Callable[[], float]) -> None:
    job, settings = session.job, session.job.settings
    buffers, before = BufferBlocks(network), accuracy()
    trained = buffers.snapshot()
    batches = job.inputs.calibration(
        job.data.train, settings.retrain_batch_size, _RECALIBRATION_BATCHES, settings.balance
    )
    recalibrate(network, batches)
    if (after := accuracy()) >= before or math.isnan(before):
        return
    harm = f"Recalibrating batch norm took validation accuracy from {before:.1%} to {after:.1%}"
    if settings.undo_harm:
        buffers.restore(trained)
        session.display.line(f"{harm}, so it is undone.")
    else:
        session.display.warn(f"{harm}. For the better model, retrain with --undo-harm.")
