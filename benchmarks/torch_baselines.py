"""The fastest plain-torch forms of the kernels that we know: a loop, and batches of equal size.

Both assume a full basis, stay in float32, and skip the guards against drift, zero residuals and
non-finite gradients that the kernels have. All of that favours them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Vectors = Sequence[Tensor | None]
Start = Sequence[tuple[Tensor, Tensor]]  # per slot: orthonormal rows, and their energies


class LoopSpace:
    def __init__(self, start: Start) -> None:
        # A spare last row takes the residual, which saves a concatenation.
        self._rows = [torch.cat([rows, rows[:1]]) for rows, _ in start]
        self._energies = [torch.cat([values, values.new_zeros(1)]) for _, values in start]

    def project_(self, vectors: Vectors) -> None:
        for rows, vector in zip(self._rows, vectors, strict=True):
            if vector is not None:
                basis = rows[:-1]
                vector.addmv_(basis.T, basis @ vector, alpha=-1)

    def update(self, vectors: Vectors) -> None:
        for rows, energies, vector in zip(self._rows, self._energies, vectors, strict=True):
            if vector is not None:
                basis = rows[:-1]
                inside = basis @ vector
                residual = torch.addmv(vector, basis.T, inside, alpha=-1)
                length = torch.linalg.vector_norm(residual, dim=0, keepdim=True)
                torch.div(residual, length, out=rows[-1])
                z = torch.cat([inside, length])
                values, rotation = torch.linalg.eigh(torch.addr(energies.diag(), z, z))
                basis.copy_(rotation[:, 1:].T @ rows)
                energies[:-1] = values[1:]


class BatchedSpace:
    def __init__(self, start: Start) -> None:
        by_size = defaultdict(list)
        for slot, (rows, _) in enumerate(start):
            by_size[rows.shape[1]].append(slot)
        self._batches = [
            (
                slots,
                torch.stack([start[s][0] for s in slots]),
                torch.stack([start[s][1] for s in slots]),
            )
            for slots in by_size.values()
        ]

    def project_(self, vectors: Vectors) -> None:
        for active, index, all_rows, _ in self._active(vectors):
            rows, stacked = all_rows[index], torch.stack(active)[:, None]
            stacked.baddbmm_(stacked @ rows.mT, rows, alpha=-1)
            torch._foreach_copy_(active, stacked[:, 0].unbind())

    def update(self, vectors: Vectors) -> None:
        for active, index, all_rows, all_energies in self._active(vectors):
            rows, residual = all_rows[index], torch.stack(active)[:, None]
            inside = residual @ rows.mT
            residual.baddbmm_(inside, rows, alpha=-1)
            length = torch.linalg.vector_norm(residual, dim=2, keepdim=True)
            z = torch.cat([inside, length], 2)
            diagonal = torch.nn.functional.pad(all_energies[index], (0, 1)).diag_embed()
            values, rotation = torch.linalg.eigh(diagonal.baddbmm_(z.mT, z))
            kept = rotation[:, :, 1:].mT
            all_rows[index] = (kept[:, :, :-1] @ rows).addcmul_(kept[:, :, -1:] / length, residual)
            all_energies[index] = values[:, 1:]

    def _active(
        self, vectors: Vectors
    ) -> Iterator[tuple[list[Tensor], Tensor | slice, Tensor, Tensor]]:
        for slots, rows, energies in self._batches:
            found = {i: v for i, slot in enumerate(slots) if (v := vectors[slot]) is not None}
            if len(found) == len(slots):
                yield list(found.values()), slice(None), rows, energies
            elif found:
                index = torch.tensor(list(found), device=rows.device)
                yield list(found.values()), index, rows, energies


class TorchSGD:
    """OrthogonalSGD from torch's multi-tensor operations and one of the spaces above."""

    def __init__(
        self,
        slots: list[list[Tensor]],
        plain: list[Tensor],
        space: LoopSpace | BatchedSpace,
        settings: dict[str, float],
    ) -> None:
        self._slots, self._plain, self._space, self._settings = slots, plain, space, settings
        self._momenta = [[torch.zeros_like(weight) for weight in slot] for slot in [*slots, plain]]

    @torch.no_grad()
    def step(self) -> None:
        active = [index for index, slot in enumerate(self._slots) if slot[0].grad is not None]
        weights = [weight for index in active for weight in self._slots[index]] + self._plain
        momenta = [momentum for index in [*active, -1] for momentum in self._momenta[index]]
        gradients: list = [weight.grad for weight in weights]
        torch._foreach_mul_(momenta, self._settings["momentum"])
        torch._foreach_add_(momenta, gradients)
        torch._foreach_add_(momenta, weights, alpha=self._settings["weight_decay"])

        flat_updates: list = [None] * len(self._slots)
        flat_gradients: list = [None] * len(self._slots)
        updates: list[Tensor] = []
        for index in active:
            slot = self._slots[index]
            flat_updates[index] = torch._utils._flatten_dense_tensors(self._momenta[index])
            if len(slot) == 1:  # that was a view, and the projection must not change the momentum
                flat_updates[index] = flat_updates[index].clone()
            flat_gradients[index] = torch._utils._flatten_dense_tensors([w.grad for w in slot])
            updates += torch._utils._unflatten_dense_tensors(flat_updates[index], slot)
        self._space.project_(flat_updates)
        torch._foreach_add_(weights, updates + self._momenta[-1], alpha=-self._settings["lr"])
        self._space.update(flat_gradients)


