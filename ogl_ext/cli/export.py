"""`ogl export`."""

import argparse
from collections.abc import Mapping
from typing import Any

from ogl_ext.cli.model_flags import add_model_flags
from ogl_ext.config.flags import dashed
from ogl_ext.deploy.export import CHECKED_BATCHES, export_onnx
from ogl_ext.deploy.int8 import export_int8
from ogl_ext.engine.display import Display, format_bytes
from ogl_ext.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--onnx", required=True, metavar="FILE", help="the ONNX file to write")
    add = parser.add_argument_group("int8").add_argument
    add("--int8", action="store_true", help="quantise the model, and compare it with the float one")
    add("--data", metavar="PATH", help="the run's images, if they have moved or were a Dataset")
    add("--test-data", metavar="PATH", help="the run's separate test images, likewise")
    add("--class-level", type=int, metavar="N", help="level of folders that names the classes")


def run(arguments: argparse.Namespace) -> None:
    sources = {name: getattr(arguments, name) for name in ("data", "test_data", "class_level")}
    for name, value in sources.items():
        if value is not None and not arguments.int8:
            raise InputError(f"{dashed(name)} is only for --int8. Add that, or leave it out.")
    display, paths = Display(), (arguments.run, arguments.onnx)
    display.line(f"Exporting {arguments.run}; a deep network can take minutes.")
    if arguments.int8:
        with display.stages() as progress:
            result = export_int8(*paths, **sources, space=arguments.space, progress=progress)
        _print_comparison(display, result, arguments.onnx)
        return
    difference = export_onnx(*paths, space=arguments.space)
    batches = " and ".join(map(str, CHECKED_BATCHES))
    display.line(
        f"Wrote {arguments.onnx}. In ONNX Runtime its logits are within {difference:.1e} of "
        f"torch's, at batch sizes {batches}."
    )


def _print_comparison(display: Display, result: Mapping[str, Any], path: str) -> None:
    both = plain, int8 = result["float"], result["int8"]
    rows = [("", "float32", "int8", "")]
    for title, key in (("Accuracy", "accuracy"), ("Macro-F1", "macro_f1")):
        change = f"{100 * (int8[key] - plain[key]):+.2f} points"
        rows.append((title, f"{plain[key]:.2%}", f"{int8[key]:.2%}", change))
    for title, key, text, noun in (
        ("File size", "bytes", format_bytes, "size"),
        ("Latency", "latency_ms", "{:.3f} ms".format, "time"),
    ):
        before, after = (text(one[key]) for one in both)
        rows.append((title, before, after, f"{int8[key] / plain[key]:.0%} of the {noun}"))
    display.columns(f"On {result['samples']:,} test images, in ONNX Runtime", rows)
    display.line("Latency is for one image, on one thread of this machine.")
    if result["float_layers"]:
        display.line(
            f"To keep the answers close, the first {result['float_layers']} of {result['layers']} "
            "layers still compute in float32."
        )
    display.line(f"Wrote {path}, calibrated on {result['calibration_images']} training images.")
    for warning in result["warnings"]:
        display.warn(warning)
