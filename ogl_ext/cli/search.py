"""`ogl search`."""

import argparse

from ogl_ext.cli.flags import add_run_flags, add_setting_flags, from_file, from_flags
from ogl_ext.workflows.search import run_search

_SECTIONS = ("run", "data", "augmentation", "supernet", "selection", "retraining")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    add_setting_flags(parser, _SECTIONS)


def run(arguments: argparse.Namespace) -> None:
    settings = from_file(arguments) | from_flags(arguments)
    run_search(out=arguments.out, resume=arguments.resume, **settings)
