"""Fails if nvcc reports that a kernel spills registers, or keeps anything else on the stack.

python tools/check_spills.py [ARCHITECTURE...]    # default: 90, the H100
"""

import argparse
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REPORT = re.compile(
    r"entry function '\w*?\d([a-z]+_kernel)\w*' for '(\w+)'.*?"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("architectures", nargs="*", type=int, default=[90])
    architectures = parser.parse_args().architectures
    compilers = runpy.run_path(str(ROOT / "build_support" / "compilers.py"))
    nvcc = compilers["find_nvcc"]() or sys.exit("nvcc was not found.")
    sources = ROOT / "csrc"
    command = [nvcc, "-std=c++17", "-O3", "-DNDEBUG", f"-I{sources}", "-Xptxas=-v", "--threads=0"]
    command += [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    command += ["--fatbin", str(sources / "cuda" / "ogl.cu")]
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    rows = REPORT.findall(run.stderr)
    kernels = (sources / "cuda" / "kernels.cuh").read_text().count("__global__")
    if run.returncode != 0 or len(rows) != kernels * len(architectures):
        sys.exit(f"nvcc did not report on every kernel:\n{run.stderr}")
    for kernel, architecture, stack, spilled, registers in rows:
        print(
            f"{architecture} {kernel}: {registers} registers, {spilled} B spilled, {stack} B stack"
        )
    if any(int(stack) or int(spilled) for _, _, stack, spilled, _ in rows):
        sys.exit("A kernel uses local memory.")


if __name__ == "__main__":
    main()
