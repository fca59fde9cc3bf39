"""What SGD and AdamW each ask of a parameter group, and which state they keep for it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ogl_ext.errors import InputError
from ogl_ext.kernels.rules import COUNT, MOMENTS, AdamWSettings, Member, Settings, SgdSettings

Group = Mapping[str, Any]


class Rule(ABC):
    """How gradients become an update. The arithmetic is in `ogl_ext.kernels`."""

    name: str  # as the kernels know it
    _keys: tuple[str, ...]
    _not_negative: tuple[str, ...]
    _unsupported: tuple[str, ...]

    @abstractmethod
    def settings(self, group: Group, lr: float | Tensor) -> Settings:
        """The group's values for this step."""

    @abstractmethod
    def buffers(self, group: Group) -> tuple[str, ...]:
        """The keys that the state of each of the group's parameters needs."""

    def check(self, group: Group) -> None:
        for name in self._not_negative:
            if not 0 <= group[name] < math.inf:
                raise ValueError(f"{name} must be finite and not negative, but it is {group[name]}")
        self._check_supported(group)

    def check_saved(self, group: Group, what: str) -> None:
        for name in self._keys:
            if name not in group:
                raise InputError(
                    f"The saved optimizer has no {name}, which {what} needs. "
                    "Create an optimizer of the same class as the one that was saved."
                )
        self._check_supported(group)

    def fit_state(self, member: Member, group: Group) -> None:
        """Give a parameter the buffers that it lacks, and all of them its device and layout."""
        parameter, state, wanted = member.parameter, member.state, self.buffers(group)
        for key in MOMENTS:
            buffer = state.get(key)
            if buffer is None:
                if key in wanted:
                    state[key] = torch.zeros_like(parameter)
            elif _placement(buffer) != _placement(parameter):
                state[key] = torch.empty_like(parameter).copy_(buffer)
        if COUNT in wanted:
            count = state.get(COUNT, 0)
            scalar = parameter.device, parameter.dtype, ()
            if not isinstance(count, Tensor) or _placement(count) != scalar:
                state[COUNT] = parameter.new_full((), float(count))

    def _check_supported(self, group: Group) -> None:
        for name in self._unsupported:
            if group.get(name):
                raise ValueError(f"{name} is not supported")


class Sgd(Rule):
    name = "sgd"
    _keys = SgdSettings._fields
    _not_negative = "lr", "momentum", "weight_decay"
    _unsupported = "dampening", "maximize"

    def settings(self, group: Group, lr: float | Tensor) -> Settings:
        return SgdSettings(lr, group["momentum"], group["weight_decay"], group["nesterov"])

    def buffers(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def check(self, group: Group) -> None:
        super().check(group)
        if group["nesterov"] and not group["momentum"]:
            raise ValueError("nesterov needs a momentum above 0")


class AdamW(Rule):
    name = "adamw"
    _keys = AdamWSettings._fields
    _not_negative = "lr", "eps", "weight_decay"
    _unsupported = "amsgrad", "maximize"

    def settings(self, group: Group, lr: float | Tensor) -> Settings:
        # Schedulers change the betas, and one of 1 would turn every weight into NaN.
        return AdamWSettings(lr, _checked_betas(group), group["eps"], group["weight_decay"])

    def buffers(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq", COUNT

    def check(self, group: Group) -> None:
        super().check(group)
        _checked_betas(group)


def _checked_betas(group: Group) -> tuple[float, float]:
    try:
        first, second = map(float, group["betas"])
    except TypeError, ValueError:
        first = second = math.nan
    if not (0 <= first < 1 and 0 <= second < 1):
        raise ValueError(f"betas must be two numbers from 0 to below 1, not {group['betas']!r}")
    return first, second


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.stride()
