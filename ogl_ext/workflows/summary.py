"""The plan that a run prints first, and the result that it writes and prints last."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ogl_ext.spaces import Architecture, Size
from ogl_ext.spaces.cost import halved
from ogl_ext.training import Recipe, Trainer
from ogl_ext.workflows.data_summary import accuracy_rows, data_rows, warn_of_skipped_files
from ogl_ext.workflows.display import Display, format_bytes, format_duration
from ogl_ext.workflows.evolution import drawn_count
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.retraining import retraining_schedule
from ogl_ext.workflows.settings import flag
from ogl_ext.workflows.trials import PLAYOFF_LENGTH


def print_plan(display: Display, job: Job, path: Path, supernet: Trainer | None) -> None:
    """`supernet` is the search's trainer, or None when one architecture is retrained."""
    settings, data = job.settings, job.data
    place = f"{job.device}, {_count(torch.get_num_threads(), 'thread')}"
    if job.group.size > 1:
        place += f" in each of {job.group.size} processes"
    rows = data_rows(data) | {
        "Run": f"{settings.space} space, {settings.preset} preset, seed {settings.seed}",
        "Device": f"{place}; {job.backend} back end",
    }
    if halvings := job.space.stem_halvings(job.task):
        height, width = halved((data.height, data.width), halvings)
        rows["Stem"] = f"the network's first layers downsample the images to {height}×{width}"
    if supernet is not None:
        rows |= _search_rows(job, supernet)
    if settings.retrain:
        feed, recipe = retraining_schedule(job)
        rows["Retraining"] = _schedule(job.network_size, recipe, feed.batch_size)
    display.table("Plan", rows | {"Folder": str(path)})
    warn_of_skipped_files(display, data)


def _search_rows(job: Job, trainer: Trainer) -> dict[str, str]:
    settings = job.settings
    memory = format_bytes(trainer.method.memory_bytes())
    method = f"{settings.sampler} sampler, method {settings.method}"
    if settings.method == "ogl":
        method += f", rank {settings.rank}"
    if settings.method in ("ogl", "ogl-filter"):
        method += f"; basis memory {memory}, fixed"
    elif settings.method != "none":
        method += f"; its memory is {memory}, fixed"
    limits = "".join(
        f", {flag(name)} {value}"
        for name in ("max_params", "max_madds", "max_skips", "max_cost")
        if (value := getattr(settings, name)) is not None
    )
    supernet = _schedule(job.supernet_size, trainer.recipe, trainer.feed.batch_size)
    if settings.half_resolution:
        supernet += f", on images halved to {job.task.height // 2}×{job.task.width // 2}"
    return {"Supernet": supernet, "Method": method, "Selection": _selection(job, trainer, limits)}


def _selection(job: Job, trainer: Trainer, limits: str) -> str:
    settings = job.settings
    architectures = math.prod(len(options) for _, options in job.space.decisions)
    count, drawn = min(settings.candidates, architectures), drawn_count(settings)
    if trainer.sampler.favourite() is not None and not settings.generations:
        return f"the architecture that the sampler derives, or else others near it{limits}"
    text = _count(count, "candidate")
    if count > drawn:
        text += f", up to {count - drawn:,} of them by evolution"
    text += limits
    finalists = min(settings.finalists, count)
    if settings.selection != "supernet" and settings.trial_steps and finalists > 1:
        text += f"; {settings.trial_steps}-step trials for the best {finalists}"
        if (leaders := min(settings.playoff, finalists)) > 1:
            text += f", and {PLAYOFF_LENGTH * settings.trial_steps}-step ones for up to {leaders}"
    return text


def _schedule(size: Size, recipe: Recipe, batch_size: int) -> str:
    epochs = recipe.steps / recipe.steps_per_epoch
    return (
        f"{_count(size.cells, 'cell')}, {_count(size.channels, 'channel')}; "
        f"{_count(recipe.steps, 'step')} of {batch_size} images "
        f"({_count(round(epochs, 1), 'epoch')}) at a rate of {recipe.lr:g}"
    )


def _count(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def build_result(
    job: Job,
    architecture: Architecture,
    supernet_accuracy: float | None,
    retrained: Mapping[str, Any],
    seconds: float,
) -> dict[str, Any]:
    """The content of `result.json`. `retrained` is empty after `--no-retrain`."""
    data, cost = job.data, job.space.cost(architecture, job.task, job.network_size)
    valid_accuracy = retrained.get("valid_accuracy")
    return {
        "space": job.settings.space,
        "architecture": job.space.to_json(architecture),
        "method": job.settings.method,
        "backend": job.backend,
        "params": cost.params,
        "madds": cost.madds,
        "supernet_accuracy": supernet_accuracy,
        "valid_accuracy": supernet_accuracy if valid_accuracy is None else valid_accuracy,
        "test_accuracy": retrained.get("test_accuracy"),
        "macro_f1": retrained.get("macro_f1"),
        "seconds": round(seconds, 1),
        "classes": list(data.classes),
        "samples": data.samples,
        "skipped": [dict(entry) for entry in data.skipped],
        "data": {
            "name": data.name,
            **{name: len(getattr(data, name)) for name in ("train", "valid", "test")},
            **{name: getattr(data, name) for name in ("channels", "height", "width")},
            "notes": list(data.notes),
        },
        "per_class": retrained.get("per_class"),
        "confusion": retrained.get("confusion"),
    }


def print_result(display: Display, job: Job, path: Path, result: Mapping[str, Any]) -> None:
    rows = {
        "Architecture": job.space.to_text(job.space.from_json(result["architecture"])),
        "Size": f"{result['params']:,} parameters, {result['madds']:,} multiply-adds",
    }
    if result["supernet_accuracy"] is not None:
        rows["In the supernet"] = f"{result['supernet_accuracy']:.2%} on validation images"
    if result["test_accuracy"] is None:
        rows["Next"] = f"ogl retrain {shlex.quote(str(path))}"
    else:
        if not job.settings.retrain_on_valid:
            rows["Validation"] = f"{result['valid_accuracy']:.2%}"
        rows |= accuracy_rows(job.data, result)
    rows |= {"Time": format_duration(result["seconds"]), "Folder": str(path)}
    display.table("Result", rows)