class TorchAdamW:
    """OrthogonalAdamW from torch's fused AdamW and one of the spaces above.

    Each slot's weights become views of one vector, with one count of steps, so that torch handles
    a few dozen tensors and not hundreds. The kernels take the user's tensors as they are.
    """

    def __init__(
        self,
        slots: list[list[Tensor]],
        plain: list[Tensor],
        space: LoopSpace | BatchedSpace,
        settings: dict[str, Any],
    ) -> None:
        self._slots = [*slots, plain] if plain else slots
        self._protected, self._space, self._settings = len(slots), space, settings
        self._weights = [_joined(slot) for slot in self._slots]
        self._means = [torch.zeros_like(weights) for weights in self._weights]
        self._squares = [torch.zeros_like(weights) for weights in self._weights]
        self._counts = [weights.new_zeros(()) for weights in self._weights]

    @torch.no_grad()
    def step(self) -> None:
        active = [index for index, slot in enumerate(self._slots) if slot[0].grad is not None]
        weights, means, squares, counts = (
            [each[index] for index in active]
            for each in (self._weights, self._means, self._squares, self._counts)
        )
        flatten = torch._utils._flatten_dense_tensors
        gradients = [flatten([weight.grad for weight in self._slots[index]]) for index in active]
        lr, (beta1, beta2) = self._settings["lr"], self._settings["betas"]
        # The fused call adds Adam's step to what it takes for weights: here, the step of the decay.
        changes = list(torch._foreach_mul(weights, -lr * self._settings["weight_decay"]))
        torch._foreach_add_(counts, 1)
        torch._fused_adamw_(
            changes, gradients, means, squares, [], counts,
            lr=lr, beta1=beta1, beta2=beta2, eps=self._settings["eps"],
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip
        self._space.project_(self._by_slot(active, changes))
        torch._foreach_add_(weights, changes)
        self._space.update(self._by_slot(active, gradients))

    def _by_slot(self, active: list[int], vectors: list[Tensor]) -> Vectors:
        spread: list[Tensor | None] = [None] * len(self._slots)
        for index, vector in zip(active, vectors, strict=True):
            spread[index] = vector
        return spread[: self._protected]


def _joined(weights: list[Tensor]) -> Tensor:
    """One vector, of which `weights` are views from now on."""
    vector = torch.cat([weight.reshape(-1) for weight in weights])
    for weight, part in zip(weights, vector.split([w.numel() for w in weights]), strict=True):
        weight.data = part.view(weight.shape)
    return vector
