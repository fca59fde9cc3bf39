"""Which back end runs on a device, and why."""

import functools
import warnings
from typing import Any

import torch

from ogl_ext.errors import InputError
from ogl_ext.kernels import loader
from ogl_ext.kernels.self_test import self_test_problem

BACKENDS = ("auto", "native", "torch")
_warned: set[str] = set()


def indexed_device(device: torch.device | str) -> torch.device:
    """`device` as its tensors report it: `cuda` becomes `cuda:0`, say."""
    return torch.empty(0, device=device).device


@functools.cache
def native_problem(device: torch.device) -> str | None:
    """Why the native kernels cannot run on `device`, or None if they can."""
    module, problem = loader.load()
    if module is None:
        return problem
    if device.type not in ("cpu", "cuda"):
        return f"there are no native kernels for {device.type} devices"
    if device.type == "cuda" and module.cuda_absent:
        remedy = "install it again with OGL_CUDA=1"
        return f"the extension has no CUDA kernels: {module.cuda_absent}; {remedy}"
    return self_test_problem(device)


def resolve_backend(backend: str, device: torch.device | str) -> str:
    """Turn `auto`, `native` or `torch` into the back end that runs: `cpu`, `cuda` or `torch`."""
    if backend not in BACKENDS:
        raise InputError(f"backend is {backend!r}; choose one of {', '.join(BACKENDS)}.")
    if backend == "torch":
        return "torch"
    device = indexed_device(device)
    problem = native_problem(device)
    if problem is None:
        return device.type
    if backend == "native":
        raise InputError(f"--backend native is unavailable: {problem}. Or use --backend auto.")
    if problem not in _warned:
        _warned.add(problem)
        warnings.warn(f"Using plain torch, which is slower: {problem}.", RuntimeWarning, 2)
    return "torch"


def backend_info(device: torch.device | str) -> dict[str, Any]:
    """What was built, and what `auto` uses on `device` and why, as JSON values."""
    device = indexed_device(device)
    module, load_problem = loader.load()
    problem = native_problem(device)
    built = [] if module is None else ["cpu"] if module.cuda_absent else ["cpu", "cuda"]
    return {
        "backend": "torch" if problem else device.type,
        "reason": problem or f"the native kernels passed their self-test on {device}",
        "built": built,
        "cuda_absent": load_problem if module is None else module.cuda_absent or None,
        "instruction_set": module and module.current_isa(),
        "binary": module and module.__file__,
    }
