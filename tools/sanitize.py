"""Runs native code under a sanitizer.

    python tools/sanitize.py thread    the optimizer's CUDA source on host threads, and CPU kernels
    python tools/sanitize.py address   the same, under AddressSanitizer and UBSan
    python tools/sanitize.py layers    the native layers, under AddressSanitizer and UBSan

With --plant, a copy of the source gets a race or an overrun, and the sanitizer must report it.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "python_tests"
OPTIONS = {
    "TSAN_OPTIONS": "halt_on_error=1",
    # Bytes of 255 make floats that are NaN, so reading unwritten memory spoils the results.
    "ASAN_OPTIONS": "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=1000000000",
}


def build_optimizer(compiler: list[str], sources: Path, program: Path) -> None:
    emulator = TESTS / "kernels" / "emulator"
    files = [sources / name for name in ("ogl/layout.cpp", "cpu/ogl.cpp", "cpu/isa/ogl.cpp")]
    options = ["-O1", "-DEMULATE_WITH_THREADS", "-DOGL_ISA=baseline", f"-I{emulator}"]
    command = [*compiler, *options, emulator / "sanitized.cpp", *files, "-o", program]
    subprocess.run(list(map(str, command)), check=True)


def build_layers(compiler: list[str], sources: Path, program: Path) -> None:
    def compile_as_one(name: str, files: list[Path], *options: str) -> Path:
        """One translation unit, so that the headers are instrumented once."""
        target = program.with_name(f"{name}.o")
        text = "".join(f'#include "{file}"\n' for file in files)
        command = [*compiler, *options, "-c", "-xc++", "-", "-o", str(target)]
        subprocess.run(command, input=text, text=True, check=True)
        return target

    # Optimising would unroll the instrumented kernels, which takes minutes.
    compiler = [*compiler, "-O0", "-Wno-psabi"]
    variants: dict[str, list[str]] = {"baseline": []}
    if platform.machine().lower() in ("x86_64", "amd64"):
        variants["avx2"] = ["-mavx2", "-mfma"]
        variants["avx512"] = ["-march=skylake-avx512"]
        compiler.append("-DOGL_HAS_AVX")
    common = [*sorted(sources.glob("layers/*.cpp")), sources / "cpu" / "dispatch.cpp"]
    objects = [compile_as_one("common", common)]
    kernels = sorted(sources.glob("cpu/isa/layers/*.cpp"))
    # As in CMakeLists.txt, wider sets come later, so shared inline functions are the narrowest.
    for isa, options in variants.items():
        objects.append(compile_as_one(isa, kernels, f"-DOGL_ISA={isa}", *options))
    command = [*compiler, TESTS / "layers" / "sanitized.cpp", *objects, "-o", program]
    subprocess.run(list(map(str, command)), check=True)


class Fault(NamedTuple):
    """A piece of a source file, its faulty replacement, and what the report must say."""

    file: str
    text: str
    replacement: str
    report: str

    def plant(self, sources: Path) -> None:
        path = sources / self.file
        text = path.read_text()
        if text.count(self.text) != 1:
            sys.exit(f"{path.name} no longer has the line to spoil: {self.text}")
        path.write_text(text.replace(self.text, self.replacement))


class Check(NamedTuple):
    sanitizers: str
    build: Callable[[list[str], Path, Path], None]
    fault: Fault


CHECKS = {
    "thread": Check(
        "thread",
        build_optimizer,
        Fault(
            "cuda/passes.cuh", "__syncthreads();  // the tile may be overwritten", "", "data race"
        ),
    ),
    "address": Check(
        "address,undefined",
        build_optimizer,
        Fault(
            "cuda/passes.cuh",
            "if (column >= job.end) return",
            "if (column > job.end) return",
            "buffer-overflow",
        ),
    ),
    "layers": Check(
        "address,undefined",
        build_layers,
        # One float too many, after a pixel's last channel.
        Fault(
            "cpu/isa/layers/channels.h",
            "if ((count & 3) == 3) to[2]",
            "if (count & 2) to[2]",
            "buffer-overflow",
        ),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--plant", action="store_true", help="check that a fault is caught")
    arguments = parser.parse_args()
    sanitizers, build, fault = CHECKS[arguments.check]
    with tempfile.TemporaryDirectory() as folder:
        sources, program = ROOT / "csrc", Path(folder, "sanitized")
        if arguments.plant:
            sources = Path(shutil.copytree(sources, Path(folder, "csrc")))
            fault.plant(sources)
        compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-g1", "-fno-strict-aliasing"]
        compiler += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-pthread"]
        build([*compiler, f"-I{sources}"], sources, program)
        run = subprocess.run([program], env=os.environ | OPTIONS, capture_output=True, text=True)
    if not arguments.plant:
        print(run.stdout + run.stderr, end="")
        sys.exit(run.returncode)
    lines = run.stderr.splitlines()
    summaries = [line for line in lines if "SUMMARY" in line and fault.report in line]
    if run.returncode == 0 or not summaries:
        sys.exit(f"The planted fault was not reported.\n{run.stdout}{run.stderr}")
    print(f"The planted fault was caught: {summaries[0]:.200}")


if __name__ == "__main__":
    main()
