"""What the protecting optimizers share with each other, and with torch's own."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from ogl_ext.kernels.plans import StepPlan
from ogl_ext.kernels.rules import MOMENTS, Member, Settings
from ogl_ext.optim import saved_state
from ogl_ext.optim.rules import Rule
from ogl_ext.optim.saved_state import Protections
from ogl_ext.optim.watching import wrapped_when_watched

RESIZED = "a parameter has changed its size; put a new nn.Parameter in its place in the group"


class ProtectingOptimizer(Optimizer):
    """A rule's settings, state and checks, around a step that a subclass plans.

    It does not claim `_step_supports_amp_scaling`. Lightning refuses to clip the gradients of such
    an optimizer, and Accelerate cannot tell that it skipped a step.
    """

    _RULE: Rule
    _PICKLED: tuple[str, ...]  # the attributes of a subclass that copies and pickles keep

    def __init__(self, params: ParamsT, defaults: Settings, commit: str) -> None:
        if commit not in ("step", "manual"):
            raise ValueError(f"commit must be 'step' or 'manual', not {commit!r}")
        self._commit = commit
        self._planned_for: tuple[Any, ...] | None = None
        self._planned_parameters: list[Tensor] = []
        super().__init__(params, defaults._asdict())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._RULE.check(self.defaults | param_group)
        super().add_param_group(param_group)
        try:
            added, parameters = self.param_groups[-1]["params"], self._parameters()
            # Those on the CPU may yet be moved, with their model, before the next step.
            moved = [p for p in added if not p.is_cpu]
            _check_parameters(added)
            _check_devices([*parameters[:1], *moved])
        except TypeError, ValueError:
            self.param_groups.pop()
            raise

    @wrapped_when_watched
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient; the others, and their state, do not move.

        Two optional attributes, named as in torch's fused optimizers, are read on the device:
        gradients are divided by `grad_scale`, and a non-zero `found_inf` skips the whole step.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not self._is_planned() or not self._try_step():
            self._prepare()
            if not self._try_step():
                raise RuntimeError("a parameter or its gradient changed during the step")
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Torch's usual entries, with the bases or filters: all of them tensors or JSON values."""
        self._prepare_if_changed()
        usual = super().state_dict()
        return saved_state.packed(usual, self._parameters(), self._protections(), self._commit)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._prepare_if_changed()
        name, parameters = type(self).__name__, self._parameters()
        for group in state_dict["param_groups"]:
            self._RULE.check_saved(group, name)
        if saved_state.version_of(state_dict, name, self._commit) == 1:
            protections = self._protections_of_format_1(state_dict[saved_state.KEY])
        else:
            owners = list(self._protections())
            protections = saved_state.protections_in(
                state_dict, parameters, owners, name, self._commit
            )
        self._check_protections(protections)
        super().load_state_dict(saved_state.usual_part(state_dict, parameters))
        self._load_protections(protections)
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_commit", *self._PICKLED)}
        return super().__getstate__() | own | {"_planned_for": None}

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _signature(self) -> tuple[Any, ...]:
        groups = [(len(group["params"]), self._RULE.buffers(group)) for group in self.param_groups]
        return id(self.state), len(self.state), groups

    def _is_planned(self) -> bool:
        """Whether the groups still hold the very tensors that the plan was made for."""
        return self._planned_for == self._signature() and self._plan.same_objects(
            [group["params"] for group in self.param_groups], self._planned_parameters
        )

    def _prepare_if_changed(self) -> None:
        if not self._is_planned():
            self._prepare()

    def _prepare(self) -> None:
        """Check the parameters, give each a state of its own layout, and plan."""
        self._planned_for = None
        parameters = self._parameters()
        self._check(parameters)  # before anything changes, so that a refused edit can be undone
        self._device = parameters[0].device if parameters else torch.device("cpu")
        members: dict[Tensor, Member] = {}
        for index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                members[parameter] = Member(parameter, self.state[parameter], index)
                self._RULE.fit_state(members[parameter], group)
        self._plan = self._plan_step(members)
        removed = [key for key in self.state if isinstance(key, Tensor) and key not in members]
        for parameter in removed:
            del self.state[parameter]
        if self._protections():
            # Torch rebuilds a flattened state only for the keys that the live optimizer has.
            for member in members.values():
                member.state.setdefault(saved_state.KEY, None)
        self._planned_for, self._planned_parameters = self._signature(), parameters

    def _check(self, parameters: list[Tensor]) -> None:
        _check_parameters(parameters)
        _check_devices(parameters)
        for parameter in parameters:
            for buffer in map(self.state.get(parameter, {}).get, MOMENTS):
                if buffer is not None and buffer.shape != parameter.shape:
                    raise ValueError(RESIZED)
        self._check_sizes(set(parameters))

    def _try_step(self) -> bool:
        """Returns False, having changed nothing, when the plan is stale."""
        groups = [
            self._RULE.settings(group, self._rate(group["lr"])) for group in self.param_groups
        ]
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        return self._plan.step(
            groups,
            None if grad_scale is None else self._on_device(grad_scale),
            None if found_inf is None else self._on_device(found_inf),
        )

    def _rate(self, lr: Tensor | float) -> Tensor | float:
        return self._on_device(lr) if isinstance(lr, Tensor) else lr

    def _on_device(self, value: Tensor | float) -> Tensor:
        scalar = torch.as_tensor(value, dtype=torch.float32, device=self._device)
        return scalar.reshape(()) if scalar.dim() else scalar

    def _check_sizes(self, parameters: set[Tensor]) -> None:
        """Refuse any of `parameters` that no longer fits what was learned about it."""
        raise NotImplementedError

    def _plan_step(self, members: dict[Tensor, Member]) -> StepPlan:
        raise NotImplementedError

    def _protections(self) -> Protections:
        """The bases or filters. The next three methods deal in their states, in this order."""
        raise NotImplementedError

    def _protections_of_format_1(self, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _check_protections(self, saved: list[dict[str, Any]]) -> None:
        raise NotImplementedError

    def _load_protections(self, saved: list[dict[str, Any]]) -> None:
        raise NotImplementedError


def _check_parameters(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if not isinstance(parameter, Tensor):
            raise TypeError(f"parameters must be tensors, not {type(parameter).__name__}")
        if parameter.dtype != torch.float32:
            raise TypeError(
                f"parameters must be float32, not {parameter.dtype}; "
                "for lower precision use autocast"
            )
        if parameter.layout != torch.strided:
            raise ValueError(f"parameters must be dense, not {parameter.layout}")
    if len(set(parameters)) < len(parameters):
        raise ValueError("a parameter is listed twice")


def _check_devices(parameters: list[Tensor]) -> None:
    devices = list(dict.fromkeys(parameter.device for parameter in parameters))
    if len(devices) > 1:
        raise ValueError(
            f"parameters are on {devices[0]} and {devices[1]}; use one optimizer per device"
        )
