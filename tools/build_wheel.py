"""Builds a manylinux wheel with the CUDA kernels, for the Python that runs this file.

python tools/build_wheel.py [--out dist] [--policy manylinux_2_34]

The variables of docs/install.md apply, except that OGL_CUDA defaults to `pip`.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Torch loads a library of this name first. A second copy would have its own pool of threads,
# and would ignore `torch.set_num_threads`.
TORCHS_OPENMP = "libgomp.so.1"


def build_wheel(out: Path, policy: str, work: Path) -> None:
    venv.create(work, with_pip=True, symlinks=True)
    environment = os.environ | {
        "OGL_CUDA": os.environ.get("OGL_CUDA") or "pip",
        "PATH": f"{work / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }
    environment.pop("PYTHONPATH", None)

    def run(module: str, *arguments: str | Path) -> None:
        command = [work / "bin" / "python", "-m", module, *arguments]
        if subprocess.run(command, cwd=work, env=environment).returncode != 0:
            sys.exit(f"No wheel was built: {module} failed, and says why above.")

    run("pip", "install", "--quiet", "auditwheel>=6.1", "build", "patchelf")
    # `build` goes through an sdist, so nothing that an earlier build left gets into the wheel.
    run("build", "--outdir", work / "dist", ROOT)
    (wheel,) = (work / "dist").glob("*.whl")
    options = [f"--plat={policy}_{platform.machine()}", f"--exclude={TORCHS_OPENMP}", "--strip"]
    run("auditwheel", "repair", *options, "--wheel-dir", out, wheel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the wheel's folder")
    parser.add_argument(
        "--policy",
        default="manylinux_2_34",
        help="the newest policy to accept (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if sys.platform != "linux":
        parser.error("a manylinux wheel can only be built on Linux")
    with tempfile.TemporaryDirectory() as work:
        build_wheel(arguments.out.resolve(), arguments.policy, Path(work))


if __name__ == "__main__":
    main()
