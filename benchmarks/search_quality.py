"""Judges the default search against a table of true accuracies, such as NAS-Bench-201's.

    python benchmarks/search_quality.py --images cifar10.npz --truth nb201.csv --out runs/quality \\
        --limits 400000 600000

Picks under `--limits` need a table that lists the whole space. To compare designs, give each its
own `--out` and `--settings`, with `--rows even` and seeds other than the default ones.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

import searches
from searches import Figures

from ogl_ext.runs import read_json
from ogl_ext.spaces import Size, Task, get_space
from ogl_ext.studies.intervals import tau_b
from ogl_ext.studies.reopen import reopen_search


def taus(arguments: argparse.Namespace, run: Path, seed: int) -> Figures:
    """The same figures as `ogl ranking` gives, on one half of the table."""
    reopened = reopen_search(run, space=arguments.space)
    setup = reopened.setup
    truth = searches.judged_cells(arguments, setup.space, seed)
    pool, inherited = list(map(reopened.evidence, truth)), list(map(reopened.scorer.score, truth))
    scores: dict[str, list[float]] = {
        "Live parameters": [
            setup.space.live_params(a, setup.task, setup.network_size) for a in truth
        ],
        "Capacity": [each.capacity for each in pool],
        "Supernet accuracy": [score.accuracy for score in inherited],
        "Supernet loss": [-score.loss for score in inherited],
        "Selection score": reopened.selection_scores(pool),
    }
    found = {name: tau_b(values, list(truth.values())) for name, values in scores.items()}
    return found | {"Mean inherited accuracy": fmean(scores["Supernet accuracy"])}


def picks(arguments: argparse.Namespace, run: Path) -> Figures:
    """The true accuracy of the candidate that each ingredient alone would pick."""
    space, network = get_space(arguments.space), read_json(run / "architecture.json")
    task, size = Task(**network["task"]), Size(**network["size"])
    truth = searches.read_rows(arguments.truth, space, "all")
    entries = read_json(run / "candidates.json")["candidates"]
    cells = [space.from_json(entry["architecture"]) for entry in entries]
    scores = {
        "A drawn candidate": [entry["generation"] == 0 for entry in entries],
        "Live parameters": [space.live_params(cell, task, size) for cell in cells],
        "Capacity": [entry["capacity"] for entry in entries],
        "Supernet loss": [-entry["loss"] for entry in entries],
        "Selection score": [entry["score"] for entry in entries],
        "Selection score and trials": [entry["selected"] for entry in entries],
    }
    return {
        name: fmean(truth[c] for c, v in zip(cells, values, strict=True) if v == max(values))
        for name, values in scores.items()
    } | {"Seconds": read_json(run / "result.json")["seconds"]}


def searched(arguments: argparse.Namespace, seed: int, limit: int | None) -> Path:
    return searches.search(
        arguments.out / f"{arguments.space}-{limit or 'unlimited'}-seed{seed}",
        data=arguments.images,
        space=arguments.space,
        seed=seed,
        max_params=limit,
        retrain=False,
        settings=arguments.settings,
    )


def ranking(arguments: argparse.Namespace, seed: int) -> Figures:
    # The supernet is the same under any limit.
    run = searched(arguments, seed, next(iter(arguments.limits), None))
    file = run / f"taus-{arguments.rows}-{arguments.cells}.json"
    seconds = read_json(run / "result.json")["seconds"]
    return searches.kept(file, partial(taus, arguments, run, seed)) | {"Seconds": seconds}


def main() -> None:
    parser = searches.common_parser(__doc__, seeds=[31, 32, 33])
    searches.add_table_arguments(parser)
    parser.add_argument("--limits", type=int, nargs="+", default=[], help="on parameters")
    parser.add_argument("--settings", type=Path, help="a file of changes to the default search")
    arguments = parser.parse_args()
    seeds, limits = arguments.seeds, arguments.limits
    limited = [partial(searched, arguments, seed, limit) for seed in seeds for limit in limits]
    searches.run_all(limited, arguments.workers)
    rankings = [partial(ranking, arguments, seed) for seed in seeds]
    columns = {"Tau": searches.run_all(rankings, arguments.workers)}
    for limit in limits:
        runs = (searched(arguments, seed, limit) for seed in seeds)
        columns[f"Pick under {limit:,}"] = [picks(arguments, run) for run in runs]
    searches.print_table(columns)


if __name__ == "__main__":
    main()
