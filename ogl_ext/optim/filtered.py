"""SGD that damps each layer's update along the input directions that earlier gradients used."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ogl_ext.errors import InputError
from ogl_ext.kernels import resolve_backend
from ogl_ext.kernels.bases import Bases, copy_tensors
from ogl_ext.kernels.plans import FilterSetup, NativeStepPlan, StepPlan
from ogl_ext.kernels.rules import Member, SgdSettings
from ogl_ext.kernels.tiles import Vector
from ogl_ext.kernels.twin import Protection, TwinStepPlan, plain_arithmetic
from ogl_ext.optim.base import RESIZED, ProtectingOptimizer
from ogl_ext.optim.layer_filter import LayerFilter, VectorHold, filter_updates_, learn_gradients
from ogl_ext.optim.rules import Sgd
from ogl_ext.optim.saved_state import Protections, check_tensor


class FilteredSGD(ProtectingOptimizer):
    """The `ogl-filter` method: each layer's final update is multiplied by its filter.

    Args:
        params, lr, momentum, weight_decay, nesterov: as for `torch.optim.SGD`.
        alpha: smaller values protect more, and learn new things more slowly.
        protected: the tensors to filter; by default all. The others get plain SGD.
        groups: `{conv.weight: conv.groups}` for grouped and depthwise convolutions.
        commit: with `step`, old gradients fade by `decay` per use, a filter is recomputed every
            `refresh` uses, and updates keep their norm. With `manual`, nothing fades, filters
            change only at `commit()`, and protected scales and biases are then held fixed.
        backend: `auto`, `native` or `torch`.
    """

    _RULE = Sgd()
    _PICKLED = "_options", "_protected", "_groups", "_backend", "_filters"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.025,
        momentum: float = 0.9,
        weight_decay: float = 3e-4,
        nesterov: bool = False,
        alpha: float = 0.2,
        protected: Iterable[Tensor] | None = None,
        groups: Mapping[Tensor, int] | None = None,
        commit: str = "step",
        decay: float = 0.99,
        refresh: int = 20,
        backend: str = "auto",
    ) -> None:
        if not 1e-3 <= alpha < float("inf"):
            raise InputError(f"alpha is {alpha}; it must be at least 0.001, and 0.2 is usual.")
        if not 0 < decay <= 1:
            raise InputError(f"decay is {decay}; it must be above 0 and at most 1.")
        if not isinstance(refresh, int) or refresh < 1:
            raise InputError(f"refresh is {refresh}; it must be a whole number, at least 1.")
        super().__init__(params, SgdSettings(lr, momentum, weight_decay, nesterov), commit)
        self._options = {"alpha": alpha, "decay": decay, "refresh": refresh}
        self._protected = None if protected is None else set(protected)
        self._groups = dict(groups or {})
        if not set(self._parameters()) >= {*self._groups, *(self._protected or ())}:
            raise ValueError("protected or groups has a tensor that is not among the parameters")
        self._backend = backend
        self._filters: dict[Tensor, LayerFilter | VectorHold] = {}
        self._prepare()

    @property
    def nbytes(self) -> int:
        """The fixed memory of the filters: two fan-in × fan-in matrices per layer and group."""
        self._prepare_if_changed()
        return sum(t.nbytes for layer in self._filters.values() for t in layer.state.values())

    def commit(self) -> None:
        """Let every gradient seen so far take effect."""
        for layer in self._filters.values():
            if layer.uses:
                layer.refresh(self._options["alpha"])

    def _check_sizes(self, parameters: set[Tensor]) -> None:
        if not all(layer.fits(w) for w, layer in self._filters.items() if w in parameters):
            raise ValueError(RESIZED)

    def _filter_for(self, weight: Tensor) -> LayerFilter | VectorHold | None:
        if weight in self._filters:
            state = self._filters[weight].state
            state.update({name: tensor.to(self._device) for name, tensor in state.items()})
            return self._filters[weight]
        if not weight.numel() or not (self._protected is None or weight in self._protected):
            return None
        if weight.dim() > 1:
            return LayerFilter(weight, self._groups.get(weight, 1))
        return VectorHold(weight) if self._commit == "manual" else None

    def _plan_step(self, members: dict[Tensor, Member]) -> StepPlan:
        filters = {weight: layer for weight in members if (layer := self._filter_for(weight))}
        # Wrappers such as Lightning's share the dictionary, so it changes in place.
        self._filters.clear()
        self._filters.update(filters)
        self._layers = list(self._filters.values())
        order = [*self._filters, *(weight for weight in members if weight not in self._filters)]
        protection = Protection(len(self._layers), self._filter, self._learn)
        twin = TwinStepPlan([[members[weight]] for weight in order], protection)
        if resolve_backend(self._backend, self._device) == "torch":
            return twin
        no_bases = Bases([], 0, self._device)
        matrices = [layer.matrices() for layer in self._layers]
        native = FilterSetup(matrices, self._decay(), self._commit == "step", self._count_use)
        return NativeStepPlan(no_bases, no_bases, twin, self._RULE.name, native)

    def _try_step(self) -> bool:
        with plain_arithmetic(self._device):
            return super()._try_step()

    def _decay(self) -> float:
        return self._options["decay"] if self._commit == "step" else 1

    def _by_layer(self, vectors: Mapping[int, Vector]) -> dict[LayerFilter | VectorHold, Tensor]:
        """Each slot is one tensor, so an active one lacks no part."""
        return {self._layers[slot]: cast(Tensor, vector[0]) for slot, vector in vectors.items()}

    def _filter(self, updates: Mapping[int, Vector]) -> None:
        filter_updates_(self._by_layer(updates), rescale=self._commit == "step")

    def _learn(self, gradients: Mapping[int, Vector], divisor: Tensor | None) -> None:
        learn_gradients(self._by_layer(gradients), divisor, self._decay())
        for slot in gradients:
            self._count_use(slot)

    def _count_use(self, slot: int) -> None:
        layer = self._layers[slot]
        layer.uses += 1
        if self._commit == "step" and layer.uses % self._options["refresh"] == 0:
            layer.refresh(self._options["alpha"])

    def _protections(self) -> Protections:
        return {weight: one.state | {"uses": one.uses} for weight, one in self._filters.items()}

    def _protections_of_format_1(self, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
        layers = saved.get("layers")
        if not isinstance(layers, list) or len(layers) != len(self._filters):
            raise InputError(f"The saved optimizer does not have {len(self._filters)} filters.")
        return layers

    def _check_protections(self, saved: list[dict[str, Any]]) -> None:
        for index, (layer, entry) in enumerate(zip(self._filters.values(), saved, strict=True)):
            for name, tensor in layer.state.items():
                check_tensor(entry.get(name), tensor, f"{name} of layer {index}")
            if not isinstance(entry.get("uses"), int):
                raise InputError(f"The saved filter of layer {index} has no count of its uses.")

    def _load_protections(self, saved: list[dict[str, Any]]) -> None:
        for layer, entry in zip(self._filters.values(), saved, strict=True):
            layer.uses = entry["uses"]
            copy_tensors(layer.state, entry)
