"""The architectures that a ranking is judged on, and a table of their true accuracies."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

from ogl_ext.errors import InputError
from ogl_ext.runs import read_table
from ogl_ext.spaces import Architecture, Space, parse_architecture
from ogl_ext.training import seeded_generator

_DRAWS_PER_ARCHITECTURE = 100


class Truth(NamedTuple):
    """Stand-alone accuracies, out of `whole`."""

    accuracies: Mapping[Architecture, float]
    source: str = "retraining"
    whole: int = 1
    listed: int | None = None  # architectures in the table that these were drawn from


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
