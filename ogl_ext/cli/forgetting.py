"""`ogl forgetting`."""

import argparse
from dataclasses import fields
from typing import Any

from ogl_ext.cli.flags import from_flags
from ogl_ext.methods import METHODS
from ogl_ext.studies.forgetting import COMMAND, Scope, run_forgetting
from ogl_ext.studies.stages import CONTROL, Design
from ogl_ext.workflows.lifecycle import Request
from ogl_ext.workflows.settings import FIELDS, flag

# The settings that the study reads, with a help text where the search's own does not fit.
_SETTINGS = {
    "preset": "quick (default), or paper: the published supernet and 30 epochs a stage",
    "data": None,
    "test_data": None,
    "class_level": None,
    "image_size": "resize images to this side (quick: 14, except for digits)",
    "space": None,
    "cells": None,
    "channels": None,
    "steps": "steps in each stage (quick: 200)",
    "epochs": "epochs in each stage, in place of steps",
    "batch_size": "images a step (default: 64)",
    "lr": "learning rate at the start of each stage (quick: 0.05)",
    "weight_decay": None,
    "rank": "gradient directions that ogl keeps per slot (default: 64)",
    "final_images": "validation images to score on (quick: 1000)",
    "calibration_batches": None,
    "seed": "the first seed (default: 0)",
    "device": None,
    "backend": "auto, native or torch",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--methods",
        metavar="A,B",
        help=f"all, or some of {', '.join(METHODS)}, with options as in di:alpha=0.1; "
        f"{CONTROL} is always added (default: {Scope.methods})",
    )
    add("--seeds", type=int, metavar="N", help=f"paired seeds (default: {Scope.seeds})")
    add("--stages", type=int, metavar="N", help=f"architectures (default: {Design.stages})")
    add("--changes", type=int, metavar="N", help="mutations between them (nb201: 1; darts: 4)")
    add("--points", type=int, metavar="N", help=f"scorings a stage (default: {Design.points})")
    add(
        "--all-layers",
        action=argparse.BooleanOptionalAction,
        help="also protect the layers that every architecture uses (default: yes)",
    )
    for name, text in _SETTINGS.items():
        add(flag(name), metavar="VALUE", help=text or FIELDS[name].metadata["help"])
    add("--out", metavar="DIR", help="the study's folder (default: a new one in runs/)")
    add("--resume", action="store_true", help="continue --out, with any --methods and --seeds")
    add("--quiet", action="store_true", default=None, help="print nothing but errors")


def run(arguments: argparse.Namespace) -> None:
    def given(kind: type[Scope | Design]) -> dict[str, Any]:
        values = {field.name: getattr(arguments, field.name) for field in fields(kind)}
        return {name: value for name, value in values.items() if value is not None}

    request = Request.of(COMMAND, arguments.out, arguments.resume, **from_flags(arguments))
    run_forgetting(request, given(Scope), given(Design))
