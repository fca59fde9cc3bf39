"""Muon (Jordan et al., 2024) for the convolutions of a stand-alone network.

docs/retraining.md says what it does and when the preset uses it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ogl_ext.methods.base import Method, MethodSetup
from ogl_ext.samplers import Path, Step
from ogl_ext.spaces import Network, Space

# Five rounds of this odd polynomial take singular values from (0.002, 1] to about 0.7 to 1.2.
_ROUNDS, _LINEAR, _CUBIC, _QUINTIC = 5, 3.4445, -4.775, 2.0315


def equalised(matrices: Tensor) -> Tensor:
    """Each matrix of a stack with its singular vectors kept, and its singular values close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return equalised(matrices.mT).mT  # for the smaller Gram matrix
    matrices = _unit(matrices)
    for _ in range(_ROUNDS):
        gram = matrices @ matrices.mT
        higher = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        matrices = torch.baddbmm(matrices, higher, matrices, beta=_LINEAR)
    return matrices


class Muon(Method):
    """Turns each convolution's weights by `speed` times the rate, and keeps their norm.

    The other weights train with the setup's optimizer. `torch.optim.Muon` does not serve, since it
    takes only 2-D weights and works in bfloat16.
    """

    def __init__(self, model: Network, space: Space, setup: MethodSetup, speed: float) -> None:
        super().__init__(model, space, setup)
        self._speed = speed
        by_shape: dict[torch.Size, list[nn.Parameter]] = defaultdict(list)
        for weight in model.parameters():
            # Weights that start at zero could never leave it with their norm kept.
            if weight.dim() == 4 and weight.requires_grad and weight.any():
                by_shape[weight.shape].append(weight)
        # Layers of one shape share each product, which spares most of the calls.
        self._groups = list(by_shape.values())
        self._momenta = [torch.zeros_like(_stacked(group)) for group in self._groups]
        self._gradients: list[Tensor] = []

    def before_update(self, path: Path, step: Step) -> None:
        """Takes the convolutions' gradients, so that the optimizer leaves those weights alone."""
        self._gradients = []
        for group in self._groups:
            gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in group]
            self._gradients.append(_stacked(gradients))
            for weight in group:
                weight.grad = None

    @torch.no_grad()
    def after_update(self, path: Path, step: Step) -> None:
        angle, decay = self._speed * self.optimizer.param_groups[0]["lr"], self.setup.momentum
        for group, momentum, new in zip(self._groups, self._momenta, self._gradients, strict=True):
            momentum.copy_(torch.where(step.skipped, momentum, new.add(momentum, alpha=decay)))
            direction = _unit(equalised(new.add(momentum, alpha=decay)))
            old = _stacked(group)
            turned = _unit(_unit(old) - angle * direction) * _norms(old)
            for weight, value in zip(group, torch.where(step.skipped, old, turned), strict=True):
                weight.copy_(value.view(weight.shape))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"momenta": self._momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for momentum, stored in zip(self._momenta, state["momenta"], strict=True):
            momentum.copy_(stored)


def _stacked(weights: list[Any]) -> Tensor:
    """One matrix a layer, with a row for each output channel."""
    return torch.stack([weight.detach().flatten(1) for weight in weights])


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(matrices, keepdim=True)


def _unit(matrices: Tensor) -> Tensor:
    return matrices / _norms(matrices).clamp_(min=1e-20)
