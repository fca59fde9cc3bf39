"""Disturbance-immune updates (Niu et al., 2021), on the projector of Zeng et al. (2019)."""

from contextlib import ExitStack
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ogl_ext.errors import InputError
from ogl_ext.methods.base import Method, MethodSetup
from ogl_ext.samplers import Path, Step
from ogl_ext.spaces import Network, Space

Layer = nn.Conv2d | nn.Linear


class Projector:
    """P = (I + Σxxᵀ/α)⁻¹ for each group of a layer's filters.

    Recursive least squares, P ← P − PxxᵀP/(α + xᵀPx), gives exactly this. Keeping the sum takes all
    of a step's patches in one product, and rounding cannot make P indefinite.
    """

    def __init__(self, layer: Layer, staged: bool) -> None:
        self.layer = layer
        fan_in = layer.weight[0].numel()
        shape = (getattr(layer, "groups", 1), fan_in, fan_in)
        # The first sum is in effect and the last one grows. Without stages they are the same.
        self.sums = layer.weight.new_zeros((1 + staged, *shape), dtype=torch.float64)
        # Both follow from the sum in effect. The factor is kept only in stages, where it lasts.
        self._cholesky: Tensor | None = None
        self._rank_share: Tensor | None = None

    def observe(self, mean_input: Tensor, alpha: float, skipped: Tensor) -> None:
        """Add the patches of the batch-mean input, which together weigh as much as one x."""
        patches = self._patches(mean_input.double())
        added = patches @ patches.mT / (alpha * patches.shape[-1])
        self.sums[-1] += added.masked_fill_(skipped | ~added.sum().isfinite(), 0)
        if len(self.sums) == 1:
            self._rank_share = None

    def commit(self) -> None:
        """Let every input seen so far take effect."""
        self.load(self.sums[-1].clone())

    def load(self, sums: Tensor) -> None:
        self.sums.copy_(sums)
        self._cholesky = self._rank_share = None

    def project_(self, gradient: Tensor) -> None:
        """G ← GP."""
        groups, fan_in, _ = self.sums[0].shape
        rows = gradient.reshape(groups, -1, fan_in).double()
        gradient.copy_(torch.cholesky_solve(rows.mT, self._factor()).mT.reshape(gradient.shape))

    def rank_share(self) -> Tensor:
        """P's trace over its size: 1 for the identity, and 0 once the layer can learn nothing."""
        if self._rank_share is None:
            factor = self._factor()
            # `cholesky_inverse` would wait for the device, to check its status.
            identity = torch.ones_like(factor[:, 0]).diag_embed()
            inverse = torch.cholesky_solve(identity, factor)
            self._rank_share = inverse.diagonal(dim1=1, dim2=2).mean()
        return self._rank_share

    def _factor(self) -> Tensor:
        if self._cholesky is not None:
            return self._cholesky
        matrix = self.sums[0].clone()
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        # The relative term keeps the matrix definite when huge inputs would swamp the identity.
        diagonal += 1 + 1e-13 * diagonal.sum(dim=1, keepdim=True)
        factor = torch.linalg.cholesky_ex(matrix).L
        if len(self.sums) > 1:
            self._cholesky = factor
        return factor

    def _patches(self, x: Tensor) -> Tensor:
        """The input vectors, as groups × fan-in × count."""
        layer = self.layer
        if isinstance(layer, nn.Linear):
            return x.reshape(1, -1, layer.in_features).mT
        kernel, padding = layer.kernel_size, layer.padding
        if isinstance(padding, str):
            reach = (d * (k - 1) // 2 for d, k in zip(layer.dilation, kernel, strict=True))
            padding = tuple(reach) if padding == "same" else (0, 0)
        patches = functional.unfold(x[None], kernel, layer.dilation, padding, layer.stride)
        return patches.reshape(layer.groups, -1, patches.shape[-1])


class Di(Method):
    """Each layer's gradient is turned away from the inputs that the layer has seen before.

    Reading inputs keeps a step off the fused kernels. A stage's inputs change slowly and count
    only from its end, so there one step in `every` is read, and stands for the others.
    """

    def __init__(
        self,
        model: Network,
        space: Space,
        setup: MethodSetup,
        *,
        alpha: float = 1.0,
        every: int = 10,
    ) -> None:
        setup.require_sgd("di", "Adam's scaling would undo its projection of the gradient")
        super().__init__(model, space, setup)
        if alpha <= 0 or every < 1:
            raise InputError(
                "--method-options: di needs alpha above 0 and every of at least 1,"
                f" not {alpha} and {every}."
            )
        self._alpha, self._every = alpha, every if setup.staged else 1
        protected = {weight for slot in self.protected_slots() for weight in slot}
        self.projectors: dict[nn.Module, Projector] = {
            layer: Projector(layer, setup.staged)
            for layer in model.modules()
            if isinstance(layer, Layer) and layer.weight in protected
        }
        self._inputs: list[tuple[Projector, Tensor]] = []

    def backward(self, path: Path, step: Step) -> Tensor:
        def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self._inputs.append((self.projectors[layer], inputs[0].detach().float().mean(dim=0)))

        if (step.index + 1) % self._every and step.index + 1 < step.total:
            return super().backward(path, step)
        # The hooks last for this pass only, so that scoring and GDAS's pass are not recorded.
        with ExitStack() as hooks:
            for layer in self.projectors:
                hooks.enter_context(layer.register_forward_pre_hook(record))
            return super().backward(path, step)

    def before_update(self, path: Path, step: Step) -> None:
        inputs, self._inputs = self._inputs, []
        for projector in self.projectors.values():
            if projector.layer.weight.grad is not None:
                projector.project_(projector.layer.weight.grad)
        if inputs:
            step.average_([mean for _, mean in inputs])
        steps_covered = step.index % self._every + 1
        for projector, mean in inputs:
            projector.observe(mean, self._alpha / steps_covered, step.skipped)

    def end_stage(self) -> None:
        for projector in self.projectors.values():
            projector.commit()

    def memory_bytes(self) -> int:
        matrices = 3 if self.setup.staged else 1  # two sums and a factor, or one sum
        return matrices * sum(projector.sums[0].nbytes for projector in self.projectors.values())

    def metrics(self) -> dict[str, float | Tensor]:
        flags = [projector.sums[0].any() for projector in self.projectors.values()]
        used = compress(self.projectors.values(), torch.stack(flags).tolist() if flags else ())
        shares = [projector.rank_share() for projector in used]
        return {"projector_rank": torch.stack(shares).mean() if shares else 1.0}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sums": [p.sums for p in self.projectors.values()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for projector, sums in zip(self.projectors.values(), state["sums"], strict=True):
            projector.load(sums)
