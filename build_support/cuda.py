"""Decides what compiles the CUDA kernels: a toolkit, NVIDIA's PyPI packages, or nothing."""

import ctypes
import os
import sys
from pathlib import Path
from typing import NamedTuple

from build_support import compilers, fetching, nvidia_packages
from build_support.architectures import listed_architectures, offered_architectures

DRIVER_LIBRARY = "libcuda.so.1"
# The installer asks for requirements in one process and builds in another.
FETCH_FAILURE = Path(__file__).resolve().parents[1] / "build" / "fetch-failure.txt"
_OLDEST_CUDA = (12, 1)  # the first with 32 KB of kernel arguments


class Nvcc(NamedTuple):
    path: str
    architectures: list[str]


class Packages(NamedTuple):
    major: int
    instead_of_toolkit: list[str]  # what is wrong with the toolkit, if it was considered


class Absent(NamedTuple):
    reason: str


def build_requirements() -> list[str]:
    """NVIDIA's packages, if the build will use them."""
    FETCH_FAILURE.unlink(missing_ok=True)
    choice = _choose()
    if not isinstance(choice, Packages):
        return []
    requirements = nvidia_packages.requirements(choice.major)
    if not _is_required() and (failure := fetching.download_failure(requirements)):
        FETCH_FAILURE.parent.mkdir(exist_ok=True)
        FETCH_FAILURE.write_text(failure)
        return []
    return requirements


def compiler(work: Path) -> Nvcc | Absent:
    """An nvcc that works, or why there is none. It exits instead if OGL_CUDA requires one."""
    choice = _choose()
    return _from_packages(choice, work) if isinstance(choice, Packages) else choice


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None without a driver. It starts no GPU."""
    if given := os.environ.get("OGL_CUDA_DRIVER"):
        if given not in ("12", "13"):
            sys.exit(f"OGL_CUDA_DRIVER is {given!r}; set it to 12 or 13, a version of CUDA.")
        return max((int(given), 0), _OLDEST_CUDA)
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError, AttributeError:
        return None
    if status != 0 or version.value == 0:  # a toolkit's stub of the library
        return None
    return version.value // 1000, version.value % 1000 // 10


def _setting() -> str:
    setting = os.environ.get("OGL_CUDA") or "auto"
    if setting not in ("0", "1", "pip", "auto"):
        sys.exit(
            f"OGL_CUDA is {setting!r}; set it to 0 (skip CUDA), 1 (require it), "
            "pip (require it, from NVIDIA's PyPI packages) or auto."
        )
    return setting


def _is_required() -> bool:
    return _setting() in ("1", "pip")


def _give_up(*problems: str) -> Absent:
    if _is_required():
        sys.exit(f"OGL_CUDA={_setting()}, but {', and '.join(problems)}.")
    return Absent(f"when it was built, {', and '.join(problems)}")


def _listed() -> list[str]:
    return listed_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))


def _choose() -> Nvcc | Packages | Absent:
    if _setting() == "0":
        return Absent("it was built with OGL_CUDA=0")
    if problem := compilers.cxx_problem():
        return _give_up(problem)
    driver = driver_version()
    if driver and driver < _OLDEST_CUDA:
        return _give_up(f"the driver's CUDA {driver[0]}.{driver[1]} was older than 12.1")

    problems = []
    if _setting() != "pip":
        nvcc = compilers.find_nvcc()
        problem = _toolkit_problem(nvcc, driver) if nvcc else "nvcc was not found"
        if nvcc and not problem:
            return Nvcc(nvcc, _listed() or offered_architectures(nvcc))
        problems = [str(problem)]
    if driver is None and not _is_required():
        return _give_up(*problems, "there was no NVIDIA driver")
    if sys.platform != "linux":
        return _give_up(*problems, "the build can use NVIDIA's packages only on Linux")
    newest = nvidia_packages.NEWEST_MAJOR
    return Packages(min(driver[0], newest) if driver else newest, problems)


def _toolkit_problem(nvcc: str, driver: tuple[int, int] | None) -> str | None:
    version = compilers.nvcc_version(nvcc)
    if version and version < _OLDEST_CUDA:
        return "nvcc was older than 12.1"
    if version and driver and version[0] > driver[0]:
        return f"nvcc {version[0]} was too new for the driver's CUDA {driver[0]}"
    failure = compilers.nvcc_failure(nvcc, _listed())
    return failure and f"nvcc did not work ({failure})"


def _from_packages(packages: Packages, work: Path) -> Nvcc | Absent:
    def give_up(problem: str) -> Absent:
        return _give_up(*packages.instead_of_toolkit, f"NVIDIA's packages {problem}")

    if FETCH_FAILURE.exists():
        failure = FETCH_FAILURE.read_text()
        FETCH_FAILURE.unlink()
        return give_up(f"could not be fetched ({failure})")
    if missing := nvidia_packages.missing(packages.major):  # a build without isolation
        return give_up(f"were not installed ({' '.join(missing)})")
    try:
        nvcc = nvidia_packages.assemble(packages.major, work / f"cuda-{packages.major}")
    except OSError as error:
        return give_up(f"did not work ({error})")
    if problem := compilers.nvcc_failure(nvcc, _listed()):
        return give_up(f"did not work ({problem})")
    unknown = nvidia_packages.UNKNOWN_ARCHITECTURES[packages.major]
    return Nvcc(nvcc, _listed() or offered_architectures(nvcc, unknown))
