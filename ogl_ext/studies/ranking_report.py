"""What the ranking study writes and prints: each score's agreement with the truth."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ogl_ext.engine.display import Display
from ogl_ext.engine.run import Run
from ogl_ext.report.figures import new_figure, save_figure
from ogl_ext.runs import write_bytes, write_json
from ogl_ext.studies.intervals import CONFIDENCE, Agreement, agreements
from ogl_ext.studies.truth import Truth

BASELINE = "params"
_TITLES = {
    "supernet": "Supernet accuracy",
    "selection": "Selection score",
    "negative_loss": "Minus the supernet's loss",
    "capacity": "Capacity",
    BASELINE: "Live parameters",
}
_FEW = 30
_COLUMNS = 3

Scores = Mapping[str, Sequence[float]]


def write_ranking(run: Run, truth: Truth, scores: Scores, seed: int) -> None:
    folder, accuracies = run.path, truth.accuracies
    fractions = [value / truth.whole for value in accuracies.values()]
    found = agreements(fractions, scores, BASELINE)
    result = {
        "n": len(accuracies),
        "truth": truth.source,
        "listed": truth.listed,
        "seed": seed,
        "confidence": CONFIDENCE,
        "mean_truth": fmean(fractions),
        "mean_supernet": fmean(max(accuracy, 0) for accuracy in scores["supernet"]),
        "best_truth": max(fractions),
    } | {name: _entry(name, found[name], scores[name], fractions) for name in scores}
    columns = {name: values for name, values in scores.items() if name != BASELINE}
    names, text = map(run.setup.space.to_text, accuracies), io.StringIO()
    rows = zip(names, accuracies.values(), *columns.values(), strict=True)
    csv.writer(text, lineterminator="\n").writerows([("architecture", "truth", *columns), *rows])
    write_bytes(folder / "ranking.csv", text.getvalue().encode())
    write_json(folder / "ranking.json", result)
    _plot(folder / "ranking.png", fractions, scores, found)
    _print(run.display, folder, result, found)


def _entry(
    name: str, agreement: Agreement, scores: Sequence[float], truth: Sequence[float]
) -> dict[str, Any]:
    best, (tau, gain) = max(scores), agreement
    picked = [true for true, score in zip(truth, scores, strict=True) if score == best]
    entry = {"tau": tau.value, "interval": tau.interval, "top_truth": fmean(picked)}
    return entry | (
        {} if name == BASELINE else {"gain": gain.value, "gain_interval": gain.interval}
    )


def _plot(
    path: Path, truth: Sequence[float], scores: Scores, found: Mapping[str, Agreement]
) -> None:
    from matplotlib.ticker import EngFormatter, PercentFormatter

    figure, axes = new_figure(len(scores), _COLUMNS, share=True)
    for panel, (name, values) in zip(axes, scores.items(), strict=True):
        panel.scatter(values, 100 * np.asarray(truth), s=14, alpha=0.6, linewidths=0)
        panel.set_title(f"tau-b {found[name].tau:.2f}, n = {len(truth):,}", fontsize=11)
        panel.set_xlabel(_TITLES[name])
        panel.locator_params(axis="x", nbins=5)
        if name == "supernet":
            panel.xaxis.set_major_formatter(PercentFormatter(1))
        elif max(values) >= 1000:
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    for panel in axes[::_COLUMNS]:
        panel.set_ylabel("Stand-alone accuracy, %")
    save_figure(path, figure)


def _print(
    display: Display, folder: Path, result: Mapping[str, Any], found: Mapping[str, Agreement]
) -> None:
    rows = [
        [
            _TITLES[name] + " (baseline)" * (name == BASELINE),
            f"{tau:.3f}",
            "" if name == BASELINE else f"{gain:+.3f}",
            f"{result[name]['top_truth']:.2%}",
        ]
        for name, (tau, gain) in found.items()
    ]
    title = (
        f"Kendall tau-b against {result['truth']}, n = {result['n']:,}, "
        f"with {CONFIDENCE:.0%} intervals"
    )
    display.columns(title, [["Score", "Tau-b", "Minus the baseline", "Its top pick"], *rows])
    display.line(
        f"These architectures average {result['mean_truth']:.2%} stand-alone (the best has "
        f"{result['best_truth']:.2%}) and {result['mean_supernet']:.2%} in the supernet."
    )
    display.line(f"Wrote ranking.csv, ranking.json and ranking.png in {folder}")
    if any(math.isnan(tau.value) for tau, _ in found.values()):
        display.warn("Tau is undefined where the truth or a score is the same for all.")
    if result["n"] < _FEW:
        display.warn(
            f"{result['n']} architectures are too few to quote tau without its interval. "
            f"Rank {_FEW} or more if you can."
        )
