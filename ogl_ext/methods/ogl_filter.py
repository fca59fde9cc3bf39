"""`ogl-filter`, our extension of OGL. docs/optimizer.md has the equations."""

from torch import nn

from ogl_ext.errors import InputError
from ogl_ext.methods.base import Method, MethodSetup
from ogl_ext.optim import FilteredSGD
from ogl_ext.spaces import Network, Space


class OglFilter(Method):
    """Each layer's update is damped along the input directions that its earlier gradients used."""

    optimizer: FilteredSGD  # type: ignore[assignment]

    def __init__(
        self,
        model: Network,
        space: Space,
        setup: MethodSetup,
        *,
        alpha: float = 0.2,
        decay: float = 0.99,
        refresh: int = 20,
        depthwise: str = "per-channel",
    ) -> None:
        if depthwise not in ("per-channel", "shared"):
            raise InputError(f"depthwise is {depthwise!r}; choose per-channel or shared.")
        setup.require_sgd("ogl-filter", "its filters exist only for SGD")
        super().__init__(model, space, setup)
        convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
        self.optimizer = FilteredSGD(
            self.optimizer.param_groups,
            alpha=alpha,
            protected=[weight for slot in self.protected_slots() for weight in slot],
            groups={c.weight: c.groups for c in convolutions if depthwise == "per-channel"},
            commit="manual" if setup.staged else "step",
            decay=decay,
            refresh=refresh,
            backend=setup.backend,
        )

    def end_stage(self) -> None:
        if self.setup.staged:
            self.optimizer.commit()

    def memory_bytes(self) -> int:
        return self.optimizer.nbytes
