"""States saved by release 0.1 load, and training goes on as it did there."""

import pytest
import torch
from torch.testing import assert_close

from ogl_ext import FilteredSGD, GradientSpace, OrthogonalSGD

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
each_backend = pytest.mark.parametrize("backend", ["auto", "torch"])


@each_backend
@pytest.mark.parametrize("commit", ["step", "manual"])
@pytest.mark.parametrize("kind", [OrthogonalSGD, FilteredSGD])
def test_an_optimizer_continues(stored, kind, commit, backend):
    saved = torch.load(stored / f"optimizers/{kind.__name__}-{commit}.pt", weights_only=True)
    optimizer = kind(saved["weights"], commit=commit, backend=backend)
    optimizer.load_state_dict(saved["state"])
    for step, gradients in enumerate(saved["gradients"]):
        if step == saved["commit_at"] and commit == "manual":
            optimizer.commit()
        for weight, gradient in zip(saved["weights"], gradients, strict=True):
            weight.grad = gradient
        optimizer.step()
    assert_close(saved["weights"], saved["final"], **TOLERANCE)


@each_backend
def test_a_gradient_space_continues(stored, backend):
    saved = torch.load(stored / "optimizers/GradientSpace.pt", weights_only=True)
    space = GradientSpace(saved["sizes"], saved["rank"], backend=backend)
    space.load_state_dict(saved["state"])
    space.update(saved["update"])
    space.project_(saved["vectors"])
    assert_close(saved["vectors"], saved["projected"], **TOLERANCE)
    assert_close([space.singular_values(slot) for slot in (0, 1)], saved["values"], **TOLERANCE)
