"""`ogl export`."""

import argparse

from ogl_ext.cli.model_flags import add_model_flags
from ogl_ext.deploy.export import CHECKED_BATCHES, export_onnx
from ogl_ext.engine.display import Display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--onnx", required=True, metavar="FILE", help="the ONNX file to write")


def run(arguments: argparse.Namespace) -> None:
    display = Display()
    display.line(f"Exporting {arguments.run}; a deep network can take minutes.")
    difference = export_onnx(arguments.run, arguments.onnx, space=arguments.space)
    batches = " and ".join(map(str, CHECKED_BATCHES))
    display.line(
        f"Wrote {arguments.onnx}. In ONNX Runtime its logits are within {difference:.1e} of "
        f"torch's, at batch sizes {batches}."
    )
