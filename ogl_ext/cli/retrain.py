"""`ogl retrain`."""

import argparse

from ogl_ext.cli.flags import add_run_flags, add_setting_flags, from_file, from_flags
from ogl_ext.workflows.retrain import SECTIONS, SHORT_NAMES, run_retrain
from ogl_ext.workflows.settings import in_sections


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "architecture", metavar="ARCH", help="a run folder, a file, or the architecture as text"
    )
    add_run_flags(parser)
    add_setting_flags(parser, SECTIONS, SHORT_NAMES)


def run(arguments: argparse.Namespace) -> None:
    written = from_file(arguments)
    # One file can serve both commands: its search settings are passed over, and a short name
    # counts only where the file has no retraining settings of its own.
    settings = {name: written[name] for name in in_sections(*SECTIONS) if name in written}
    if not any(name in written for name in SHORT_NAMES.values()):
        settings |= {
            name: written[short] for short, name in SHORT_NAMES.items() if short in written
        }
        if arguments.retrain_epochs is not None:
            settings.pop("retrain_steps", None)
    settings |= from_flags(arguments)
    run_retrain(arguments.architecture, out=arguments.out, resume=arguments.resume, **settings)
