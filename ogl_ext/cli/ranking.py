"""`ogl ranking`."""

import argparse
from pathlib import Path

from ogl_ext.cli.flags import add_setting_flags, from_flags
from ogl_ext.studies.ranking import (
    LISTED_ARCHITECTURES,
    RETRAINED_ARCHITECTURES,
    Sample,
    run_ranking,
)
from ogl_ext.workflows.display import Display
from ogl_ext.workflows.settings import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a search's folder")
    add("--truth", type=Path, metavar="FILE", help="a CSV of true accuracies (default: retrain)")
    add(
        "--truth-column",
        default=Sample.column,
        metavar="NAME",
        help="its column beside 'architecture' (default: %(default)s)",
    )
    add(
        "--architectures",
        type=int,
        metavar="N",
        help=f"how many to draw (default: {LISTED_ARCHITECTURES} with --truth, "
        f"else {RETRAINED_ARCHITECTURES})",
    )
    add("--seed", dest="draw", default=0, metavar="N", help="seed of that draw (default: 0)")
    add("--final-images", metavar="N", help="validation images to score on (default: the run's)")
    add("--data", metavar="PATH", help="the run's data, if it has moved")
    add("--test-data", metavar="PATH", help="the run's test data, if it has moved")
    add("--space", help="needed only for a space of your own, as module:factory")
    add("--device", help="auto, cpu, cuda or cuda:N")
    add("--backend", help="auto, native or torch")
    add("--quiet", action="store_true", help="print nothing but errors")
    add_setting_flags(parser, ["retraining"])
    parser.epilog = "Retraining settings that are not given are the run's own."


def run(arguments: argparse.Namespace) -> None:
    seed = convert("seed", arguments.draw)
    sample = Sample(arguments.truth, arguments.truth_column, arguments.architectures, seed)
    run_ranking(arguments.run, sample, Display(arguments.quiet), from_flags(arguments))
