"""The arguments that name a trained model."""

import argparse


def add_model_flags(parser: argparse.ArgumentParser, onnx_too: bool = False) -> None:
    files = "model.safetensors or .onnx file" if onnx_too else "model.safetensors"
    parser.add_argument("run", metavar="RUN", help=f"a run folder, or its {files}")
    parser.add_argument("--space", help="needed only for a space of your own, as module:factory")
