"""The update of a parameter under SGD and AdamW, before any projection: the twin of rules.h."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The keys of a parameter's state, which are those of torch's optimizers. All are tensors: the
# moments are laid out as the parameter is, and the count is a float32 scalar on its device.
MOMENTS = "momentum_buffer", "exp_avg", "exp_avg_sq"
COUNT = "step"
BUFFERS = *MOMENTS, COUNT


class Member(NamedTuple):
    """A parameter, its optimizer state and its group's index."""

    parameter: Tensor
    state: dict[str, Any]
    group: int


class SgdSettings(NamedTuple):
    """One parameter group's values for this step."""

    lr: float | Tensor
    momentum: float
    weight_decay: float
    nesterov: bool

    @property
    def buffers(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def update(
        self, member: Member, gradient: Tensor, skip: Tensor | None, sizes: Sequence[int] = ()
    ) -> Tensor:
        """Advance the momentum, and return what plain SGD would subtract from the weights."""
        direction = gradient
        if self.weight_decay:
            direction = direction.add(member.parameter, alpha=self.weight_decay)
        if self.momentum:
            buffer = member.state["momentum_buffer"]
            velocity = direction.add(buffer, alpha=self.momentum)
            _store(buffer, velocity, skip)
            direction = direction.add(velocity, alpha=self.momentum) if self.nesterov else velocity
        return direction * self.lr


class AdamWSettings(NamedTuple):
    """One parameter group's values for this step."""

    lr: float | Tensor
    betas: tuple[float, float]
    eps: float
    weight_decay: float

    @property
    def buffers(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq", COUNT

    def update(
        self, member: Member, gradient: Tensor, skip: Tensor | None, sizes: Sequence[int] = ()
    ) -> Tensor:
        """Advance the moments and the count, and return what plain AdamW would subtract.

        A member that joins tensors of these `sizes` has a count for each of them.
        """
        state, (beta1, beta2) = member.state, self.betas
        steps = state[COUNT] + 1
        mean = (state["exp_avg"] * beta1).add_(gradient, alpha=1 - beta1)
        square = (state["exp_avg_sq"] * beta2).addcmul_(gradient, gradient, value=1 - beta2)
        for key, value in ((COUNT, steps), ("exp_avg", mean), ("exp_avg_sq", square)):
            _store(state[key], value, skip)
        biases = torch.stack([_bias(beta1, steps), _bias(beta2, steps).sqrt_()])
        if len(sizes) > 1:  # `repeat_interleave` would need the sizes on the device
            columns = zip(biases.split(1, 1), sizes, strict=True)
            biases = torch.cat([column.expand(2, size) for column, size in columns], 1)
        divisor = square.sqrt_().div_(biases[1]).add_(self.eps)
        direction = mean.div_(biases[0]).div_(divisor)
        return direction.add_(member.parameter, alpha=self.weight_decay).mul_(self.lr)


Settings = SgdSettings | AdamWSettings


def _store(buffer: Tensor, value: Tensor, skip: Tensor | None) -> None:
    buffer.copy_(value if skip is None else torch.where(skip, buffer, value))


def _bias(beta: float, steps: Tensor) -> Tensor:
    """1 − beta ** steps, in a form that keeps its digits in float32."""
    return -torch.expm1(steps * (math.log(beta) if beta else -math.inf))
