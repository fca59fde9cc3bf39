"""Finds the compilers, and tries each on a few lines that use none of our sources.

That is how the build tells a missing tool, which it does without, from an error of ours.
"""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

_CXX_PROBE = """
#include <optional>
#include <string>
int main() { return std::optional<std::string>("")->size(); }
"""
_CUDA_PROBE = """
#include <cmath>
#include <string>
__global__ void probe(double* x) { *x = sqrt(*x); }
int main() { probe<<<1, 1>>>(nullptr); }
"""


def failure_of(command: Sequence[str], folder: Path | None = None) -> str | None:
    """Run a command. If it fails, return the line of its output that best says why."""
    try:
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"{command[0]}: {error.strerror}"
    if run.returncode == 0:
        return None
    lines = run.stderr.strip().splitlines() or [f"exit status {run.returncode}"]
    return next((line for line in lines if re.search(r"(?i)(error|fatal) *:", line)), lines[-1])


def _failure_to_build(compiler: Sequence[str], name: str, source: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(source)
        return failure_of([*compiler, "-std=c++17", name], Path(folder))


def _first_program(*names: str | None) -> str | None:
    found = next(filter(None, (shutil.which(name) for name in names if name)), None)
    return found and str(Path(found).absolute())


def cxx_problem() -> str | None:
    """Why no extension module can be compiled here, or None if one can."""
    found = _first_program("c++", "g++", "clang++")
    compiler = shlex.split(os.environ.get("CXX", "")) or ([found] if found else [])
    if not compiler:
        return "no C++ compiler was found"
    if failure := _failure_to_build(compiler, "probe.cpp", _CXX_PROBE):
        return f"the C++ compiler {compiler[0]} did not work ({failure})"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "the C++ compiler lacked Python's headers (python3-dev, on Debian and Ubuntu)"
    return None


def find_nvcc() -> str | None:
    """The nvcc of an installed toolkit."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    in_homes = [f"{home}/bin/nvcc" for home in homes if home]
    return _first_program(os.environ.get("CUDACXX"), *in_homes, "nvcc", "/usr/local/cuda/bin/nvcc")


def nvcc_version(nvcc: str) -> tuple[int, int] | None:
    try:
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    match = re.search(r"release (\d+)\.(\d+)", banner)
    return (int(match[1]), int(match[2])) if match else None


def nvcc_failure(nvcc: str, architectures: Sequence[str]) -> str | None:
    """Why nvcc cannot build a program for these architectures, or None if it can."""
    numbers = [entry.removesuffix("-real") for entry in architectures]
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return _failure_to_build([nvcc, *targets], "probe.cu", _CUDA_PROBE)
