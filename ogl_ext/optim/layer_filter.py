"""One layer's filter: what it has seen, and the matrix that damps its updates."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ogl_ext.kernels.flat import copy_each, joined, portions, split_like

_TINY = torch.finfo(torch.float32).tiny
# Layers are stacked, which copies them, only up to this many values.
_STACKED_VALUES = 2**20


class LayerFilter:
    """For a weight of shape (filters, fan-in...): C = ΣGᵀG, and (I + C / (α · mean eigenvalue))⁻¹.

    Each group of a grouped convolution reads its own inputs, so each has its own C. A depthwise
    convolution is the extreme case, with one small C per channel.

    `apply` and `learn` take stacks of layers that have this one's shape, a row for each.
    """

    HISTORY = "covariance"

    def __init__(self, weight: Tensor, groups: int) -> None:
        if groups < 1 or len(weight) % groups:
            raise ValueError(f"{groups} groups do not divide a weight's {len(weight)} filters")
        fan_in = weight.shape[1:].numel()
        self._shape = (groups, len(weight) // groups, fan_in)
        self.state = {
            "covariance": weight.new_zeros(groups, fan_in, fan_in),
            "filter": weight.new_ones(groups, fan_in).diag_embed(),
        }
        self.uses = 0

    def fits(self, weight: Tensor) -> bool:
        groups, filters, fan_in = self._shape
        return (len(weight), weight.shape[1:].numel()) == (groups * filters, fan_in)

    def matrices(self) -> tuple[Tensor, ...]:
        """What the native kernels need to stand in for `apply` and `learn`."""
        return self.state["covariance"], self.state["filter"]

    def apply(self, filters: Tensor, updates: Tensor, rescale: bool) -> Tensor:
        _, rows, fan_in = self._shape
        filtered = updates.view(-1, rows, fan_in) @ filters.view(-1, fan_in, fan_in)
        filtered = filtered.view(updates.shape)
        if rescale:
            filtered *= (_norms(updates) / _norms(filtered)).nan_to_num_(1, 1)
        return filtered

    def learn(self, covariances: Tensor, gradients: Tensor, decay: float) -> None:
        """Add GᵀG. A zero or non-finite gradient changes nothing, not even by decay."""
        _, rows, fan_in = self._shape
        norms = _norms(gradients)
        usable = (norms > 0) & (norms < 1e17)  # beyond that, C could overflow
        matrices = torch.where(usable, gradients, 0).view(-1, rows, fan_in)
        if decay != 1:
            covariances *= torch.ones_like(norms).masked_fill_(usable, decay)
        covariances.view(-1, fan_in, fan_in).baddbmm_(matrices.mT, matrices)

    def refresh(self, alpha: float) -> None:
        covariance = self.state["covariance"]
        mean_eigenvalue = covariance.diagonal(dim1=1, dim2=2).mean(1).clamp_(min=_TINY)
        system = covariance / mean_eigenvalue[:, None, None] / alpha
        system.diagonal(dim1=1, dim2=2).add_(1)
        # Its eigenvalues lie in [1, 1 + fan-in / α], so no check, and no wait for one, is needed.
        self.state["filter"].copy_(torch.linalg.inv_ex(system).inverse)


class VectorHold:
    """For a scale or a bias, which has no fan-in to filter: holds it fixed once used."""

    HISTORY = "used"

    def __init__(self, weight: Tensor) -> None:
        self.state = {"used": weight.new_zeros(()), "filter": weight.new_ones(())}
        self.uses = 0

    def fits(self, weight: Tensor) -> bool:
        return True

    def matrices(self) -> tuple[Tensor, ...]:
        return ()

    def apply(self, filters: Tensor, updates: Tensor, rescale: bool) -> Tensor:
        return updates * filters

    def learn(self, used: Tensor, gradients: Tensor, decay: float) -> None:
        largest = gradients.abs().amax(1, keepdim=True)
        used.masked_fill_((largest > 0) & (largest < torch.inf), 1)

    def refresh(self, alpha: float) -> None:
        self.state["filter"].copy_(1 - self.state["used"])


Layer = LayerFilter | VectorHold


def filter_updates_(updates: Mapping[Layer, Tensor], rescale: bool) -> None:
    for layers, tensors in _alike(updates):
        filters = _stacked([layer.state["filter"] for layer in layers])
        filtered = layers[0].apply(filters, _stacked(tensors), rescale)
        copy_each(tensors, split_like(filtered, tensors))


def learn_gradients(
    gradients: Mapping[Layer, Tensor], divisor: Tensor | None, decay: float
) -> None:
    for layers, tensors in _alike(gradients):
        histories = [layer.state[layer.HISTORY] for layer in layers]
        history, stack = _stacked(histories), _stacked(tensors)
        layers[0].learn(history, stack if divisor is None else stack / divisor, decay)
        copy_each(histories, split_like(history, histories))


def _alike(tensors: Mapping[Layer, Tensor]) -> Iterator[tuple[list[Layer], list[Tensor]]]:
    """Layers that can be stacked, with their tensors."""
    by_shape = defaultdict(list)
    for layer, tensor in tensors.items():
        by_shape[layer.state["filter"].shape, tensor.numel()].append(layer)

    def values(layer: Layer) -> int:
        return layer.state["filter"].numel() + tensors[layer].numel()

    for same in by_shape.values():
        for layers in portions(same, values, _STACKED_VALUES):
            yield layers, [tensors[layer] for layer in layers]


def _stacked(tensors: list[Tensor]) -> Tensor:
    return joined(tensors).view(len(tensors), -1)


def _norms(stack: Tensor) -> Tensor:
    return torch.linalg.vector_norm(stack, dim=1, keepdim=True)
