"""Runs native plans on the real CUDA source, compiled for the CPU."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ogl_ext.kernels import native, plans, resolve_backend
from ogl_ext.kernels.sources import source_hash

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CAPSULE_NAME = b"ogl.make_executor"
FLAGS = ["-std=c++17", "-O2", "-march=native", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]


@functools.cache
def library():
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    own = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    name = hashlib.sha256(own + source_hash(ROOT).encode()).hexdigest()[:16]
    binary = ROOT / "build" / "emulator" / f"{name}.so"
    if not binary.exists():
        binary.parent.mkdir(parents=True, exist_ok=True)
        partial = binary.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "c++"), *FLAGS, "-shared", "-fPIC", "-fvisibility=hidden"]
        command += ["-I", HERE, "-I", ROOT / "csrc", HERE / "library.cpp", "-o", partial]
        subprocess.run(command, check=True)
        partial.replace(binary)
    loaded = ctypes.CDLL(str(binary))
    loaded.make_executor.restype = ctypes.c_void_p
    return loaded


@contextlib.contextmanager
def emulated():
    """Native plans made in here run the CUDA kernels, on CPU tensors."""
    resolve_backend("native", "cpu")  # its self-test is for the CPU kernels
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )
    new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
    capsule = new_capsule(library().make_executor(), CAPSULE_NAME, None)
    module = SimpleNamespace(
        same_objects=native().same_objects,
        **{
            name: functools.partial(getattr(native(), name), executor=capsule)
            for name in ("SpacePlan", "StepPlan")
        },
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "native", lambda: module)
        yield library()
