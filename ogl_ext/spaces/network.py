"""The interface that supernets and stand-alone networks share."""

import operator
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ogl_ext.layers.modules import in_native_layout


class Outputs(NamedTuple):
    """Logits, and those of the auxiliary head if there is one and the network is training."""

    logits: Tensor
    auxiliary: Tensor | None = None


class DropPath(NamedTuple):
    """Drops whole operations per image. Masks come from `generator`, on that generator's device."""

    rate: float | Tensor  # on the device, if a CUDA graph is to follow its changes
    generator: torch.Generator | None = None

    @property
    def may_drop(self) -> bool:
        return isinstance(self.rate, Tensor) or self.rate > 0

    def masks(self, count: int, like: Tensor) -> tuple[Tensor, ...]:
        """`count` masks of shape N×1×1×1 and mean 1, drawn in one call."""
        keep = 1.0 - self.rate
        device = like.device if self.generator is None else self.generator.device
        draws = torch.rand(count, len(like), 1, 1, 1, generator=self.generator, device=device)
        return ((draws < keep) / keep).to(like.device, like.dtype, non_blocking=True).unbind()


class Network(nn.Module):
    """A supernet, or a stand-alone network, which holds its own `architecture`."""

    # Whether the supernet's own initialisation already makes its options alike.
    starts_aligned = False

    def __init__(self, architecture: Hashable | None) -> None:
        super().__init__()
        self.architecture = architecture

    def forward(
        self, images: Tensor, architecture: Hashable | None = None, gates: Tensor | None = None
    ) -> Tensor:
        if isinstance(architecture, Proxy):  # torch.fx stands in for optional arguments too
            for argument in (architecture, gates):
                torch._assert(operator.eq(argument, None), "A traced network takes only images.")
            architecture = gates = None
        return self.outputs(images, architecture, gates).logits

    def outputs(
        self,
        images: Tensor,
        architecture: Hashable | None = None,
        gates: Tensor | None = None,
        drop_path: DropPath | None = None,
    ) -> Outputs:
        """Run one architecture. `gates[i]` multiplies the option taken at the space's decision i.

        `drop_path` is ignored in eval mode, and in spaces whose recipe has none.
        """
        if architecture is None:
            architecture = self.architecture
        if architecture is None:
            raise ValueError("A supernet needs an architecture: call it as supernet(images, it).")
        if self.architecture is not None and architecture != self.architecture:
            raise ValueError("A stand-alone network runs only the architecture it was built for.")
        if not (self.training and drop_path and drop_path.may_drop):
            drop_path = None
        return self.run(self.embed(images), architecture, gates, drop_path)

    def embed(self, images: Tensor) -> tuple[Tensor, ...]:
        """The stem's outputs, which are the same for every architecture."""
        return (images,)

    def _run_stem(self, stem: nn.Module, images: Tensor) -> Tensor:
        # A supernet has too many modules to look through at every step.
        return stem(in_native_layout(stem if self.architecture is None else self, images))

    def run(
        self,
        embedded: tuple[Tensor, ...],
        architecture: Hashable,
        gates: Tensor | None = None,
        drop_path: DropPath | None = None,
    ) -> Outputs:
        """Everything after the stem. It leaves `embedded` unchanged."""
        raise NotImplementedError

    def candidates(self) -> list[nn.Module]:
        """Every candidate operation, in a fixed order."""
        raise NotImplementedError

    def slots(self) -> list[list[nn.Parameter]]:
        """The weights of each candidate operation that has any. Tied ones go with the first."""
        slots, seen = [], set[nn.Parameter]()
        for operation in self.candidates():
            slots.append([weight for weight in operation.parameters() if weight not in seen])
            seen.update(slots[-1])
        return [slot for slot in slots if slot]
