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
sys.path.insert(0, str(ROOT))  # for tools that run this file from elsewhere

from build_support import cuda  # noqa: E402
from build_support.compilers import cxx_problem  # noqa: E402

SOURCES = runpy.run_path(str(ROOT / "ogl_ext" / "kernels" / "sources.py"))


def cuda_options(nvcc: cuda.Nvcc | cuda.Absent) -> list[str]:
    if isinstance(nvcc, cuda.Absent):
        # The reason may quote a tool, and passes through CMake and a shell into a C string.
        return ["-DOGL_CUDA_ABSENT=" + re.sub(r"[^-\w .,:'()/=*+]", " ", nvcc.reason, flags=re.A)]
    return [f"-DOGL_NVCC={nvcc.path}", f"-DOGL_CUDA_ARCHITECTURES={';'.join(nvcc.architectures)}"]


def configure(tree: Path, nvcc: cuda.Nvcc | cuda.Absent) -> None:
    import pybind11

    options = [
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        *cuda_options(nvcc),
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
        tree = Path(self.build_temp).resolve()
        binary = Path(self.get_ext_fullpath(ext.name))
        record = binary.parent / "ogl_ext" / "kernels" / SOURCES["RECORD_NAME"]
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(SOURCES["source_hash"](ROOT))
        note = (ROOT if self.editable_mode else binary.parent) / SOURCES["UNBUILT_NAME"]
        for earlier in (binary, note):
            earlier.unlink(missing_ok=True)

        nvcc = cuda.compiler(tree)
        if problem := cxx_problem():
            self.warn(f"No native kernels: {problem}.")
            note.write_text(problem, encoding="utf-8")
            ext.optional = True  # so that setuptools does not look for the binary
            return
        if shutil.which("cmake") is None:
            sys.exit("cmake was not found; run `pip install cmake ninja pybind11` first.")
        configure(tree, nvcc)
        subprocess.run(["cmake", "--build", str(tree), "--parallel"], check=True)
        shutil.copy(tree / binary.name, binary)


if __name__ == "__main__":
    # The binary is a top-level module, so that the checkout's `ogl_ext/` cannot hide it.
    setup(ext_modules=[Extension("_ogl_native", [])], cmdclass={"build_ext": CMakeBuild})
