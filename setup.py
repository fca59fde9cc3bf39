"""Builds `_ogl_native` with CMake and ninja. docs/install.md lists the options."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
SOURCES = runpy.run_path(str(ROOT / "ogl_ext" / "kernels" / "sources.py"))
OLDEST_ARCHITECTURE = 70  # older GPUs cannot take 32 KB of kernel arguments
NAMED_ARCHITECTURES = {
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0 8.6",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
}


def cuda_architectures(torch_list: str) -> str:
    """Translate TORCH_CUDA_ARCH_LIST into CMake's notation."""
    for name, versions in NAMED_ARCHITECTURES.items():
        torch_list = torch_list.replace(name, versions)
    architectures = []
    for entry in re.findall(r"[^\s;,]+", torch_list):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            sys.exit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write entries such as 8.6 or 9.0+PTX.")
        major, minor, with_ptx = match.groups()
        if int(major) >= OLDEST_ARCHITECTURE // 10:
            architectures.append(f"{major}{minor}" + ("" if with_ptx else "-real"))
    return ";".join(architectures)


def offered_architectures(nvcc: str) -> str:
    """Each generation from Volta on that nvcc knows, and PTX for GPUs newer than all of them."""
    listed = subprocess.run([nvcc, "--list-gpu-arch"], capture_output=True, text=True).stdout
    generations: dict[int, int] = {}
    for number in sorted(map(int, re.findall(r"compute_(\d+)\b", listed))):
        if number >= OLDEST_ARCHITECTURE:
            generations.setdefault(number // 10, number)
    return "-real;".join(map(str, generations.values())) or str(OLDEST_ARCHITECTURE)


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [os.environ.get("CUDACXX"), *(f"{home}/bin/nvcc" for home in homes if home)]
    candidates += ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, (shutil.which(name) for name in candidates if name)), None)


def cuda_options() -> list[str]:
    wanted = os.environ.get("OGL_CUDA") or "auto"
    if wanted not in ("0", "1", "auto"):
        sys.exit(f"OGL_CUDA is {wanted!r}; set it to 0 (skip CUDA), 1 (require it) or auto.")
    if wanted == "0":
        return ["-DOGL_CUDA_ABSENT=it was built with OGL_CUDA=0"]
    options = [f"-DOGL_CUDA_REQUIRED={int(wanted == '1')}"]
    nvcc = find_nvcc()
    if nvcc is None:
        return [*options, "-DOGL_CUDA_ABSENT=nvcc was not found when it was built"]
    architectures = cuda_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    architectures = architectures or offered_architectures(nvcc)
    return [*options, f"-DOGL_NVCC={nvcc}", f"-DOGL_CUDA_ARCHITECTURES={architectures}"]


def configure(tree: Path) -> None:
    import pybind11

    options = [
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        *cuda_options(),
    ]
    if ninja := shutil.which("ninja"):
        options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    # CMake caches tool paths, and pip deletes its tools after each build. Keep the cache, and
    # with it the objects, only while everything that went into it is the same.
    stamp = tree / "options.txt"
    settings = repr([ROOT, options, *map(os.environ.get, ("CXX", "CXXFLAGS", "NVCC_CCBIN"))])
    if not stamp.exists() or stamp.read_text() != settings:
        stamp.unlink(missing_ok=True)
        options.append("--fresh")
    options.append(f"-DOGL_SOURCE_HASH={SOURCES['source_hash'](ROOT)}")
    subprocess.run(["cmake", "-S", str(ROOT), "-B", str(tree), *options], check=True)
    stamp.write_text(settings)


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if shutil.which("cmake") is None:
            sys.exit("cmake was not found; run `pip install cmake ninja pybind11` first.")
        tree = Path(self.build_temp).resolve()
        configure(tree)
        subprocess.run(["cmake", "--build", str(tree), "--parallel"], check=True)

        binary = Path(self.get_ext_fullpath(ext.name))
        record = binary.parent / "ogl_ext" / "kernels" / SOURCES["RECORD_NAME"]
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(SOURCES["source_hash"](ROOT))
        shutil.copy(tree / binary.name, binary)


if __name__ == "__main__":
    # The binary is a top-level module, so that the checkout's `ogl_ext/` cannot hide it.
    setup(ext_modules=[Extension("_ogl_native", [])], cmdclass={"build_ext": CMakeBuild})
