"""Which generations of GPU to build for, in CMake's notation: `90-real`, or `90` with PTX."""

import re
import subprocess
import sys
from collections.abc import Container

_OLDEST = 70  # older GPUs cannot take 32 KB of kernel arguments
_NAMED = {
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0 8.6",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
}


def listed_architectures(torch_list: str) -> list[str]:
    """Translate TORCH_CUDA_ARCH_LIST."""
    for name, versions in _NAMED.items():
        torch_list = torch_list.replace(name, versions)
    architectures = []
    for entry in re.findall(r"[^\s;,]+", torch_list):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            sys.exit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write entries such as 8.6 or 9.0+PTX.")
        major, minor, with_ptx = match.groups()
        if int(major) >= _OLDEST // 10:
            architectures.append(f"{major}{minor}" + ("" if with_ptx else "-real"))
    return architectures


def offered_architectures(nvcc: str, without: Container[int] = ()) -> list[str]:
    """Each generation from Volta on that nvcc knows, and PTX for GPUs newer than all of them."""
    listed = subprocess.run([nvcc, "--list-gpu-arch"], capture_output=True, text=True).stdout
    generations: dict[int, int] = {}
    for number in sorted(map(int, re.findall(r"compute_(\d+)\b", listed))):
        if number >= _OLDEST and number not in without:
            generations.setdefault(number // 10, number)
    *older, newest = generations.values() or [_OLDEST]
    return [*(f"{number}-real" for number in older), str(newest)]
