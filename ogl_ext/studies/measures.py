"""From the forgetting study's curves to its figures of merit, over paired seeds."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ogl_ext.engine.display import Display
from ogl_ext.studies.intervals import CONFIDENCE, Estimate, mean_estimate, tau_b
from ogl_ext.studies.stages import CONTROL, PLAIN, Point

MEASURES = ("forgetting", "new_accuracy", "final_accuracy", "order_tau")
_LOWEST = {"forgetting": -1.0, "new_accuracy": 0.0, "final_accuracy": 0.0, "order_tau": -1.0}
_HEADER = "Method", "Forgetting", "New architecture", "Mean at the end", "Order (tau-b)"

# One seed's `architectures`, their accuracies `alone`, and each method's points in `curves`.
SeedRecord = dict[str, Any]


def measure(points: Sequence[Point], alone: Sequence[float]) -> dict[str, float]:
    """The measures of one method on one seed."""
    by_stage = {point["stage"]: point["accuracy"] for point in points}
    final = by_stage[len(alone)]
    own = [by_stage[index + 1][index] for index in range(len(alone))]
    return {
        "forgetting": fmean(own[:-1]) - fmean(final[:-1]),
        "new_accuracy": fmean(own[1:]),
        "final_accuracy": fmean(final),
        "order_tau": tau_b(final, alone),
    }


def summarise(trials: Mapping[int, SeedRecord], methods: Sequence[str]) -> dict[str, Any]:
    """The content of `result.json`."""
    values = {}
    for name in methods:
        measured = [measure(trial["curves"][name], trial["alone"]) for trial in trials.values()]
        values[name] = {key: [one[key] for one in measured] for key in MEASURES}

    def differences(name: str, other: str) -> dict[str, list[float]]:
        return {
            key: [a - b for a, b in zip(values[name][key], values[other][key], strict=True)]
            for key in MEASURES
        }

    entries = {}
    for name in methods:
        others = [other for other in (PLAIN, CONTROL) if other in methods and other != name]
        minus = {other: _means(differences(name, other)) for other in others}
        entries[name] = _clipped(_means(values[name])) | {"minus": minus, "per_seed": values[name]}
    return {"seeds": list(trials), "confidence": CONFIDENCE, "methods": entries}


def _clipped(means: dict[str, Any]) -> dict[str, Any]:
    """Over few seeds, a t interval can reach values that the measure cannot take."""
    intervals = {
        key: interval and (max(interval[0], _LOWEST[key]), min(interval[1], 1.0))
        for key, interval in means["intervals"].items()
    }
    return means | {"intervals": intervals}


def _means(values: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    # An order is undefined on a seed where all architectures tie.
    estimates = {
        key: mean_estimate([value for value in values[key] if not math.isnan(value)] or [math.nan])
        for key in MEASURES
    }
    intervals = {key: estimate.interval for key, estimate in estimates.items()}
    return {key: estimate.value for key, estimate in estimates.items()} | {"intervals": intervals}


def print_measures(display: Display, result: Mapping[str, Any]) -> None:
    def row(name: str, entry: Mapping[str, Any], sign: str) -> list[str]:
        *accuracies, order = (Estimate(entry[key], entry["intervals"][key]) for key in MEASURES)
        points = [f"{each:{sign}.1%}".replace("%", "") for each in accuracies]
        return [name, *points, f"{order:{sign}.2f}"]

    methods, seeds = result["methods"], len(result["seeds"])
    spread = f"mean of {seeds} seeds [{CONFIDENCE:.0%} interval]" if seeds > 1 else "one seed"
    rows = [row(name, entry, "") for name, entry in methods.items()]
    display.columns(f"Points of accuracy, {spread}", [_HEADER, *rows])
    for other in (PLAIN, CONTROL):
        paired = {name: entry["minus"].get(other) for name, entry in methods.items()}
        if rows := [row(name, entry, "+") for name, entry in paired.items() if entry]:
            display.columns(f"Minus {other}, paired by seed", [_HEADER, *rows])
