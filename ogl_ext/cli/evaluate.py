"""`ogl evaluate`."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ogl_ext.cli.model_flags import add_model_flags
from ogl_ext.deploy.evaluation import SPLITS, evaluate_model
from ogl_ext.engine.display import Display, printable
from ogl_ext.engine.memory import naming_flags_when_out_of_memory
from ogl_ext.errors import InputError
from ogl_ext.report.evaluation import which_images

_CLASSES_SHOWN, _SKIPPED_SHOWN = 30, 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, onnx_too=True)
    add = parser.add_argument
    add(
        "--data",
        metavar="PATH",
        help="labelled images, in any form that search reads: their test split is scored, or else "
        "all of them (default: the run's own test images)",
    )
    add("--report", metavar="FILE", help="also write an .html page, with pictures of the mistakes")
    add("--json", action="store_true", help="print one JSON object, with every class and mistake")
    add("--mistakes", type=int, default=10, metavar="N", help="mistakes to list (default: 10)")
    add("--split", choices=SPLITS, help="split the data as search does, and score this part")
    add("--skip-unknown", action="store_true", help="leave out classes that the model lacks")
    add("--class-level", type=int, metavar="N", help="level of folders that names the classes")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")


@naming_flags_when_out_of_memory(flags=())
def run(arguments: argparse.Namespace) -> None:
    if arguments.mistakes < 0:
        raise InputError(f"--mistakes is {arguments.mistakes}. Give 0 or more.")
    passed = ("split", "class_level", "skip_unknown", "report", "device", "space")
    options = {name: getattr(arguments, name) for name in passed}
    with Display(quiet=arguments.json).stages() as progress:
        result = evaluate_model(arguments.run, arguments.data, **options, progress=progress)
    display = Display()
    if arguments.json:
        print(json.dumps(result))
    else:
        _print_classes(display, result["per_class"])
        _print_mistakes(display, result["mistakes"], arguments.mistakes)
        _print_result(display, result, arguments.report)
    if skipped := result["skipped"]:
        lines = [f"\n  {entry['file']}: {entry['reason']}" for entry in skipped[:_SKIPPED_SHOWN]]
        more = "; --json lists all" if len(skipped) > len(lines) else ""
        display.warn(f"Files that were not scored: {len(skipped):,}{more}.{''.join(lines)}")
    for warning in result["warnings"]:
        display.warn(warning)


def _cell(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _print_classes(display: Display, classes: Sequence[Mapping[str, Any]]) -> None:
    present = sorted((one for one in classes if one["f1"] is not None), key=lambda one: one["f1"])
    rows = [("Class", "Images", "Correct", "Recall", "Precision", "F1")]
    for one in present[:_CLASSES_SHOWN]:
        recall, precision, f1 = (
            "-" if one[name] is None else f"{one[name]:.1%}"
            for name in ("recall", "precision", "f1")
        )
        counts = f"{one['images']:,}", f"{one['correct']:,}"
        rows.append((_cell(one["class"]), *counts, recall, precision, f1))
    title = "Classes, weakest first"
    if len(present) > _CLASSES_SHOWN:
        title = f"The {_CLASSES_SHOWN} weakest of {len(present):,} classes; --json lists all"
    display.columns(title, rows)


def _print_mistakes(display: Display, mistakes: Sequence[Mapping[str, Any]], count: int) -> None:
    rows = [
        tuple(map(_cell, (one["class"], one["predicted"], f"{one['confidence']:.1%}", one["file"])))
        for one in mistakes[:count]
    ]
    if rows:
        title = f"Mistakes, most confident first ({len(rows):,} of {len(mistakes):,})"
        display.columns(title, [("Labelled", "Taken for", "Confidence", "Image"), *rows])


def _print_result(display: Display, result: Mapping[str, Any], report: str | None) -> None:
    low, high = result["interval"]
    images = f"{result['data']}: {result['samples']:,} images, {which_images(result)}"
    rows = {
        "Model": result["model"],
        "Data": "\n".join([images, *result["notes"]]),
        "Accuracy": f"{result['accuracy']:.2%} (95% interval {low:.1%} to {high:.1%})",
        "Macro-F1": f"{result['macro_f1']:.2%}",
    }
    if absent := sum(one["f1"] == 0 and not one["images"] for one in result["per_class"]):
        rows["Macro-F1"] += (
            f"; classes that were predicted but have no images count as 0 ({absent})"
        )
    if result["skipped"]:
        rows["Not scored"] = f"{len(result['skipped']):,}"
    display.table("Result", rows | ({"Report": report} if report else {}))
