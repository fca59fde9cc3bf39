"""ONNX Runtime on the CPU. It is an optional package, so it is imported at first use."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ogl_ext.errors import InputError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_FATAL_ONLY = 4  # its errors also arrive as exceptions, and its warnings are about its internals


def missing_packages(*names: str) -> list[str]:
    """Those that are not installed, of `names` or else of all that an export needs."""
    return [name for name in names or ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]


def require_packages(purpose: str, *names: str) -> None:
    if missing := missing_packages(*names):
        raise InputError(f"{purpose} needs more packages. Run: pip install {' '.join(missing)}")


def open_session(model: Path | bytes, threads: int) -> InferenceSession:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
