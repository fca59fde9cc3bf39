"""Torch's hooks and profiler label around `step()`, paid for only when someone uses them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)


def wrapped_when_watched[Step: Callable[..., Any]](step: Step) -> Step:
    """Torch always wraps `step()`, which costs a tenth of a fused step on one path."""
    watched = Optimizer.profile_hook_step(step)

    @wraps(step)
    def either(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        )
        return (watched if is_watched else step)(self, *args, **kwargs)

    either.hooked = True  # type: ignore[attr-defined]  # so that torch adds no wrapper of its own
    return cast(Step, either)
