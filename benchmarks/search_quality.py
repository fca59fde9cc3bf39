"""Judges the default search against NAS-Bench-201's published accuracies.

    python benchmarks/search_quality.py --images cifar10.npz --truth nb201.csv --out runs/quality

The table has the columns `architecture` and `accuracy`. The searches never see it. Finished
searches in `--out` are reused.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy.stats import kendalltau

from ogl_ext import run_search
from ogl_ext.runs import read_json
from ogl_ext.spaces import Architecture, Task, get_space
from ogl_ext.studies.truth import read_truth, sample_listed
from ogl_ext.workflows.evidence import Evidence, selection_scores
from ogl_ext.workflows.reopen import reopen_search

SPACE, TASK = get_space("nb201"), Task(10, 3, 32, 32)
LIMITS = 400_000, 600_000
CELLS = 200
Truth = Mapping[Architecture, float]


def search(arguments: argparse.Namespace, name: str, **settings: Any) -> Path:
    run, began = arguments.out / name, time.process_time()
    if not (run / "result.json").exists():
        run.mkdir(parents=True, exist_ok=True)
        settings |= {"space": "nb201", "retrain": False, "quiet": True}
        run_search(arguments.images, out=run, resume=True, **settings)
        print(f"{name}: {time.process_time() - began:.0f} s of processor time", flush=True)
    return run


def ingredients(cells: Sequence[Architecture], pool: Sequence[Evidence]) -> dict[str, list[float]]:
    return {
        "Live parameters": [SPACE.live_params(cell, TASK, SPACE.network_size) for cell in cells],
        "Supernet accuracy": selection_scores("supernet", pool),
        "Supernet loss": [-each.loss for each in pool],
        "Capacity": [each.capacity for each in pool],
        "Selection score": selection_scores("combined", pool),
    }


def picks(run: Path, truth: Truth) -> dict[str, float]:
    """The true accuracy of the candidate that each ingredient alone would pick."""
    entries = read_json(run / "candidates.json")["candidates"]
    cells = [SPACE.from_json(entry["architecture"]) for entry in entries]
    pool = [Evidence(*(entry[name] for name in Evidence._fields)) for entry in entries]
    scores = {"Random candidate": [0.0] * len(cells), **ingredients(cells, pool)}
    scores["Selection score and trials"] = [entry["selected"] for entry in entries]
    return {
        name: fmean(
            truth[c] for c, value in zip(cells, values, strict=True) if value == max(values)
        )
        for name, values in scores.items()
    }


def taus(run: Path, truth: Truth, seed: int) -> dict[str, float]:
    saved = run / "taus.json"
    if not saved.exists():
        cells = sample_listed(truth, SPACE, CELLS, seed)
        pool, true = reopen_search(run).evidence(cells), [truth[cell] for cell in cells]
        found = {
            name: kendalltau(s, true).statistic for name, s in ingredients(cells, pool).items()
        }
        found["Mean inherited accuracy"] = fmean(each.accuracy for each in pool)
        saved.write_text(json.dumps(found))
    return json.loads(saved.read_text())


def print_table(columns: Mapping[str, Sequence[Mapping[str, float]]]) -> None:
    """Each cell is the mean over seeds, and then each seed's value."""

    def cell(name: str, runs: Sequence[Mapping[str, float]]) -> str:
        values = [run[name] for run in runs if name in run]
        form = "{:.2f}" if values and values[0] > 1 else "{:.3f}"
        each = ", ".join(map(form.format, values))
        return f"{form.format(fmean(values))} ({each})" if values else ""

    print(f"\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in dict.fromkeys(name for runs in columns.values() for name in runs[0]):
        print(f"| {name} | {' | '.join(cell(name, runs) for runs in columns.values())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("--images", "--truth", "--out"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[12, 13, 14])
    parser.add_argument("--methods", nargs="*", default=["none"], help="beside the default one")
    arguments = parser.parse_args()
    truth = read_truth(arguments.truth, "accuracy", SPACE)

    default, others = defaultdict(list), defaultdict(list)
    for seed in arguments.seeds:
        for limit in LIMITS:
            run = search(arguments, f"{limit}-seed{seed}", seed=seed, max_params=limit)
            default[f"Pick under {limit:,}"].append(picks(run, truth))
        # The supernet is the same under any limit.
        default["Tau"].append(taus(run, truth, seed))
    print_table(default)
    for method in arguments.methods:
        for seed in arguments.seeds:
            run = search(arguments, f"{method}-seed{seed}", seed=seed, method=method, candidates=1)
            others[f"Tau with {method}"].append(taus(run, truth, seed))
    if others:
        print_table(others)


if __name__ == "__main__":
    main()
