"""The presets. They depend on the data and on the kind of device, and never on the clock."""

from collections.abc import Callable
from math import log
from statistics import mean

from ogl_ext.config.effort import Effort, Length, grown_batch
from ogl_ext.config.flags import Values
from ogl_ext.config.plugins import option_defaults, split_options
from ogl_ext.config.precedence import trial_batch_size
from ogl_ext.config.settings import Settings
from ogl_ext.data import Data
from ogl_ext.data.versions import NEWEST
from ogl_ext.errors import InputError
from ogl_ext.methods.ogl_filter import OglFilter
from ogl_ext.spaces import Size, Space, Task
from ogl_ext.spaces.cell_space import CellSpace
from ogl_ext.spaces.pretrained import PREFIX, PretrainedSpace
from ogl_ext.training import seeded_generator

# Takes the space, the task, the number of training images, the settings without a preset, and the
# device's effort.
Preset = Callable[[Space, Task, int, Settings, Effort], Values]

IMAGENET_SIDE = 224

# The supernet's size and the retrained network's. Other spaces keep their published sizes.
_QUICK_SIZES = {
    "darts": (Size(cells=5, channels=8), Size(cells=5, channels=16)),
    # Limits refer to the benchmark's own network, so that is the one to retrain.
    "nb201": (Size(cells=3, channels=8), Size(cells=5, channels=16)),
    "mobilenet": (Size(cells=5, channels=4), Size(cells=5, channels=8)),
}
_LEAST_PHOTO_SIDE = 48
_TRIAL_STEPS, _MOST_TRIALS = 100, 30
_SHORT_SEARCH_CANDIDATES = 100
_LEAST_SIDE_TO_HALVE = 28
# Regularisation pays only when the network sees each image this many times.
_MANY_EPOCHS = 20
# Pretrained features expect objects of some size, so small images are enlarged.
_TUNING_SIDE, _TUNING_BATCH = 128, 32
_LARGE_SLICE = 500_000  # parameters
_BALANCE = 0.5
_TOLERATED_IMBALANCE = 10  # the commonest class's images, over the rarest's


def task_of(data: Data) -> Task:
    return Task(len(data.classes), data.channels, data.height, data.width)


def worth_halving(task: Task) -> bool:
    """Whether enough of an image is left at half its size."""
    return min(task.height, task.width) >= _LEAST_SIDE_TO_HALVE


def has_photo_size(task: Task) -> bool:
    return min(task.height, task.width) >= _LEAST_PHOTO_SIDE


def _default_method(chosen: Settings) -> str:
    given = split_options(chosen.supernet.method_options).keys()
    return "ogl-filter" if given & option_defaults(OglFilter).keys() else "ogl"


def quick_training(images: int, retrain_images: float, batch_size: int) -> Values:
    """What the quick presets of `search` and `adapt` share."""
    return {
        "shift": 1 / 8 if retrain_images >= _MANY_EPOCHS * images else 1 / 24,
        "padding": "reflect",
        "batch_size": batch_size,
        "warmup": 0.05,
        "nesterov": True,
        "retrain_batch_size": batch_size,
        "retrain_steps": round(retrain_images / batch_size),
        "retrain_lr": 0.1,
        "retrain_warmup": 0.1,
        "retrain_nesterov": True,
        "retrain_weight_decay": 5e-4,
        "label_smoothing": 0.1,
        "balance": _BALANCE,
        "recalibrate": True,
        "undo_harm": True,
    }


def quick_batch_size(task: Task, images: int, effort: Effort) -> int:
    return grown_batch(64 if images >= 1000 else 32, effort.largest_batch, task, images)


