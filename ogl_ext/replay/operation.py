"""Two graphs for one operation of a supernet: its forward pass and its backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ogl_ext.replay import capture
from ogl_ext.replay.checks import Snapshot, check_agreement


class Port(NamedTuple):
    """Fixed memory for one state of a cell, and for its gradient."""

    value: Tensor
    gradient: Tensor

    @classmethod
    def like(cls, tensor: Tensor) -> Port:
        return cls(torch.zeros_like(tensor), torch.zeros_like(tensor))


class RecordedOperation:
    """`forward` puts `operation(source) * scale` into `target`, or with `adds`, adds it there.

    `backward` adds to the source's gradient, and fills `flat` with those of `weights` and then,
    if it has one, of the scale. Between the two, no other graph of `pool` may run.
    Recording leaves the operation's statistics and the ports' values as they were.
    """

    def __init__(
        self,
        operation: nn.Module,
        source: Port,
        target: Port,
        scale: Tensor | None,
        adds: bool,
        pool: Any,
    ) -> None:
        self._operation, self._source, self._target, self._adds = operation, source, target, adds
        self.scale = None if scale is None else scale.detach().clone()
        self._learns_scale = scale is not None and scale.requires_grad
        self._named = {n: w for n, w in operation.named_parameters() if w.requires_grad}
        self.flat = torch.empty(0, device=source.value.device)
        self.weights: list[nn.Parameter] = []
        self.reaches_source = False
        self._pending: tuple[Tensor, list[Tensor]] | None = None
        buffers = [target.value, *operation.buffers()]
        before = Snapshot(buffers)
        try:
            self._record_and_check(before, buffers, pool)
        finally:
            before.restore()
            self._pending = None

    def _record_and_check(self, before: Snapshot, buffers: list[Tensor], pool: Any) -> None:
        device, gradient = self.flat.device, self._target.gradient
        # Any values serve, unless they are constant: batch norm's gradient would then be zero.
        gradient.copy_(torch.arange(gradient.numel(), device=device).sin().view(gradient.shape))

        def results(forward: capture.Replay, backward: capture.Replay) -> list[Tensor]:
            before.restore()
            self._source.gradient.zero_()
            self.flat.zero_()
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                forward()
                backward()
            return [*Snapshot(buffers).vectors, self._source.gradient.clone(), self.flat.clone()]

        eager = results(self._forward, self._backward)
        self.forward = capture.record(self._forward, device, pool)
        self.backward = capture.record(self._backward, device, pool)
        check_agreement(results(self.forward, self.backward), eager)

    def _forward(self) -> None:
        # New leaves on the same memory: autograd ties the real ones to the stream of the step.
        x = self._source.value.detach().requires_grad_()
        weights = {name: weight.detach().requires_grad_() for name, weight in self._named.items()}
        leaves, kind = [x, *weights.values()], x.device.type
        casts = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        with torch.enable_grad(), torch.autocast(kind, *casts, cache_enabled=False):
            term = torch.func.functional_call(self._operation, weights, (x,))
            if self.scale is not None:
                scale = self.scale.detach().requires_grad_(self._learns_scale)
                term, leaves = term * scale, leaves + [scale] * self._learns_scale
        target = self._target.value
        target.add_(term.detach()) if self._adds else target.copy_(term.detach())
        self._pending = term, leaves

    def _backward(self) -> None:
        assert self._pending is not None
        (term, leaves), self._pending = self._pending, None
        gradients: list[Any] = [None] * len(leaves)
        if term.requires_grad:
            with torch.autocast(term.device.type, enabled=False):
                found = torch.autograd.grad(term, leaves, self._target.gradient, allow_unused=True)
            gradients = list(found)
        into_source, *rest = gradients
        self.reaches_source = into_source is not None
        if self.reaches_source:
            self._source.gradient.add_(into_source)
        pairs = zip(self._named.values(), rest, strict=False)
        self.weights = [weight for weight, gradient in pairs if gradient is not None]
        if parts := [gradient.reshape(-1) for gradient in rest if gradient is not None]:
            if not self.flat.numel():  # in the eager pass, so it lies outside the pool
                self.flat = parts[0].new_empty(sum(map(len, parts)))
            torch.cat(parts, out=self.flat)
