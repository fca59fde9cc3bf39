"""One-shot architecture search with orthogonal gradient learning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ogl_ext.adaxpert.adapt import run_adapt
    from ogl_ext.optim import FilteredSGD, GradientSpace, OrthogonalSGD
    from ogl_ext.workflows.model_file import load_model
    from ogl_ext.workflows.retrain import run_retrain
    from ogl_ext.workflows.search import run_search

__version__ = "0.1.0"
__all__ = [
    "FilteredSGD",
    "GradientSpace",
    "OrthogonalSGD",
    "load_model",
    "run_adapt",
    "run_retrain",
    "run_search",
]

# Imported at first use, so that `ogl --help` does not wait for torch.
_HOMES = {
    "FilteredSGD": "ogl_ext.optim",
    "GradientSpace": "ogl_ext.optim",
    "OrthogonalSGD": "ogl_ext.optim",
    "load_model": "ogl_ext.workflows.model_file",
    "run_adapt": "ogl_ext.adaxpert.adapt",
    "run_retrain": "ogl_ext.workflows.retrain",
    "run_search": "ogl_ext.workflows.search",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
