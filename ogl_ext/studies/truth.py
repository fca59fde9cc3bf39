"""The stand-alone accuracies that a ranking is judged against: from a table, or by retraining."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ogl_ext.errors import InputError
from ogl_ext.runs import read_json, read_table
from ogl_ext.spaces import Architecture, Space, parse_architecture
from ogl_ext.training import seeded_generator
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.lifecycle import RESULT
from ogl_ext.workflows.retrain import SECTIONS, run_retrain
from ogl_ext.workflows.settings import Settings, in_sections

CACHE = "retrained"
# These say where and how a retraining runs, and not what it is.
_LOCAL = ("data", "test_data", "device", "backend", "quiet", "checkpoint_seconds")
# Newer than release 0.1. Their defaults are left out of a folder's name, to keep its old names.
_ADDED = ("padding", "zoom", "turn", "balance", "undo_harm")
_DRAWS_PER_ARCHITECTURE = 100


def read_truth(path: Path, column: str, space: Space) -> dict[Architecture, float]:
    """Every architecture in the table, with the mean of its rows, in the table's own unit."""
    column = column.strip().casefold()
    table = read_table(path, ["architecture", column])
    rows: dict[Architecture, list[float]] = {}
    cells = zip(table.lines, table.columns["architecture"], table.numbers(column), strict=True)
    for line, text, value in cells:
        if not 0 <= value <= 100:
            raise InputError(
                f"{path}, line {line}: {column} is {value:g}. Give accuracies, as fractions or "
                "in percent, or remove the row."
            )
        try:
            rows.setdefault(parse_architecture(text, space)[1], []).append(value)
        except InputError as error:
            raise InputError(
                f"{path}, line {line}: not in the run's space, {space.name}. {error}"
            ) from None
    return {architecture: fmean(values) for architecture, values in rows.items()}


def sample_listed(
    listed: Mapping[Architecture, float], space: Space, count: int, seed: int
) -> list[Architecture]:
    """Up to `count` of them. The rows' order plays no part, and a larger count only adds more."""
    ordered = sorted(listed, key=space.to_text)
    order = torch.randperm(len(ordered), generator=seeded_generator(seed, "ranking"))
    return [ordered[index] for index in order[:count].tolist()]


def sample_space(space: Space, count: int, seed: int) -> list[Architecture]:
    """`count` distinct architectures, or fewer from a small space. A larger count adds more."""
    generator = seeded_generator(seed, "ranking")
    found: dict[Architecture, None] = {}
    for _ in range(_DRAWS_PER_ARCHITECTURE * count):
        found[space.sample(generator)] = None
        if len(found) == count:
            break
    return list(found)


def retrained_accuracy(run: Path, job: Job, architecture: Architecture) -> float:
    """Test accuracy after retraining. Each retraining is a run of its own, which is kept."""
    every = asdict(job.settings)
    settings: dict[str, Any] = {name: every[name] for name in in_sections(*SECTIONS)}
    text = job.space.to_text(architecture)
    unnamed = [*_LOCAL, *(name for name in _ADDED if settings[name] == getattr(Settings, name))]
    identity = [text, {name: value for name, value in settings.items() if name not in unnamed}]
    out = run / CACHE / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    if (out / RESULT).is_file():
        return read_json(out / RESULT)["test_accuracy"]
    resume = out.is_dir()
    if resume:
        # A retraining that has begun stays on its device and back end.
        del settings["device"], settings["backend"]
    settings["quiet"] = True
    return run_retrain(text, out=out, resume=resume, **settings)["test_accuracy"]
