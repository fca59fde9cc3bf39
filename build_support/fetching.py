"""Finds out whether build requirements can be had, since an installer stops if they cannot."""

import argparse
import os
import sys
import sysconfig
import tempfile
from pathlib import Path

from build_support.compilers import failure_of

_INDEX_OPTIONS = {
    "--index-url": ["-i"],
    "--find-links": ["-f"],
    "--extra-index-url": [],
    "--trusted-host": [],
    "--proxy": [],
    "--cert": [],
    "--client-cert": [],
}


def download_failure(requirements: list[str]) -> str | None:
    """Why pip cannot download these, or None. Its cache then spares a second download."""
    options, folder = _installer_options()
    with tempfile.TemporaryDirectory() as downloads:
        download = ["download", "--no-deps", "--only-binary=:all:", "--no-input", "--retries=1"]
        return failure_of([*_pip(), *download, "-d", downloads, *options, *requirements], folder)


def _pip() -> list[str]:
    # -E undoes the isolation of pip's build, which hides pip itself.
    own = [sys.executable, "-E", "-m", "pip"]
    bundled = sorted(Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled").glob("pip-*.whl"))
    if bundled and failure_of([*own, "--version"]):  # uv's environments have no pip
        return [sys.executable, "-E", str(bundled[-1] / "pip")]
    return own


def _installer_options() -> tuple[list[str], Path | None]:
    """Where the installer's command line says that packages come from, and where it runs.

    A back end is not told. Variables and configuration files reach our pip by themselves.
    """
    installer = Path("/proc", str(os.getppid()))
    try:
        words = os.fsdecode((installer / "cmdline").read_bytes()).split("\0")
        return index_options(words), (installer / "cwd").resolve(strict=True)
    except OSError, argparse.ArgumentError:
        return [], None


def index_options(words: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--no-index", "--offline", action="store_true")
    for name, short in _INDEX_OPTIONS.items():
        parser.add_argument(name, *short, dest=name, action="append", default=[])
    given = vars(parser.parse_known_args(words)[0])
    options = [f"{name}={value}" for name in _INDEX_OPTIONS for value in given[name]]
    return [*options, "--no-index"] if given["no_index"] else options
