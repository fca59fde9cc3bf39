"""The weight plasticity loss (Benyahia et al., 2019)."""

from typing import Any

import torch
from torch import Tensor

from ogl_ext.errors import InputError
from ogl_ext.methods.base import Method, MethodSetup
from ogl_ext.samplers import Path, Step
from ogl_ext.spaces import Network, Space

NEW_SHARE = 0.9  # of the newest squared gradient in the Fisher estimate
MAX_NORM = 10.0  # of one tensor's Fisher estimate


class Wpl(Method):
    """Adds alpha/2 × ΣF(θ − θ*)², with θ* the weights that the previous architecture left.

    An architecture's first step starts at θ*, where the penalty has no gradient. So in a search,
    each sampled architecture is kept for `batches` steps.
    """

    def __init__(
        self,
        model: Network,
        space: Space,
        setup: MethodSetup,
        *,
        alpha: float = 60.0,
        batches: int = 7,
    ) -> None:
        super().__init__(model, space, setup)
        if alpha < 0 or batches < 1:
            raise InputError(
                "--method-options: wpl needs alpha of at least 0 and batches of at least 1,"
                f" not {alpha} and {batches}."
            )
        self._alpha, self._batches = alpha, batches
        weights = [weight for slot in self.protected_slots() for weight in slot]
        self.anchors: dict[Tensor, Tensor] = {w: w.detach().clone() for w in weights}
        self.fisher: dict[Tensor, Tensor] = {w: torch.zeros_like(w) for w in weights}
        self._held: Path | None = None

    def backward(self, path: Path, step: Step) -> Tensor:
        self._held = self._held or Path(path.architecture)
        loss = super().backward(self._held, step)
        for weight, anchor in self.anchors.items():
            if weight.grad is not None:
                drift = weight.detach() - anchor
                weight.grad.addcmul_(self.fisher[weight], drift, value=self._alpha)
        return loss

    def after_update(self, path: Path, step: Step) -> None:
        # A stage's last step stands for its end, since `end_stage` has no data to measure F on.
        turn = step.total if self.setup.staged else self._batches
        if self._held is not None and (step.index + 1) % turn == 0:
            self._consolidate(self._held, step)
            self._held = None

    def memory_bytes(self) -> int:
        return 2 * sum(anchor.nbytes for anchor in self.anchors.values())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "anchors": list(self.anchors.values()),
            "fisher": list(self.fisher.values()),
            "held": self._held and self.space.to_json(self._held.architecture),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, tensors in (("anchors", self.anchors), ("fisher", self.fisher)):
            for tensor, saved in zip(tensors.values(), state[name], strict=True):
                tensor.copy_(saved)
        self._held = None if state["held"] is None else Path(self.space.from_json(state["held"]))

    def _consolidate(self, path: Path, step: Step) -> None:
        """θ* ← θ and F ← clip(0.1F + 0.9g²), with g from one validation batch."""
        weights = [weight for weight in self.anchors if weight.grad is not None]
        if not weights:
            return
        loss = step.loss(path, step.valid_batch())
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        step.average_(gradients)
        for weight, gradient in zip(weights, gradients, strict=True):
            fisher = self.fisher[weight]
            estimate = fisher.lerp(gradient.square(), NEW_SHARE)
            norm = estimate.norm()
            estimate /= (norm / MAX_NORM).clamp(min=1)
            torch.where(step.skipped | ~norm.isfinite(), fisher, estimate, out=fisher)
            self.anchors[weight].copy_(weight.detach())
