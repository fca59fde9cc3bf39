"""Runs the CUDA source on host threads, and the CPU kernels, under a sanitizer.

    python tools/sanitize.py thread
    python tools/sanitize.py address

With --plant, a copy of the source gets a race or an overrun, and the sanitizer must report it.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EMULATOR = ROOT / "python_tests" / "kernels" / "emulator"
SOURCES = ["ogl/layout.cpp", "cpu/ogl.cpp", "cpu/isa/ogl.cpp"]
SANITIZERS = {"thread": "thread", "address": "address,undefined"}
# A line of csrc/cuda/passes.cuh, its faulty replacement, and what the report must say.
FAULTS = {
    "thread": ("__syncthreads();  // the tile may be overwritten", "", "data race"),
    "address": ("if (column >= job.end) return", "if (column > job.end) return", "buffer-overflow"),
}


def plant(sources: Path, line: str, replacement: str) -> None:
    path = sources / "cuda" / "passes.cuh"
    text = path.read_text()
    if text.count(line) != 1:
        sys.exit(f"{path.name} no longer has the line to spoil: {line}")
    path.write_text(text.replace(line, replacement))


def build(sources: Path, sanitizer: str, program: Path) -> None:
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-g1", "-fno-strict-aliasing"]
    command += [f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all", "-pthread"]
    command += ["-DEMULATE_WITH_THREADS", "-DOGL_ISA=baseline", f"-I{EMULATOR}", f"-I{sources}"]
    files = [EMULATOR / "sanitized.cpp", *(sources / name for name in SOURCES)]
    subprocess.run([*command, *map(str, files), "-o", str(program)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sanitizer", choices=SANITIZERS)
    parser.add_argument("--plant", action="store_true", help="check that a fault is caught")
    arguments = parser.parse_args()
    line, replacement, report = FAULTS[arguments.sanitizer]
    with tempfile.TemporaryDirectory() as folder:
        sources, program = ROOT / "csrc", Path(folder, "sanitized")
        if arguments.plant:
            sources = Path(shutil.copytree(sources, Path(folder, "csrc")))
            plant(sources, line, replacement)
        build(sources, arguments.sanitizer, program)
        options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
        run = subprocess.run([program], env=os.environ | options, capture_output=True, text=True)
    if not arguments.plant:
        print(run.stdout + run.stderr, end="")
        sys.exit(run.returncode)
    summaries = [text for text in run.stderr.splitlines() if "SUMMARY" in text and report in text]
    if run.returncode == 0 or not summaries:
        sys.exit(f"The planted fault was not reported.\n{run.stdout}{run.stderr}")
    print(f"The planted fault was caught: {summaries[0]:.200}")


if __name__ == "__main__":
    main()
