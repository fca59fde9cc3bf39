"""What the protecting optimizers share with each other, and with `torch.optim.SGD`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from ogl_ext.errors import InputError
from ogl_ext.kernels.twin import Member, Settings
from ogl_ext.optim.saved import FORMAT_VERSION, check_header


class ProtectingSGD(Optimizer):
    """SGD's settings, momentum and checks, around a step that a subclass plans and runs."""

    # GradScaler then sets `grad_scale` and `found_inf`, instead of reading a flag on the host.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float,
        weight_decay: float,
        nesterov: bool,
        commit: str,
    ) -> None:
        if commit not in ("step", "manual"):
            raise ValueError(f"commit must be 'step' or 'manual', not {commit!r}")
        self._commit = commit
        self._planned_for: tuple[Any, ...] | None = None
        super().__init__(params, Settings(lr, momentum, weight_decay, nesterov)._asdict())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        self._planned_for = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient; the others, and their state, do not move.

        Two optional attributes, as set by `torch.amp.GradScaler`, are read on the device:
        gradients are divided by `grad_scale`, and a non-zero `found_inf` skips the whole step.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._planned_for != self._signature() or not self._try_step():
            self._prepare()
            if not self._try_step():
                raise RuntimeError("a parameter or its gradient changed during the step")
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Torch's usual entries and `protection`, all of them tensors or JSON values."""
        self._prepare_if_changed()
        header = {"format_version": FORMAT_VERSION, "commit": self._commit}
        return super().state_dict() | {"protection": header | self._protection_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        protection = state_dict.get("protection", {})
        check_header(protection, type(self).__name__, commit=self._commit)
        self._prepare_if_changed()
        self._check_protection(protection)
        # JSON turns keys into text. Copies keep two optimizers from sharing a momentum buffer.
        state = {
            int(index): {key: value.clone() for key, value in entry.items()}
            for index, entry in state_dict["state"].items()
        }
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        for index, parameter in zip(saved, self._parameters(), strict=False):
            buffer = state.get(index, {}).get("momentum_buffer", parameter)
            if buffer.shape != parameter.shape:
                raise InputError(
                    f"The saved momentum of parameter {index} has shape {tuple(buffer.shape)}, "
                    f"but the parameter has {tuple(parameter.shape)}."
                )
        super().load_state_dict({"state": state, "param_groups": state_dict["param_groups"]})
        self._load_protection(protection)
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_commit": self._commit, "_planned_for": None}

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _signature(self) -> tuple[Any, ...]:
        groups = [(len(group["params"]), not group["momentum"]) for group in self.param_groups]
        return id(self.state), len(self.state), groups

    def _prepare_if_changed(self) -> None:
        if self._planned_for != self._signature():
            self._prepare()

    def _prepare(self) -> None:
        """Check the parameters, give each a momentum buffer of its own layout, and plan."""
        self._planned_for = None
        parameters = self._parameters()
        self._device = parameters[0].device if parameters else torch.device("cpu")
        members: dict[Tensor, Member] = {}
        for index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                _check_parameter(parameter, self._device)
                if parameter in members:
                    raise ValueError("a parameter is listed twice")
                members[parameter] = Member(parameter, self.state[parameter], index)
                _fit_momentum(members[parameter], wanted=bool(group["momentum"]))
        self._plan_step(members)
        self._planned_for = self._signature()

    def _try_step(self) -> bool:
        groups = [
            Settings(
                self._on_device(group["lr"]) if isinstance(group["lr"], Tensor) else group["lr"],
                group["momentum"],
                group["weight_decay"],
                group["nesterov"],
            )
            for group in self.param_groups
        ]
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        return self._run_step(
            groups,
            None if grad_scale is None else self._on_device(grad_scale),
            None if found_inf is None else self._on_device(found_inf),
        )

    def _on_device(self, value: Tensor | float) -> Tensor:
        scalar = torch.as_tensor(value, dtype=torch.float32, device=self._device)
        return scalar.reshape(()) if scalar.dim() else scalar

    def _plan_step(self, members: dict[Tensor, Member]) -> None:
        raise NotImplementedError

    def _run_step(
        self, groups: list[Settings], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> bool:
        """Returns False, having changed nothing, when the plan is stale."""
        raise NotImplementedError

    def _protection_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _check_protection(self, saved: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _load_protection(self, saved: Mapping[str, Any]) -> None:
        raise NotImplementedError


def _check_group(group: Mapping[str, Any]) -> None:
    for name in ("lr", "momentum", "weight_decay"):
        if not 0 <= group[name] < float("inf"):
            raise ValueError(f"{name} must be finite and not negative, but it is {group[name]}")
    if group["nesterov"] and not group["momentum"]:
        raise ValueError("nesterov needs a momentum above 0")
    for name in ("dampening", "maximize"):
        if group.get(name):
            raise ValueError(f"{name} is not supported")


def _check_parameter(parameter: Tensor, device: torch.device) -> None:
    if parameter.dtype != torch.float32:
        raise TypeError(
            f"parameters must be float32, not {parameter.dtype}; for lower precision use autocast"
        )
    if parameter.layout != torch.strided:
        raise ValueError(f"parameters must be dense, not {parameter.layout}")
    if parameter.device != device:
        raise ValueError(
            f"parameters are on {device} and {parameter.device}; use one optimizer per device"
        )


def _fit_momentum(member: Member, wanted: bool) -> None:
    parameter, buffer = member.parameter, member.state.get("momentum_buffer")
    if buffer is None:
        if wanted:
            member.state["momentum_buffer"] = torch.zeros_like(parameter)
    elif buffer.shape != parameter.shape:
        raise ValueError("a parameter has changed its size; create a new optimizer")
    elif any(
        mine != theirs
        for mine, theirs in (
            (buffer.device, parameter.device),
            (buffer.dtype, parameter.dtype),
            (buffer.stride(), parameter.stride()),
        )
    ):
        member.state["momentum_buffer"] = torch.empty_like(parameter).copy_(buffer)
