"""The OGL paper's question: does a supernet rank better with OGL than with plain SGD?

    python benchmarks/method_ranking.py --images cifar10.npz --truth nb201.csv --out runs/methods

The supernets of one seed have the same first weights, paths and batches, and rank the same cells.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import searches
from searches import Figures

from ogl_ext.studies.intervals import mean_estimate, tau_b
from ogl_ext.studies.reopen import reopen_search

VARIANTS: dict[str, dict[str, Any]] = {
    "none": {"method": "none"},
    "ogl-rank4": {"method": "ogl", "rank": 4, "spare": 6},
    "ogl-rank4-spare0": {"method": "ogl", "rank": 4, "spare": 0},
    "ogl-rank16": {"method": "ogl", "rank": 16},
    "ogl-rank4-shared": {"method": "ogl", "rank": 4, "spare": 6, "method_options": "shared=true"},
}


def judge(arguments: argparse.Namespace, run: Path, seed: int) -> Figures:
    reopened = reopen_search(run, space=arguments.space)
    truth = searches.judged_cells(arguments, reopened.setup.space, seed)
    scores = list(map(reopened.scorer.score, truth))
    return {
        "Tau of supernet loss": tau_b([-score.loss for score in scores], list(truth.values())),
        "Mean inherited accuracy": fmean(score.accuracy for score in scores),
    }


def measure(arguments: argparse.Namespace, variant: str, seed: int) -> Figures:
    run = searches.search(
        arguments.out / f"{arguments.space}-{variant}-seed{seed}",
        data=arguments.images,
        space=arguments.space,
        seed=seed,
        steps=arguments.steps,
        padding="black",  # as in the paper
        candidates=1,
        retrain=False,
        **VARIANTS[variant],
    )
    file = run / f"taus-{arguments.rows}-{arguments.cells}.json"
    return searches.kept(file, partial(judge, arguments, run, seed))


def main() -> None:
    parser = searches.common_parser(__doc__, seeds=[31, 32, 33, 34, 35])
    searches.add_table_arguments(parser)
    parser.add_argument("--steps", type=int, help="of each supernet (default: the preset's)")
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=VARIANTS,
        default=list(VARIANTS),
        help="the others are compared with the first",
    )
    arguments = parser.parse_args()
    seeds, variants = arguments.seeds, arguments.variants
    jobs = [partial(measure, arguments, variant, seed) for variant in variants for seed in seeds]
    results = iter(searches.run_all(jobs, arguments.workers))
    columns = {variant: [next(results) for _ in seeds] for variant in variants}
    searches.print_table(columns)
    plain = columns.pop(variants[0])
    print(f"\nMinus `{variants[0]}` on the same seed, with 95% intervals:")
    for variant, runs in columns.items():
        for name in plain[0]:
            gains = [run[name] - base[name] for run, base in zip(runs, plain, strict=True)]
            print(f"{variant}, {name}: {mean_estimate(gains):+.3f}")


if __name__ == "__main__":
    main()
