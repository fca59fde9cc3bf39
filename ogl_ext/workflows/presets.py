"""The presets. They depend on the data's size and shape, and never on the clock or the machine."""

from collections.abc import Mapping
from statistics import mean
from typing import Any

from ogl_ext.data.versions import NEWEST
from ogl_ext.methods.ogl_filter import OglFilter
from ogl_ext.spaces import Size, Space, Task
from ogl_ext.spaces.cell_space import CellSpace
from ogl_ext.training import seeded_generator
from ogl_ext.workflows.plugins import option_defaults, split_options
from ogl_ext.workflows.settings import Settings

IMAGENET_SIDE = 224

# The supernet's size and the retrained network's. Other spaces keep their published sizes.
_QUICK_SIZES = {
    "darts": (Size(cells=5, channels=8), Size(cells=5, channels=16)),
    # Limits refer to the benchmark's own network, so that is the one to retrain.
    "nb201": (Size(cells=3, channels=8), Size(cells=5, channels=16)),
    "mobilenet": (Size(cells=5, channels=4), Size(cells=5, channels=8)),
}
# Each phase ends at the first of these: forward multiply-adds in all, and epochs.
_SUPERNET_BUDGET = 1000e9, 30
_RETRAIN_BUDGET = 3500e9, 40
# Warping keeps photos fresh for longer, so they gain from more epochs.
_PHOTO_BUDGET = 3200e9, 120
_LEAST_PHOTO_SIDE = 48
_LEAST_STEPS, _MOST_SUPERNET_STEPS = 200, 3000
_TRIAL_STEPS, _MOST_TRIALS = 100, 30
_LEAST_SIDE_TO_HALVE = 28


def worth_halving(task: Task) -> bool:
    """Whether enough of an image is left at half its size."""
    return min(task.height, task.width) >= _LEAST_SIDE_TO_HALVE


def quick(space: Space, task: Task, images: int, chosen: Settings) -> dict[str, Any]:
    """Minutes on a small CPU: short schedules at a high rate, with light regularisation."""
    published = space.search_size, space.default_size(task)
    supernet, network = _QUICK_SIZES.get(space.name, published)
    batch_size = 64 if images >= 1000 else 32

    def images_seen(size: Size, budget: tuple[float, int], share: float = 1) -> float:
        generator = seeded_generator(0, "typical cost")
        madds = mean(space.cost(space.sample(generator), task, size).madds for _ in range(16))
        return max(
            min(budget[0] / max(share * madds, 1), budget[1] * images), _LEAST_STEPS * batch_size
        )

    # Other spaces fit their strides to the image, and would be left with maps of a pixel or two.
    usually_halved = isinstance(space, CellSpace) and worth_halving(task)
    halved = usually_halved if chosen.half_resolution is None else chosen.half_resolution
    supernet_images = images_seen(supernet, _SUPERNET_BUDGET, 1 / 4 if halved else 1)
    steps = min(round(supernet_images / batch_size), _MOST_SUPERNET_STEPS)
    photos = min(task.height, task.width) >= _LEAST_PHOTO_SIDE
    retrain_images = images_seen(network, _PHOTO_BUDGET if photos else _RETRAIN_BUDGET)
    # Regularisation pays only when the network sees each image many times.
    long = retrain_images >= 20 * images
    filtered = split_options(chosen.method_options).keys() & option_defaults(OglFilter).keys()
    return {
        "sampler": "tournament",
        "method": "ogl-filter" if filtered else "ogl",
        "align": True,
        "plain_pools": True,
        "half_resolution": halved,
        "shift": 1 / 8 if long else 1 / 24,
        "padding": "reflect",
        "rank": 16,
        "valid_genotypes": True,
        # Changing paths are regularisation enough.
        "supernet_shift": 1 / 24,
        "cells": supernet.cells,
        "channels": supernet.channels,
        "batch_size": batch_size,
        "steps": steps,
        "lr": 0.1,
        "warmup": 0.05,
        "nesterov": True,
        "candidates": 300 if steps >= 1000 else 100,
        "selection": "loss",
        # GDAS derives its own candidate.
        "generations": 0 if chosen.sampler == "gdas" else 8,
        # The trials together take no more steps than the supernet.
        "finalists": min(steps // _TRIAL_STEPS, _MOST_TRIALS),
        "trial_steps": _TRIAL_STEPS,
        # A playoff takes about as many steps again, which only a long search can spare.
        "playoff": 7 if steps >= 2000 else 0,
        "screen_images": 768,
        "final_images": 2500,
        "calibration_batches": 2,
        "retrain_cells": network.cells,
        "retrain_channels": network.channels,
        "retrain_batch_size": batch_size,
        "retrain_steps": round(retrain_images / batch_size),
        "retrain_lr": 0.1,
        "retrain_warmup": 0.1,
        "retrain_nesterov": True,
        "retrain_weight_decay": 1e-3 if photos and long else 5e-4,
        "label_smoothing": 0.1,
        "balance": 0.5,
        "zoom": 0.3 if photos and long else 0.0,
        "turn": 15.0 if photos and long else 0.0,
        "cutout": 0.25 if long else 0.0,
        "drop_path": 0.1 if long else 0.0,
        "auxiliary": 0.4 if long else 0.0,
        "recalibrate": True,
        "undo_harm": True,
    }


def paper(space: Space, task: Task, images: int, chosen: Settings) -> dict[str, Any]:
    """The OGL paper's settings and, where it is silent, those of the work that it follows."""
    network = space.default_size(task)
    values: dict[str, Any] = {
        "cells": space.search_size.cells,
        "channels": space.search_size.channels,
        "half_split": True,
        "epochs": 240,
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
    if chosen.sampler == "gdas" or space.name == "nb201":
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
        if (chosen.sampler, chosen.method) == ("random", "ogl"):
            values["retrain_epochs"] = 1000
    if chosen.sampler == "gdas":
        values |= {"candidates": 1, "finalists": 1}
    return values


PRESETS = {"quick": quick, "paper": paper}


def before_loading(given: Mapping[str, Any]) -> Settings:
    """The settings that say how to read the data, which the rest of a preset depends on."""
    chosen = Settings(**given)
    imagenet = chosen.preset == "paper" and (chosen.image_size or 0) >= IMAGENET_SIDE
    recipe = {"resized_crops": True, "flip": True} if imagenet else {}
    return Settings(**{"reader_version": NEWEST, **recipe, **given})


def override(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `given` on top, and with what follows from `given`."""
    values = {**base, **given}
    if "oversample" in given and "generations" not in given:
        values["generations"] = 0  # all candidates are then the largest of the draws
    if "shift" in given and "supernet_shift" not in given:
        values["supernet_shift"] = None
    if given.get("shift") == 0:  # the user wants the images where they are
        values |= {name: 0.0 for name in ("zoom", "turn") if name not in given}
    if "batch_size" in given and "retrain_batch_size" not in given:
        values["retrain_batch_size"] = given["batch_size"]
    if given.get("steps") and "trial_steps" not in given and base.get("trial_steps"):
        values["trial_steps"] = min(base["trial_steps"], given["steps"])
    for phase in ("", "retrain_"):
        steps, epochs, batch = (phase + name for name in ("steps", "epochs", "batch_size"))
        if steps not in given and base.get(steps):
            # Another batch size changes the number of steps, not the images seen.
            scaled = max(1, round(base[steps] * base[batch] / values[batch]))
            values[steps] = None if epochs in given else scaled
    return values
