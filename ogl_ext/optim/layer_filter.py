"""One layer's filter: what it has seen, and the matrix that damps its updates."""

import torch
from torch import Tensor

_TINY = torch.finfo(torch.float32).tiny


class LayerFilter:
    """For a weight of shape (filters, fan-in...): C = ΣGᵀG, and (I + C / (α · mean eigenvalue))⁻¹.

    Each group of a grouped convolution reads its own inputs, so each has its own C. A depthwise
    convolution is the extreme case, with one small C per channel.
    """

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

    def apply(self, update: Tensor, rescale: bool) -> Tensor:
        filtered = torch.bmm(update.reshape(self._shape), self.state["filter"])
        if rescale:
            norms = [torch.linalg.vector_norm(tensor) for tensor in (update, filtered)]
            filtered *= (norms[0] / norms[1]).nan_to_num_(1, 1)
        return filtered.view(update.shape)

    def learn(self, gradient: Tensor, decay: float) -> None:
        """Add GᵀG. A zero or non-finite gradient changes nothing, not even by decay."""
        norm = torch.linalg.vector_norm(gradient)
        usable = (norm > 0) & (norm < 1e17)  # beyond that, C could overflow
        matrix = torch.where(usable, gradient.reshape(self._shape), 0)
        covariance = self.state["covariance"]
        if decay != 1:
            covariance *= torch.where(usable, decay, 1)
        covariance.baddbmm_(matrix.mT, matrix)

    def refresh(self, alpha: float) -> None:
        covariance = self.state["covariance"]
        mean_eigenvalue = covariance.diagonal(dim1=1, dim2=2).mean(1).clamp_(min=_TINY)
        system = covariance / mean_eigenvalue[:, None, None] / alpha
        system.diagonal(dim1=1, dim2=2).add_(1)
        # Its eigenvalues lie in [1, 1 + fan-in / α], so no check, and no wait for one, is needed.
        self.state["filter"].copy_(torch.linalg.inv_ex(system).inverse)


class VectorHold:
    """For a scale or a bias, which has no fan-in to filter: holds it fixed once used."""

    def __init__(self, weight: Tensor) -> None:
        self.state = {"used": weight.new_zeros(()), "filter": weight.new_ones(())}
        self.uses = 0

    def fits(self, weight: Tensor) -> bool:
        return True

    def matrices(self) -> tuple[Tensor, ...]:
        return ()

    def apply(self, update: Tensor, rescale: bool) -> Tensor:
        return update * self.state["filter"]

    def learn(self, gradient: Tensor, decay: float) -> None:
        self.state["used"].masked_fill_(gradient.any() & gradient.isfinite().all(), 1)

    def refresh(self, alpha: float) -> None:
        self.state["filter"].copy_(1 - self.state["used"])
