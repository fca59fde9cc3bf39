"""`ogl adapt`."""

import argparse
import re
import warnings

from ogl_ext.adaxpert.adapt import run_adapt
from ogl_ext.adaxpert.settings import OPTIONS, SPACE, UNUSED
from ogl_ext.adaxpert.stages import KINDS, Scenario
from ogl_ext.cli.flags import add_setting_flags, from_flags
from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS
from ogl_ext.workflows.settings import flag, parse_value

_SECTIONS = ("run", "data", "augmentation", "supernet", "selection", "retraining")
_METAVARS = {int: "N", float: "X", str: "TEXT"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", help="the same folder in every call (default: a new one in runs/)")
    add("--force", action="store_true", help="adapt even if accuracy has not dropped")
    add("--resume", action="store_true", help="continue an interrupted call with its own flags")

    add = parser.add_argument_group("adaptation").add_argument
    add("--start", metavar="ARCH", help="the first model's architecture (default: the smallest)")
    add("--space", metavar="TEXT", help=f"always {SPACE}")
    add("--method", metavar="TEXT", help=f"for the supernet: {', '.join(METHODS)} (default: none)")
    for name, option in OPTIONS.items():
        text = f"{option.metadata['help']} (default: {option.default})"
        add(flag(name), metavar=_METAVARS[type(option.default)], help=text)

    add = parser.add_argument_group("scenario").add_argument
    add("--scenario", choices=KINDS, help="replay growth on --data, with comparisons and plots")
    add("--growth", nargs="+", metavar="N", help="percentages of the images, or numbers of classes")
    add("--scenario-images", metavar="N", help="use at most this many images of each split")
    add("--sweep", nargs="*", metavar="X", help="factors on --trade-off to try (default: 0.1 10)")
    add_setting_flags(parser, _SECTIONS, without=(*UNUSED, "space", "method"))
    parser.epilog = "Flags that built the current model hold until they are given again."


def run(arguments: argparse.Namespace) -> None:
    run_adapt(
        out=arguments.out,
        force=arguments.force,
        resume=arguments.resume,
        start=arguments.start,
        scenario=_scenario(arguments),
        **from_flags(arguments),
        **{name: getattr(arguments, name) for name in OPTIONS},
    )


def _scenario(arguments: argparse.Namespace) -> Scenario | None:
    growth, images, sweep = arguments.growth, arguments.scenario_images, arguments.sweep
    if arguments.scenario is None:
        if (growth, images, sweep) != (None, None, None):
            raise InputError("--growth, --scenario-images and --sweep need --scenario. Add it.")
        return None
    for text in sweep or ():
        if re.fullmatch(r"[1-9]\d*,\d{1,2}", text):
            warnings.warn(
                f"--sweep {text} is read as one factor. Separate several by spaces.", stacklevel=1
            )
    return Scenario(
        arguments.scenario,
        tuple(parse_value("--growth", int, size) for size in growth or ()),
        None if images is None else parse_value("--scenario-images", int, images),
        Scenario.sweep if sweep is None else tuple(parse_value("--sweep", float, x) for x in sweep),
    )
