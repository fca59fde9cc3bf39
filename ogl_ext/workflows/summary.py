"""The plan that a search or a retraining prints first, and the result that it prints last."""

import math
import shlex
from collections.abc import Mapping

import torch

from ogl_ext.config.flags import dashed
from ogl_ext.config.presets import has_photo_size
from ogl_ext.engine.data_summary import accuracy_rows, data_rows, warn_of_skipped_files
from ogl_ext.engine.display import format_bytes, format_duration
from ogl_ext.engine.run import Result, Run
from ogl_ext.engine.setup import Setup
from ogl_ext.phases.standalone import standalone_schedule
from ogl_ext.report.frontier import needlessly_large
from ogl_ext.selection import selector_of
from ogl_ext.selection.evolution import drawn_count
from ogl_ext.selection.trials import PLAYOFF_LENGTH
from ogl_ext.spaces import Size
from ogl_ext.spaces.cost import halved
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import Feed, Recipe, Trainer

_FEW_PHOTOS = 20_000


def print_plan(run: Run, search: Mapping[str, str] | None = None) -> None:
    setup, data, asked = run.setup, run.setup.data, run.setup.settings.run
    place = f"{setup.device}, {_count(torch.get_num_threads(), 'thread')}"
    if setup.group.size > 1:
        place += f" in each of {setup.group.size} processes"
    rows = data_rows(data) | {
        "Run": f"{asked.space} space, {asked.preset} preset, seed {asked.seed}",
        "Device": f"{place}; {setup.backend} back end",
    }
    if halvings := setup.space.stem_halvings(setup.task):
        height, width = halved((data.height, data.width), halvings)
        rows["Stem"] = f"the network's first layers downsample the images to {height}×{width}"
    if setup.device.type == "cpu" and setup.backend != "torch":
        size = setup.supernet_size if search else setup.network_size
        if counts := setup.space.native_convolutions(setup.task, size):
            rows["Native layers"] = (
                f"{counts[0]:,} of the space's {_count(counts[1], 'convolution')}"
            )
    rows |= search or {}
    if setup.settings.selection.retrain:
        rows["Retraining"] = _schedule(setup, setup.network_size, *standalone_schedule(setup))
        if large := setup.settings.retraining.lr_falls_above:
            rows["Retraining"] += f", or less above {large:,} parameters"
        if setup.settings.retraining.muon:
            rows["Retraining"] += ", with Muon"
    if (minutes := setup.settings.selection.minutes) and run.config.get("retrain_until"):
        rows["Time"] = f"{_count(minutes, 'minute')}; retraining takes what the search leaves"
    if search and (models := setup.settings.selection.frontier) > 1:
        rows["Frontier"] = f"{models} models, each selected and trained in this way"
    is_small = has_photo_size(setup.task) and len(data.train) < _FEW_PHOTOS
    if search and is_small and not isinstance(setup.space, PretrainedSpace):
        rows["Tip"] = "With so few photos, --pretrained usually gives a more accurate model."
    run.display.table("Plan", rows | {"Folder": str(run.path)})
    warn_of_skipped_files(run.display, data)


def search_plan(setup: Setup, trainer: Trainer) -> dict[str, str]:
    asked, memory = setup.settings.supernet, format_bytes(trainer.method.memory_bytes())
    method = f"{asked.sampler} sampler, method {asked.method}"
    if asked.method == "ogl":
        method += f", rank {asked.rank}"
    if asked.method in ("ogl", "ogl-filter"):
        method += f"; basis memory {memory}, fixed"
    elif asked.method != "none":
        method += f"; its memory is {memory}, fixed"
    supernet = _schedule(setup, setup.supernet_size, trainer.feed, trainer.recipe)
    if asked.half_resolution:
        supernet += f", on images halved to {setup.task.height // 2}×{setup.task.width // 2}"
    return {"Supernet": supernet, "Method": method, "Selection": _selection(setup, trainer)}


def _selection(setup: Setup, trainer: Trainer) -> str:
    asked = setup.settings.selection
    limits = "".join(
        f", {dashed(name)} {value}"
        for name, value in asked.values().items()
        if name.startswith("max_") and value is not None
    )
    if trainer.sampler.favourite() is not None and not asked.generations:
        return f"the architecture that the sampler derives, or else others near it{limits}"
    architectures = math.prod(len(options) for _, options in setup.space.decisions)
    count, drawn = min(asked.candidates, architectures), drawn_count(asked)
    text = _count(count, "candidate")
    if count > drawn:
        text += f", up to {count - drawn:,} of them by evolution"
    text += limits
    finalists = min(asked.finalists, count)
    if selector_of(setup).uses_trials and asked.trial_steps and finalists > 1:
        text += f"; {asked.trial_steps}-step trials for the best {finalists}"
        if (leaders := min(asked.playoff, finalists)) > 1:
            text += f", and {PLAYOFF_LENGTH * asked.trial_steps}-step ones for up to {leaders}"
    return text


def _schedule(setup: Setup, size: Size, feed: Feed, recipe: Recipe) -> str:
    epochs = recipe.steps / recipe.steps_per_epoch
    sizes = f"{_count(size.cells, 'cell')}, {_count(size.channels, 'channel')}; "
    return sizes * setup.space.has_size + (
        f"{_count(recipe.steps, 'step')} of {feed.batch_size} images "
        f"({_count(round(epochs, 1), 'epoch')}) at a rate of {recipe.lr:.3g}"
    )


def _count(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def _frontier_line(run: Run, entry: Result) -> str:
    latency = f"{entry['latency_ms']:.3g} ms, " if entry["latency_ms"] else ""
    valid = (
        ""
        if run.setup.settings.retraining.on_valid
        else f"validation {entry['valid_accuracy']:.1%}, "
    )
    return (
        f"{entry['params']:,} parameters, {latency}{valid}test {entry['test_accuracy']:.1%}: "
        f"{run.path / entry['path']}"
    )


def print_result(run: Run, result: Result) -> None:
    setup = run.setup
    rows = {
        "Architecture": setup.space.to_text(setup.space.from_json(result["architecture"])),
        "Size": f"{result['params']:,} parameters, {result['madds']:,} multiply-adds",
    }
    if result.get("latency_ms") is not None:
        rows["Latency"] = f"{result['latency_ms']:.3g} ms in ONNX Runtime, on one thread"
    if result["supernet_accuracy"] is not None:
        rows["In the supernet"] = f"{result['supernet_accuracy']:.2%} on validation images"
    if result["test_accuracy"] is None:
        rows["Next"] = f"ogl retrain {shlex.quote(str(run.path))}"
    else:
        if not setup.settings.retraining.on_valid:
            rows["Validation"] = f"{result['valid_accuracy']:.2%}"
        rows |= accuracy_rows(setup.data, result)
    if models := result.get("frontier"):
        lines = [f"{n}. {_frontier_line(run, entry)}" for n, entry in enumerate(models, start=1)]
        if not setup.settings.retraining.on_valid:
            lines += needlessly_large(models)
        rows["Frontier"] = "\n".join(lines)
    rows |= {"Time": format_duration(result["seconds"]), "Folder": str(run.path)}
    run.display.table("Result", rows)
