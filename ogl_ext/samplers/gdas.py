"""GDAS (Dong and Yang, 2019): paths drawn from learnt logits, by straight-through Gumbel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ogl_ext.errors import InputError
from ogl_ext.samplers.base import Sampler
from ogl_ext.samplers.step import Path, Step
from ogl_ext.spaces import Architecture, Limits, Space

# Noisy readings of the logits to try for each candidate, when the likeliest is over a limit.
ATTEMPTS = 20


def gumbel(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Finite standard Gumbel noise."""
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64)
    return -(-uniform.clamp_(min=torch.finfo(torch.float64).tiny).log()).log()


class GdasSampler(Sampler):
    """Each weight step is followed by a step of the logits, on a fresh path and validation batch.

    The logits stay on the CPU, since the host must know a path in order to launch it.
    """

    def __init__(
        self,
        space: Space,
        device: torch.device,
        *,
        lr: float = 3e-4,
        weight_decay: float = 1e-3,
        first_temperature: float = 10.0,
        last_temperature: float = 0.1,
    ) -> None:
        super().__init__(space, device)
        if min(first_temperature, last_temperature) <= 0 or min(lr, weight_decay) < 0:
            raise InputError(
                "--sampler-options: gdas needs temperatures above 0,"
                " and lr and weight_decay of at least 0."
            )
        self._temperatures = first_temperature, last_temperature
        self._counts = [len(options) for _, options in space.decisions]
        # One row per decision. Rows with fewer options are padded, and the padding is masked.
        self._padding = pad_sequence([torch.ones(n) for n in self._counts], batch_first=True) == 0
        self.logits = torch.zeros(self._padding.shape, dtype=torch.float64, requires_grad=True)
        self.temperature = first_temperature
        self._optimizer = torch.optim.Adam(
            [self.logits], lr=lr, betas=(0.5, 0.999), weight_decay=weight_decay
        )

    def sample(self, step: Step) -> Path:
        # A gate's value is 1 and the weights' step does not move the logits, so it needs no gates.
        return Path(self.space.decode(self._perturbed(step.generator).argmax(dim=1).tolist()))

    def after_update(self, step: Step) -> None:
        first, last = self._temperatures
        self.temperature = first + (last - first) * step.progress
        soft, choices = (self._perturbed(step.generator) / self.temperature).softmax(1).max(1)
        gates = torch.ones(len(choices), device=self.device, requires_grad=True)
        loss = step.loss(Path(self.space.decode(choices.tolist()), gates), step.valid_batch())
        (gradient,) = torch.autograd.grad(loss, gates, materialize_grads=True)
        # A non-finite loss on any process must stop the step on all of them.
        gradient = gradient.masked_fill(step.skipped | ~loss.isfinite(), torch.nan)
        step.average_([gradient])
        gradient = gradient.to(soft)
        if gradient.isfinite().all():
            self._optimizer.zero_grad()
            # Straight through: each gate's gradient goes to its option's soft probability.
            soft.backward(gradient)
            self._optimizer.step()

    def candidates(
        self, count: int, limits: Limits, generator: torch.Generator
    ) -> list[Architecture]:
        """The architecture that the logits give or, if it is over a limit, others near it."""
        limits.check()
        scores = self._log_probabilities().detach()
        if limits.allows(derived := self._derive(scores)):
            return [derived]
        spread = float(scores[~self._padding].std().clamp(min=1e-6))
        found: dict[Architecture, None] = {}
        # Growing noise visits the likelier architectures first.
        for scale in torch.logspace(-1, 1, ATTEMPTS * count).tolist():
            nearby = self._derive(scores + scale * spread * gumbel(scores.shape, generator))
            if limits.allows(nearby):
                found[nearby] = None
            if len(found) == count:
                break
        return list(found) or limits.sample(count, generator)

    def favourite(self) -> Architecture:
        return self._derive(self._log_probabilities().detach())

    def metrics(self) -> dict[str, float | Tensor]:
        entropy = torch.special.entr(self._log_probabilities().detach().exp()).sum(dim=1).mean()
        return {"temperature": self.temperature, "entropy": entropy}

    def state_dict(self) -> dict[str, Any]:
        return {"logits": self.logits.detach(), "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.logits.detach().copy_(state["logits"])
        self._optimizer.load_state_dict(state["optimizer"])

    def _log_probabilities(self) -> Tensor:
        return self.logits.masked_fill(self._padding, -torch.inf).log_softmax(dim=1)

    def _perturbed(self, generator: torch.Generator) -> Tensor:
        return self._log_probabilities() + gumbel(self.logits.shape, generator)

    def _derive(self, scores: Tensor) -> Architecture:
        return self.space.derive([row[:n] for row, n in zip(scores, self._counts, strict=True)])
