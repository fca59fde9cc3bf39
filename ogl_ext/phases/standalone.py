"""Training the selected architecture as a network of its own, and testing it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ogl_ext.data import Split
from ogl_ext.deploy.mistakes import save_mistakes
from ogl_ext.deploy.model_file import MODEL_FILE, save_model
from ogl_ext.engine.run import Phase, Run
from ogl_ext.engine.setup import Setup
from ogl_ext.methods import Method
from ogl_ext.methods.muon import Muon
from ogl_ext.phases.logged_training import train
from ogl_ext.phases.pretrained import inherit, start_from_slices
from ogl_ext.phases.result import chosen_architecture, figures_of, record_choice, write_result
from ogl_ext.phases.supernet import load_supernet
from ogl_ext.samplers import FixedSampler
from ogl_ext.spaces import Architecture, Network
from ogl_ext.spaces.cost import count_params
from ogl_ext.spaces.pretrained import PretrainedSpace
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

# The validation curve has about this many points, each from at most this many images.
_CURVE_POINTS, _CURVE_IMAGES = 10, 1000
_RECALIBRATION_BATCHES = 16


def standalone_schedule(setup: Setup, inputs: Inputs | None = None) -> tuple[Feed, Recipe]:
    asked, data = setup.settings.retraining, setup.data
    augmentation = setup.augmentation(asked.cutout)
    if not augmentation.resized_crop:
        augmentation = replace(augmentation, zoom=asked.zoom, turn=asked.turn)
    images = data.train + data.valid if asked.on_valid else data.train
    seed = derive_seed(setup.seed, "retrain")
    feed = (inputs or setup.inputs).feed(
        images, data.valid, asked.batch_size, augmentation, seed, setup.group, asked.balance
    )
    return feed, asked.recipe(feed.steps_per_epoch, setup.settings.run.bf16)


def standalone_trainer(
    setup: Setup, architecture: Architecture, inputs: Inputs | None = None
) -> Trainer:
    """A trainer at its first step, with a new network."""
    feed, recipe = standalone_schedule(setup, inputs)
    asked = setup.settings.retraining
    parts = setup.new_network(architecture), setup.space, setup.method_setup(asked)
    recipe = replace(recipe, lr=asked.lr_for(count_params(parts[0])))
    method = Muon(*parts, speed=asked.muon) if asked.muon else Method(*parts)
    sampler = FixedSampler(setup.space, setup.device, architecture)
    seed = derive_seed(setup.seed, "retrain")
    return Trainer(sampler, method, recipe, feed, seed, setup.group, setup.settings.run.cuda_graphs)


def standalone_phases(architecture: Any, **changes: Any) -> dict[str, Phase]:
    """A whole run for one architecture, in its JSON form. `changes` go into its result."""
    return {
        "selection": partial(record_choice, architecture=architecture),
        "retraining": train_and_test,
        "result": partial(write_result, **changes),
    }


def closing_batches(setup: Setup) -> float:
    """About how many batches `train_and_test` passes forward besides those that it trains on."""
    valid, asked = len(setup.data.valid), setup.settings.retraining
    images = _CURVE_POINTS * min(valid, _CURVE_IMAGES) + 3 * valid + 2 * len(setup.data.test)
    return images / asked.batch_size + _RECALIBRATION_BATCHES


def train_and_test(run: Run) -> None:
    """Writes the model's file, and leaves its figures for the result."""
    setup, asked, data = run.setup, run.setup.settings.retraining, run.setup.data
    trainer = standalone_trainer(setup, chosen_architecture(run))
    network = trainer.model
    if isinstance(setup.space, PretrainedSpace) and "trainer" not in run.state:
        # A searched architecture has a score in the supernet, and a given one has none.
        if "accuracy" in run.state["selected"]:
            inherit(network, load_supernet(setup, run.supernet_folder or run.path))
        else:
            start_from_slices(setup, network)

    def tally(split: Split, images: int | None = None) -> Tally:
        share = slice(setup.group.rank, images, setup.group.size)
        batches = setup.inputs.evaluation(split, asked.batch_size, share)
        return evaluate(network, batches, len(data.classes), setup.group)

    def curve_point() -> float | None:
        point = _CURVE_POINTS * trainer.index // trainer.recipe.steps
        if asked.on_valid or point == run.state.get("curve_point", 0):
            return None
        run.state["curve_point"] = point
        trainer.synchronise_buffers()
        return tally(data.valid, _CURVE_IMAGES).score().accuracy

    train(run, "retrain", trainer, curve_point)
    if asked.recalibrate:
        _recalibrate(setup, network, lambda: tally(data.valid).score().accuracy)
    run.display.line(f"Testing on {len(data.test):,} images")
    figures = run.state["retrained"] = figures_of(tally(data.test))
    if math.isnan(figures["test_accuracy"]):
        raise DivergedError(
            "The retrained network's outputs are not finite. "
            "Start a new run with a lower --retrain-lr."
        )
    parts = network, setup.space, setup.settings.run.space, setup.network_size, data
    run.write(lambda folder: save_model(folder.path / MODEL_FILE, *parts))
    run.write(lambda folder: save_mistakes(folder.path, network, data, setup.inputs))
    if not asked.on_valid:
        figures["valid_accuracy"] = tally(data.valid).score().accuracy


def _recalibrate(setup: Setup, network: Network, accuracy: Callable[[], float]) -> None:
    asked, buffers, before = setup.settings.retraining, BufferBlocks(network), accuracy()
    trained = buffers.snapshot()
    batches = setup.inputs.calibration(
        setup.data.train, asked.batch_size, _RECALIBRATION_BATCHES, asked.balance
    )
    recalibrate(network, batches)
    if (after := accuracy()) >= before or math.isnan(before):
        return
    harm = f"Recalibrating batch norm took validation accuracy from {before:.1%} to {after:.1%}"
    if asked.undo_harm:
        buffers.restore(trained)
        setup.display.line(f"{harm}, so it is undone.")
    else:
        setup.display.warn(f"{harm}. For the better model, retrain with --undo-harm.")
