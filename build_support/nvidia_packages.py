"""Makes a CUDA toolkit of NVIDIA's PyPI packages.

Only the packages of CUDA 13 hold nvcc. Those of CUDA 12 hold the headers, the runtime and the
assembler, ptxas, which are the parts that must suit the driver. So for a CUDA 12 driver, nvcc 13
translates the source to PTX, and CUDA 12 does the rest.
"""

import shlex
import shutil
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import NamedTuple


class Package(NamedTuple):
    name: str
    release: str
    folder: str  # where it puts its part of the toolkit


_NVCC = [Package(name, "13.0", "nvidia/cu13") for name in ("nvidia-cuda-nvcc", "nvidia-nvvm")]
_NVCC_NEEDS = [Package(f"nvidia-cuda-{part}", "13.0", "nvidia/cu13") for part in ("crt", "runtime")]
_PACKAGES = {
    12: [
        *_NVCC,
        Package("nvidia-cuda-nvcc-cu12", "12.9", "nvidia/cuda_nvcc"),
        Package("nvidia-cuda-runtime-cu12", "12.9", "nvidia/cuda_runtime"),
        Package("nvidia-cuda-cccl-cu12", "12.9", "nvidia/cuda_cccl"),
    ],
    13: [*_NVCC, *_NVCC_NEEDS, Package("nvidia-cuda-cccl", "13.0", "nvidia/cu13")],
}
NEWEST_MAJOR = max(_PACKAGES)
# Architectures that nvcc offers, and that the assembler of this major version does not know.
UNKNOWN_ARCHITECTURES = {12: (88, 110), 13: ()}


def requirements(major: int) -> list[str]:
    # nvcc's package depends on any release of the two that it needs, so they are always pinned.
    packages = dict.fromkeys([*_PACKAGES[major], *_NVCC_NEEDS])
    return [f"{package.name}=={package.release}.*" for package in packages]


def missing(major: int) -> list[str]:
    """The requirements of the toolkit that are not installed."""
    return [f"{p.name}=={p.release}.*" for p in _PACKAGES[major] if not _installed(p)]


def _installed(package: Package) -> Distribution | None:
    # While pip builds, a search for any name first finds this checkout's own metadata.
    for found in distributions(name=package.name):
        if found.name.replace("_", "-") == package.name:
            return found if found.version.startswith(f"{package.release}.") else None
    return None


def assemble(major: int, toolkit: Path) -> str:
    """Link the installed packages into the layout that nvcc and CMake expect. Returns nvcc."""
    shutil.rmtree(toolkit, ignore_errors=True)
    for package in _PACKAGES[major]:
        installed = _installed(package)
        for file in (installed and installed.files) or []:
            if not file.is_relative_to(package.folder):
                continue
            link = toolkit / file.relative_to(package.folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)  # a later package replaces an earlier one's file
            link.symlink_to(Path(file.locate()).absolute())
    (toolkit / "lib64").symlink_to("lib")
    if major == 12:
        _adapt_to_cuda_12(toolkit)
    return str(toolkit / "bin" / "nvcc")


def _adapt_to_cuda_12(toolkit: Path) -> None:
    # ptxas 12.9 reads PTX up to 8.8. It still refuses any instruction that is newer than that.
    relabel = """for file; do
  case $file in *.ptx) sed -i 's/^\\.version .*/.version 8.8/' "$file" ;; esac
done"""
    _wrap(toolkit / "bin" / "ptxas", before=relabel)
    # CUDA 13 compresses in a way that drivers before 12.4 cannot read.
    _wrap(toolkit / "bin" / "fatbinary", option="-compress=false")
    # nvcc 13 also tells this macro whether it launches a tile kernel. We have none.
    header = toolkit / "include" / "crt" / "host_runtime.h"
    old, new = "#define __cudaLaunch(fun)", "#define __cudaLaunch(fun, ...)"
    _replace_link(header, header.read_text().replace(old, new))


def _wrap(program: Path, before: str = "", option: str = "") -> None:
    real = shlex.quote(str(program.resolve()))
    _replace_link(program, f'#!/bin/sh\n{before}\nexec {real} "$@" {option}\n')
    program.chmod(0o755)


def _replace_link(link: Path, text: str) -> None:
    link.unlink()  # or the text would go into the installed package
    link.write_text(text)
