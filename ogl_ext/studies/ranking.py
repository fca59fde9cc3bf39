"""How well a search's scores order architectures, beside a count of parameters (Figure 5)."""

import csv
import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ogl_ext.errors import InputError
from ogl_ext.runs import write_bytes, write_json
from ogl_ext.spaces import Architecture
from ogl_ext.studies import truth as truths
from ogl_ext.studies.intervals import CONFIDENCE, Agreement, agreements
from ogl_ext.studies.ranking_plot import plot_ranking
from ogl_ext.studies.tables import print_columns, with_interval
from ogl_ext.training import DivergedError
from ogl_ext.workflows.display import Display
from ogl_ext.workflows.evidence import measure_capacity, selection_scores
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.memory import naming_flags_when_out_of_memory
from ogl_ext.workflows.presets import override
from ogl_ext.workflows.reopen import ReopenedSearch, reopen_search
from ogl_ext.workflows.settings import Settings, flag, in_sections, normalise
from ogl_ext.workflows.signals import Interrupted

LISTED_ARCHITECTURES, RETRAINED_ARCHITECTURES = 200, 12
BASELINE = "params"
TITLES = {
    "supernet": "Supernet accuracy",
    "selection": "Selection score",
    "negative_loss": "Minus the supernet's loss",
    "capacity": "Capacity",
    BASELINE: "Live parameters",
}
_LEAST, _FEW = 2, 30


@dataclass(frozen=True)
class Sample:
    """Which architectures are ranked, and where their truth comes from (default: retraining)."""

    truth: Path | None = None
    column: str = "accuracy"
    count: int | None = None
    seed: int = 0


@naming_flags_when_out_of_memory()
def run_ranking(run: Path, sample: Sample, display: Display, given: Mapping[str, Any]) -> None:
    """Write `ranking.csv`, `.json` and `.png` into `run`. `given` overrides the run's settings."""
    given = normalise(given)
    retraining = {name: given.pop(name) for name in in_sections("retraining") if name in given}
    _check(run, sample, retraining)
    search = reopen_search(run, display, **given)
    job = search.job
    if sample.truth is None:
        job = replace(job, settings=Settings(**override(asdict(job.settings), retraining)))
        truth = _retrain(run, job, sample, display)
        whole, available = 1, None
    else:
        listed = truths.read_truth(sample.truth, sample.column, job.space)
        count = sample.count or LISTED_ARCHITECTURES
        truth = {a: listed[a] for a in truths.sample_listed(listed, job.space, count, sample.seed)}
        whole, available = 100 if max(listed.values()) > 1 else 1, len(listed)
    if len(truth) < _LEAST:
        raise InputError(f"{sample.truth or run}: one architecture has no order. Give more.")

    scores = _run_scores(search, list(truth), display)
    if max(scores["supernet"]) == -math.inf:
        raise DivergedError(
            f"{run}: the supernet's weights have overflowed, so it gives no order. "
            "Search again with a lower --lr."
        )
    scores[BASELINE] = [job.space.live_params(a, job.task, job.network_size) for a in truth]
    fractions = [value / whole for value in truth.values()]
    found = agreements(fractions, scores, BASELINE)
    result = {
        "n": len(truth),
        "truth": str(sample.truth or "retraining"),
        "listed": available,
        "seed": sample.seed,
        "confidence": CONFIDENCE,
        "mean_truth": fmean(fractions),
        "mean_supernet": fmean(max(accuracy, 0) for accuracy in scores["supernet"]),
        "best_truth": max(fractions),
    } | {name: _entry(name, found[name], scores[name], fractions) for name in scores}

    columns = {name: values for name, values in scores.items() if name != BASELINE}
    rows = zip(map(job.space.to_text, truth), truth.values(), *columns.values(), strict=True)
    text = io.StringIO()
    header = ("architecture", "truth", *columns)
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    write_bytes(run / "ranking.csv", text.getvalue().encode())
    write_json(run / "ranking.json", result)
    panels = {TITLES[name]: (scores[name], found[name].tau) for name in scores}
    plot_ranking(run / "ranking.png", fractions, panels)
    _print(display, run, result, found)


