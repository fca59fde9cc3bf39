"""How much of the task the default search's supernet has learned, and the whole search's result.

python benchmarks/supernet_learning.py --out runs/learning
"""

import argparse
from functools import partial
from statistics import fmean

import searches
from searches import Figures

from ogl_ext.runs import read_json
from ogl_ext.studies.reopen import reopen_search
from ogl_ext.studies.truth import sample_space

CELLS = 100


def measure(arguments: argparse.Namespace, seed: int) -> Figures:
    settings = {"data": arguments.data, "space": arguments.space, "seed": seed}
    run = searches.search(arguments.out / f"seed{seed}", **settings)
    result, reopened = read_json(run / "result.json"), reopen_search(run, space=arguments.space)
    drawn = sample_space(reopened.setup.space, CELLS, seed)
    return {
        "The winner's inherited accuracy": result["supernet_accuracy"],
        f"Mean over {CELLS} uniform draws": fmean(map(reopened.supernet_score, drawn)),
        "Test accuracy after retraining": result["test_accuracy"],
        "Seconds": result["seconds"],
    }


def main() -> None:
    parser = searches.common_parser(__doc__, seeds=[31, 32, 33])
    parser.add_argument("--data", default="digits")
    parser.add_argument("--space", default="darts")
    arguments = parser.parse_args()
    jobs = [partial(measure, arguments, seed) for seed in arguments.seeds]
    searches.print_table({arguments.space: searches.run_all(jobs, arguments.workers)})


if __name__ == "__main__":
    main()