def quick(space: Space, task: Task, images: int, chosen: Settings, effort: Effort) -> Values:
    """Minutes: short schedules at a high rate, with light regularisation."""
    published = space.search_size, space.default_size(task)
    supernet, network = _QUICK_SIZES.get(space.name, published)
    batch_size = quick_batch_size(task, images, effort)

    def images_seen(size: Size, length: Length, share: float = 1) -> float:
        generator = seeded_generator(0, "typical cost")
        madds = mean(space.cost(space.sample(generator), task, size).madds for _ in range(16))
        return effort.images_seen(length, images, batch_size, share * madds)

    # Other spaces fit their strides to the image, and would be left with maps of a pixel or two.
    usually_halved = isinstance(space, CellSpace) and worth_halving(task)
    asked = chosen.supernet
    halved = usually_halved if asked.half_resolution is None else asked.half_resolution
    steps = round(images_seen(supernet, effort.supernet, 1 / 4 if halved else 1) / batch_size)
    photos = has_photo_size(task)
    retrain_images = images_seen(network, effort.photo_retraining if photos else effort.retraining)
    if chosen.selection.minutes and chosen.retraining.steps:
        retrain_images = chosen.retraining.steps * batch_size
    long = retrain_images >= _MANY_EPOCHS * images
    values = quick_training(images, retrain_images, batch_size) | {
        "sampler": "tournament",
        "method": _default_method(chosen),
        "align": True,
        "plain_pools": True,
        "half_resolution": halved,
        "rank": 16,
        "spare": 0,
        "valid_genotypes": True,
        # Changing paths are regularisation enough.
        "supernet_shift": 1 / 24,
        "cells": supernet.cells,
        "channels": supernet.channels,
        "steps": steps,
        "lr": 0.1,
        "candidates": effort.scoring.candidates if steps >= 1000 else _SHORT_SEARCH_CANDIDATES,
        "selection": "loss",
        # GDAS derives its own candidate.
        "generations": 0 if asked.sampler == "gdas" else 8,
        # The trials together take no more steps than the supernet.
        "finalists": min(steps // _TRIAL_STEPS, _MOST_TRIALS),
        "trial_steps": _TRIAL_STEPS,
        # A playoff takes about as many steps again, which only a long search can spare.
        "playoff": 7 if steps >= 2000 else 0,
        "trial_batch_size": trial_batch_size(batch_size),
        "screen_images": effort.scoring.screen_images,
        "final_images": effort.scoring.final_images,
        "retrain_cells": network.cells,
        "retrain_channels": network.channels,
    }
    if long:
        values |= {"cutout": 0.25, "drop_path": 0.1, "auxiliary": 0.4}
    if long and photos:
        values |= {"zoom": 0.3, "turn": 15.0, "retrain_weight_decay": 1e-3}
        # It needs a batch norm after each convolution, and we have measured it in this space alone.
        values["muon"] = 0.2 if space.name == "darts" else 0.0
    return values


def fine_tuning(task: Task, images: int, chosen: Settings, effort: Effort) -> Values:
    """The quick preset of a pretrained space."""
    if chosen.run.preset == "paper":
        raise InputError("--preset paper trains from scratch. Leave it out with --pretrained.")
    batch_size = grown_batch(_TUNING_BATCH, effort.largest_tuning_batch, task, images)
    both: Values = {"batch_size": batch_size, "optimizer": "adamw", "weight_decay": 0.05}
    both |= {"lr": 3e-3, "lr_falls_above": _LARGE_SLICE}
    values = quick_training(images, _MANY_EPOCHS * images, batch_size)
    return (
        values
        | effort.pretrained_scoring._asdict()
        | {prefix + name: v for prefix in ("", "retrain_") for name, v in both.items()}
        | {
            "sampler": "within-limits",
            "method": "none",  # OGL slows this supernet's learning: see docs/pretrained.md
            "steps": effort.steps(effort.pretrained_supernet, images, batch_size),
            "spare": 0,
            "half_resolution": False,
            "selection": "inherited",
            "generations": 0 if chosen.supernet.sampler == "gdas" else 8,
            "finalists": 1,
            "retrain_steps": effort.steps(effort.tuning, images, batch_size),
            "retrain_warmup": 0.05,
            "zoom": 0.3,
            "turn": 15.0,
            "drop_path": 0.1,
        }
    )


def tuning_balance(data: Data) -> float:
    """Fine-tuning soon learns repeated images by heart, so only very rare classes are repeated."""
    counts = data.train.labels.unique(return_counts=True)[1]
    imbalance = max(int(counts.max()) / int(counts.min()), _TOLERATED_IMBALANCE)
    return round(min(1 - log(_TOLERATED_IMBALANCE) / log(imbalance), _BALANCE), 2)


def paper(space: Space, task: Task, images: int, chosen: Settings, effort: Effort) -> Values:
    """The OGL paper's settings and, where it is silent, those of the work that it follows."""
    network = space.default_size(task)
    values: Values = {
        "cells": space.search_size.cells,
        "channels": space.search_size.channels,
        "half_split": True,
        "epochs": 240,
        "spare": 0,
        "lr": 0.025,
        "retrain_lr": 0.025,
        "min_lr": 0.001,
        "grad_clip": 1.0,
        "selection": "supernet",
        "candidates": 5000,
        "finalists": 50,
        "calibration_batches": 4,
        "allow_degenerate": True,
        "retrain_cells": network.cells,
        "retrain_channels": network.channels,
        "retrain_on_valid": True,
        "retrain_epochs": 600,
        "undo_harm": True,
    }
    if chosen.supernet.sampler == "gdas" or space.name == "nb201":
        values |= {"nesterov": True, "weight_decay": 5e-4, "grad_clip": 5.0}
    if space.name == "nb201":
        values |= {"epochs": 250, "candidates": 100, "finalists": 1, "screen_images": 512}
        values |= {"retrain_epochs": 200, "retrain_batch_size": 256, "retrain_lr": 0.1}
        values |= {"retrain_nesterov": True, "retrain_weight_decay": 5e-4, "retrain_grad_clip": 0}
    elif min(task.height, task.width) >= IMAGENET_SIDE:
        values |= {"retrain_epochs": 250, "retrain_batch_size": 128, "retrain_lr": 0.1}
        values |= {"epoch_decay": 0.97, "retrain_weight_decay": 3e-5}
        values |= {"label_smoothing": 0.1, "auxiliary": 0.4}
        if space.name == "darts":
            values |= {"retrain_cells": 14, "retrain_channels": 52}
    else:
        values |= {"cutout": 0.5, "drop_path": 0.2, "auxiliary": 0.4}
        if (chosen.supernet.sampler, chosen.supernet.method) == ("random", "ogl"):
            values["retrain_epochs"] = 1000
    if chosen.supernet.sampler == "gdas":
        values |= {"candidates": 1, "finalists": 1}
    return values


PRESETS = {"quick": quick, "paper": paper}


def search_preset(
    space: Space, task: Task, images: int, chosen: Settings, effort: Effort
) -> Values:
    if isinstance(space, PretrainedSpace):
        return fine_tuning(task, images, chosen, effort)
    return PRESETS[chosen.run.preset](space, task, images, chosen, effort)


def reading_preset(chosen: Settings) -> Values:
    """The part of every preset that says how to read the data."""
    if chosen.run.space.startswith(PREFIX) and not chosen.data.resized_crops:
        return {"reader_version": NEWEST, "image_size": _TUNING_SIDE}
    imagenet = chosen.run.preset == "paper" and (chosen.data.image_size or 0) >= IMAGENET_SIDE
    return {"reader_version": NEWEST} | ({"resized_crops": True, "flip": True} if imagenet else {})
