"""The arguments that name a trained model."""

import argparse


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or its model.safetensors")
    parser.add_argument("--space", help="needed only for a space of your own, as module:factory")