def _run_scores(
    search: ReopenedSearch, architectures: Sequence[Architecture], display: Display
) -> dict[str, list[float]]:
    """The search's own scores. An architecture whose outputs are not finite ranks last."""
    job, scored, evidence = search.job, [], []
    with display.progress("Scoring", len(architectures)) as advance:
        for architecture in architectures:
            scored.append(search.scorer.score(architecture))
            evidence += search.evidence([architecture])
            advance(len(scored))
    capacities = [each.capacity for each in evidence]
    if job.settings.selection == "supernet":  # which did not measure it
        capacities = [measure_capacity(job, architecture) for architecture in architectures]
    columns = {
        "supernet": [score.accuracy for score in scored],
        "selection": selection_scores(job.settings.selection, evidence),
        "negative_loss": [-score.loss for score in scored],
        "capacity": capacities,
    }
    return {
        name: [-math.inf if math.isnan(value) else value for value in values]
        for name, values in columns.items()
    }


def _check(run: Path, sample: Sample, retraining: Mapping[str, Any]) -> None:
    if sample.count is not None and sample.count < _LEAST:
        raise InputError(f"--architectures {sample.count} gives no order. Give {_LEAST} or more.")
    if sample.truth is None:
        return
    for name in retraining:
        raise InputError(f"{flag(name)} has no effect with --truth. Leave one of them out.")
    if os.path.realpath(sample.truth) == os.path.realpath(run / "ranking.csv"):
        raise InputError(f"--truth {sample.truth} would be overwritten. Give a copy of it.")


def _retrain(run: Path, job: Job, sample: Sample, display: Display) -> dict[Architecture, float]:
    count = sample.count or RETRAINED_ARCHITECTURES
    architectures = truths.sample_space(job.space, count, sample.seed)
    display.line(
        f"Retraining {len(architectures)} architectures into {run / truths.CACHE}. "
        "Finished ones are reused."
    )
    truth: dict[Architecture, float] = {}
    with display.progress("Retraining", len(architectures)) as advance:
        for architecture in architectures:
            try:
                truth[architecture] = truths.retrained_accuracy(run, job, architecture)
            except Interrupted as stop:
                message = "Stopped and saved. To continue, repeat the command."
                raise Interrupted(message, stop.signal_number) from None
            advance(len(truth))
    return truth


def _entry(
    name: str, agreement: Agreement, scores: Sequence[float], truth: Sequence[float]
) -> dict[str, Any]:
    best = max(scores)
    picked = [true for true, score in zip(truth, scores, strict=True) if score == best]
    tau, gain = agreement
    entry = {"tau": tau.value, "interval": tau.interval, "top_truth": fmean(picked)}
    return (
        entry if name == BASELINE else entry | {"gain": gain.value, "gain_interval": gain.interval}
    )


def _print(
    display: Display, run: Path, result: Mapping[str, Any], found: Mapping[str, Agreement]
) -> None:
    rows = [
        [
            TITLES[name] + " (baseline)" * (name == BASELINE),
            with_interval(tau, "{:.3f}"),
            "" if name == BASELINE else with_interval(gain, "{:+.3f}"),
            f"{result[name]['top_truth']:.2%}",
        ]
        for name, (tau, gain) in found.items()
    ]
    title = (
        f"Kendall tau-b against {result['truth']}, n = {result['n']:,}, "
        f"with {CONFIDENCE:.0%} intervals"
    )
    print_columns(display, title, ["Score", "Tau-b", "Minus the baseline", "Its top pick"], rows)
    display.line(
        f"These architectures average {result['mean_truth']:.2%} stand-alone (the best has "
        f"{result['best_truth']:.2%}) and {result['mean_supernet']:.2%} in the supernet."
    )
    display.line(f"Wrote ranking.csv, ranking.json and ranking.png in {run}")
    if any(math.isnan(tau.value) for tau, _ in found.values()):
        display.warn("Tau is undefined where the truth or a score is the same for all.")
    if result["n"] < _FEW:
        display.warn(
            f"{result['n']} architectures are too few to quote tau without its interval. "
            f"Rank {_FEW} or more if you can."
        )
