"""The `ogl` command. Each command is a module here with `add_arguments` and `run`."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence

from ogl_ext import __version__
from ogl_ext.errors import InputError

# Name and summary. The module is `ogl_ext.cli.NAME`, imported only when it is called.
COMMANDS = {
    "search": "Train a supernet, select an architecture, retrain it and test it",
    "retrain": "Train one architecture from scratch and test it",
    "describe": "Show the size of an architecture, and draw it",
    "export": "Write a trained model as ONNX",
    "predict": "Give the class and its probability for each image",
    "forgetting": "Measure how much each method forgets as architectures train in turn",
    "ranking": "Measure how well a search's scores order architectures",
    "adapt": "Adjust and retrain a model if its data has grown enough to need it",
    "info": "Show versions, the back ends built, and the one in use",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `ogl NAME ...` and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="ogl", description="One-shot architecture search with orthogonal gradient learning."
    )
    parser.add_argument("--version", action="version", version=f"ogl_ext {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return run_command(parser.parse_args(arguments[:1] or ["--help"]).command, arguments[1:])


def run_command(name: str, arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 2 for bad input, 128 + N after signal N."""
    try:
        command = importlib.import_module(f"{__name__}.{name}")
        parser = argparse.ArgumentParser(
            prog=f"ogl {name}", description=f"{COMMANDS[name]}.", allow_abbrev=False
        )
        command.add_arguments(parser)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report(f"Warning: {message}")
            command.run(parser.parse_args(arguments))
    except InputError as error:
        _report(f"ogl {name}: error: {error}")
        return 2
    except KeyboardInterrupt as stop:
        _report(str(stop) or "Interrupted.")
        return 128 + getattr(stop, "signal_number", 2)
    return 0


def _report(message: str) -> None:
    from ogl_ext.workflows.display import printable

    print(printable(message), file=sys.stderr)
