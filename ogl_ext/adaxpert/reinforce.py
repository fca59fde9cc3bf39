"""Training the controller by REINFORCE, with an entropy bonus."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ogl_ext.adaxpert.controller import Proposals
from ogl_ext.adaxpert.settings import AdaptSettings
from ogl_ext.spaces import Architecture
from ogl_ext.training import seeded_generator

_BASELINE_MEMORY = 0.8


class Reinforce:
    """A step depends only on the seed, its index, the rewards and `state_dict`."""

    def __init__(
        self,
        controller: torch.nn.Module,
        previous: Architecture,
        distance: float,
        options: AdaptSettings,
        seed: int,
    ) -> None:
        self.controller = controller
        self.index = 0
        self._conditions = previous, distance
        self._options = options
        self._seed = seed
        self._baseline: float | None = None
        self._optimizer = torch.optim.Adam(
            controller.parameters(),
            lr=options.controller_lr,
            betas=(0.5, 0.999),
            weight_decay=options.controller_weight_decay,
        )

    def step(self, reward: Callable[[list[Architecture]], Sequence[float]]) -> dict[str, float]:
        """Draw a batch of architectures and learn from their rewards. Returns values to log."""
        drawn = self._draw(self._options.controller_batch, self.index)
        rewards = torch.tensor(reward(drawn.architectures))
        mean = float(rewards.mean())
        baseline = mean if self._baseline is None else self._baseline
        gain = (rewards - baseline) * drawn.log_probability + self._options.entropy * drawn.entropy
        self._optimizer.zero_grad()
        (-gain.mean()).backward()
        self._optimizer.step()
        self._baseline = _BASELINE_MEMORY * baseline + (1 - _BASELINE_MEMORY) * mean
        self.index += 1
        return {"reward": mean, "entropy": float(drawn.entropy.detach().mean())}

    @torch.no_grad()
    def proposals(self, count: int) -> list[Architecture]:
        """The policy's likeliest architecture, and then `count - 1` draws."""
        likeliest = self.controller(*self._conditions).architectures
        return likeliest + self._draw(count, "proposals").architectures[1:]

    def state_dict(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "baseline": self._baseline,
            "controller": self.controller.state_dict(),
            "optimizer": self._optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.index, self._baseline = state["index"], state["baseline"]
        self.controller.load_state_dict(state["controller"])
        self._optimizer.load_state_dict(state["optimizer"])

    def _draw(self, count: int, label: int | str) -> Proposals:
        return self.controller(*self._conditions, count, seeded_generator(self._seed, label))
