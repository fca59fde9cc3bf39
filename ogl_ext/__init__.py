"""One-shot architecture search with orthogonal gradient learning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ogl_ext.deploy import evaluate_model as evaluate_model
    from ogl_ext.deploy.model_file import load_model as load_model
    from ogl_ext.optim import FilteredSGD as FilteredSGD
    from ogl_ext.optim import GradientSpace as GradientSpace
    from ogl_ext.optim import OrthogonalAdamW as OrthogonalAdamW
    from ogl_ext.optim import OrthogonalSGD as OrthogonalSGD
    from ogl_ext.workflows.adapt import run_adapt as run_adapt
    from ogl_ext.workflows.retrain import run_retrain as run_retrain
    from ogl_ext.workflows.search import run_search as run_search

__version__ = "0.1.0"

# Imported at first use, so that `ogl --help` does not wait for torch.
_HOMES = {
    **dict.fromkeys(["FilteredSGD", "GradientSpace", "OrthogonalAdamW", "OrthogonalSGD"], "optim"),
    "evaluate_model": "deploy",
    "load_model": "deploy.model_file",
    "run_adapt": "workflows.adapt",
    "run_retrain": "workflows.retrain",
    "run_search": "workflows.search",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
