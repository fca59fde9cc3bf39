"""What the training loop asks of a method against forgetting. The base class protects nothing."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ogl_ext.errors import InputError
from ogl_ext.optim import OrthogonalAdamW, OrthogonalSGD
from ogl_ext.samplers import Path, Step
from ogl_ext.spaces import Network, Space

OPTIMIZERS = "sgd", "adamw"
_BETA2 = 0.999


@dataclass(frozen=True)
class MethodSetup:
    """The settings that all methods share. The loop sets the learning rate."""

    momentum: float = 0.9
    weight_decay: float = 3e-4
    nesterov: bool = False
    rank: int = 4
    backend: str = "auto"
    # One architecture trains for a whole stage: what was learnt takes effect at `end_stage`.
    staged: bool = False
    # Also protect the stem, the classifier and the other layers that every architecture uses.
    all_layers: bool = False
    # With "adamw", `momentum` is the first beta, and `nesterov` has no effect.
    optimizer: str = "sgd"
    spare: int | None = None  # directions that are tracked beyond `rank`

    def __post_init__(self) -> None:
        if self.optimizer not in OPTIMIZERS:
            raise InputError(f"optimizer is {self.optimizer!r}; choose {' or '.join(OPTIMIZERS)}.")

    def require_sgd(self, method: str, reason: str) -> None:
        if self.optimizer != "sgd":
            raise InputError(
                f"The method {method} cannot train with {self.optimizer}: {reason}. "
                "Use the optimizer sgd, or the method ogl."
            )


class Method:
    """Owns the optimizer. A step calls `backward`, `before_update`, and then `after_update`.

    A subclass's keyword-only arguments, which need defaults, are its `--method-options`.
    When `step.skipped` is true, a subclass must leave its own state unchanged.
    """

    def __init__(self, model: Network, space: Space, setup: MethodSetup) -> None:
        self.model = model
        self.space = space
        self.setup = setup
        options = {"lr": 0.0, "weight_decay": setup.weight_decay, "backend": setup.backend}
        self.optimizer = _new_optimizer(model, setup, options | self.optimizer_options())

    def optimizer_options(self) -> dict[str, Any]:
        """Further arguments for the optimizer."""
        return {"rank": 0}

    def protected_slots(self) -> list[list[nn.Parameter]]:
        """The weights of each candidate operation and, with `all_layers`, of each other layer."""
        slots = self.model.slots()
        if self.setup.all_layers:
            taken = {id(weight) for slot in slots for weight in slot}
            for layer in self.model.modules():
                own = [w for w in layer.parameters(recurse=False) if id(w) not in taken]
                taken.update(map(id, own))
                slots += [own] if own else []
        return slots

    def backward(self, path: Path, step: Step) -> Tensor:
        """Leave gradients on the weights, and return the loss to report."""
        loss = step.loss(path, step.batch)
        loss.backward()
        return loss

    def before_update(self, path: Path, step: Step) -> None:
        """Change the gradients, which are now averaged over the processes but not yet clipped."""

    def after_update(self, path: Path, step: Step) -> None:
        """Learn from the step. Gradients left on the weights are discarded."""

    def end_stage(self) -> None:
        """With `staged`: the current architecture's training is over."""

    def memory_bytes(self) -> int:
        """The fixed memory that the method keeps, besides weights and momentum."""
        return 0

    def metrics(self) -> dict[str, float | Tensor]:
        """Values for the log. They are asked for only at logged steps."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain Python values."""
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`, whose tensors arrive on the CPU."""
        self.optimizer.load_state_dict(state["optimizer"])


def _new_optimizer(
    model: Network, setup: MethodSetup, options: dict[str, Any]
) -> OrthogonalSGD | OrthogonalAdamW:
    weights = model.parameters()
    if setup.optimizer == "adamw":
        return OrthogonalAdamW(weights, betas=(setup.momentum, _BETA2), **options)
    return OrthogonalSGD(weights, momentum=setup.momentum, nesterov=setup.nesterov, **options)
