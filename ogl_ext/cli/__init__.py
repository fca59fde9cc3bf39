"""The `ogl` command. It turns flags into calls, and errors into one line and an exit status."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NoReturn

from ogl_ext import __version__
from ogl_ext.engine.display import printable, report
from ogl_ext.engine.streams import Outlet
from ogl_ext.errors import InputError

# Name and summary. A command's module is imported only when it is called. A job's is
# `workflows/NAME.py`, with a `COMMAND`; a tool's is `cli/NAME.py`, with `add_arguments` and `run`.
JOBS = {
    "search": "Train a supernet, select an architecture, retrain it and test it",
    "retrain": "Train one architecture from scratch and test it",
    "adapt": "Adjust and retrain a model if its data has grown enough to need it",
    "ranking": "Measure how well a search's scores order architectures",
    "forgetting": "Measure how much each method forgets as architectures train in turn",
}
TOOLS = {
    "predict": "Give the class and its probability for each image",
    "evaluate": "Score a trained model on labelled images, and list its mistakes",
    "export": "Write a trained model as ONNX, in float32 or int8",
    "describe": "Show the size of an architecture, and draw it",
    "info": "Show versions, the back ends built, and the one in use",
}
# What these print is their whole result. The others write files, and go on without their output.
_PRINTING = ("describe", "predict", "evaluate", "info")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, which is a page long."""
        self.exit(2, f"{self.prog}: error: {printable(message)}. See `{self.prog} --help`.\n")


class _OutputLostError(Exception):
    """Its cause is the failure to write."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `ogl NAME ...` and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _Parser(
        prog="ogl", description="One-shot architecture search with orthogonal gradient learning."
    )
    parser.add_argument("--version", action="version", version=f"ogl_ext {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in (JOBS | TOOLS).items():
        commands.add_parser(name, help=summary)
    with _guarded_streams(essential=False):
        name = parser.parse_args(arguments[:1] or ["--help"]).command
    return run_command(name, arguments[1:])


def run_command(name: str, arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 2 for bad input, 128 + N after signal N."""
    try:
        with _guarded_streams(essential=name in _PRINTING):
            command = _import_command(name)
            parser = _Parser(
                prog=f"ogl {name}", description=f"{(JOBS | TOOLS)[name]}.", allow_abbrev=False
            )
            command.add_arguments(parser)
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: report(f"Warning: {message}")
                command.run(parser.parse_args(arguments))
    except _OutputLostError as lost:
        if isinstance(lost.__cause__, BrokenPipeError):
            return 0  # the reader has all it wants, as after `| head`
        problem = f"standard output cannot be written ({lost}). Free some space, or redirect it."
    except InputError as error:
        problem = str(error)
    except OSError as error:
        if error.filename is None:
            raise
        problem = f"{str(error.filename)[:300]}: {error.strerror}. Check the path."
    except KeyboardInterrupt as stop:
        report(str(stop) or "Interrupted.")
        return 128 + getattr(stop, "signal_number", 2)
    else:
        return 0
    report(f"ogl {name}: error: {problem}")
    return 2


def _import_command(name: str) -> Any:
    module = name.replace("-", "_")
    if name in TOOLS:
        return importlib.import_module(f"ogl_ext.cli.{module}")
    from ogl_ext.cli.jobs import JobCommand

    return JobCommand(importlib.import_module(f"ogl_ext.workflows.{module}").COMMAND)


@contextmanager
def _guarded_streams(essential: bool) -> Iterator[None]:
    """Covers what libraries and the user's own code print, too."""
    # A closed descriptor would go to the next file opened, and native code would print into that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    warned = False

    def lost(error: OSError) -> None:
        nonlocal warned
        if essential:
            raise _OutputLostError(error.strerror) from error
        if not (warned or isinstance(error, BrokenPipeError)):
            warned = True
            report(f"Warning: Standard output cannot be written ({error.strerror}). Going on.")

    output: Any = Outlet(sys.stdout, lost)
    errors: Any = Outlet(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        try:
            yield
        finally:
            errors.flush()
            output.flush()
