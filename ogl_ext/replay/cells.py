"""A cell of a changing path, as one step of autograd that replays a graph for each operation."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ogl_ext.layers import Branch, Cell
from ogl_ext.layers.matching import is_customised
from ogl_ext.replay import capture
from ogl_ext.replay.checks import Snapshot, warn_once
from ogl_ext.replay.operation import Port, RecordedOperation

Nodes = Sequence[Sequence[Branch]]


class _Link(NamedTuple):
    recorded: RecordedOperation
    source: int
    target: int
    scale: Tensor | None


class _Pass:
    """One forward pass through a cell. It owns the cell's memory until its backward pass."""

    def __init__(self, inputs: int, ports: list[Port], links: list[_Link], outputs: Sequence[int]):
        self.inputs, self.ports, self.links, self.outputs = inputs, ports, links, outputs
        self.is_over = False
        # As in eager torch, what reaches no output gets no gradient, and so stays idle.
        self.reached = set(outputs)
        self.learning: list[RecordedOperation] = []
        self.leaves: list[Tensor] = []
        for recorded, source, target, scale in reversed(links):
            if target in self.reached:
                self.learning.append(recorded)
                self.leaves += recorded.weights
                if scale is not None and scale.requires_grad:
                    self.leaves.append(scale)
                if recorded.reaches_source:
                    self.reached.add(source)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        torch._foreach_copy_([port.value for port in self.ports[: self.inputs]], list(inputs))
        for recorded, _, _, scale in self.links:
            if scale is not None and recorded.scale is not None:
                recorded.scale.copy_(scale)
            recorded.forward()
        return torch.cat([self.ports[index].value for index in self.outputs], dim=1)

    def backward(self, gradient: Tensor) -> list[Tensor | None]:
        """Copies, since the next pass overwrites the cell's memory."""
        if self.is_over:
            raise RuntimeError("A second backward pass through one forward needs --no-cuda-graphs.")
        self.is_over = True
        ends = [self.ports[index].gradient for index in self.outputs]
        torch._foreach_zero_([port.gradient for port in self.ports])
        torch._foreach_copy_(ends, gradient.split([end.shape[1] for end in ends], dim=1))
        for recorded in self.learning:
            recorded.backward()
        gradients = [
            self.ports[index].gradient.clone() if index in self.reached else None
            for index in range(self.inputs)
        ]
        if self.leaves:
            flat = torch.cat([recorded.flat for recorded in self.learning])
            gradients += torch._utils._unflatten_dense_tensors(flat, self.leaves)
        return gradients


class _ReplayedCell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, one_pass: _Pass, *tensors: Tensor) -> Tensor:
        ctx.one_pass = one_pass
        ctx.set_materialize_grads(False)
        return one_pass.forward(tensors[: one_pass.inputs])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.one_pass.backward(gradient)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype


class _CellGraphs:
    """The graphs of one cell. Operations that can take the same place share their memory."""

    def __init__(self) -> None:
        self._ports: dict[tuple[Any, ...], Port] = {}
        self._pools: dict[tuple[int, int], Any] = {}
        # None for an operation that has to run eagerly.
        self._recorded: dict[tuple[Any, ...], tuple[RecordedOperation, Port] | None] = {}
        self._latest: weakref.ref[_Pass] | None = None

    def run(self, inputs: Sequence[Tensor], nodes: Nodes, outputs: Sequence[int]) -> Tensor | None:
        if self._latest and (latest := self._latest()) and not latest.is_over:
            return None
        ports, links = [self._port(index, x) for index, x in enumerate(inputs)], []
        for target, branches in enumerate(nodes, len(inputs)):
            for rank, branch in enumerate(branches):
                source, operation, scale = branch
                scaling = None if scale is None else (*_kind(scale), scale.requires_grad)
                summed = id(ports[target]) if rank else None
                key = operation, id(ports[source]), scaling, target, rank, summed
                if key not in self._recorded:
                    self._recorded[key] = self._record(branch, ports, target, rank)
                if (found := self._recorded[key]) is None:
                    return None
                ports[target:] = [found[1]]
                links.append(_Link(found[0], source, target, scale))
        one_pass = _Pass(len(inputs), ports, links, outputs)
        self._latest = weakref.ref(one_pass)
        return _ReplayedCell.apply(one_pass, *inputs, *one_pass.leaves)

    def _port(self, index: int, like: Tensor) -> Port:
        key = index, *_kind(like)
        if key not in self._ports:
            self._ports[key] = Port.like(like)
        return self._ports[key]

    @torch.no_grad()
    def _record(
        self, branch: Branch, ports: list[Port], target: int, rank: int
    ) -> tuple[RecordedOperation, Port] | None:
        source, operation, scale = ports[branch.source], *branch[1:]
        device = source.value.device
        if any(map(is_customised, operation.modules())) or not capture.has_room(device):
            return None
        # The check needs varied values. A port gets its real ones when the pass begins.
        values = torch.arange(source.value.numel(), device=device).cos().view(source.value.shape)
        source.value.copy_(values)
        port = self._port(target, _sample_output(operation, source.value, scale))
        if rank and port is not ports[target]:  # a sum that broadcasts, or mixes types
            return None
        if (target, rank) not in self._pools:
            self._pools[target, rank] = capture.new_pool()
        pool = self._pools[target, rank]
        return RecordedOperation(operation, source, port, scale, rank > 0, pool), port


def _sample_output(operation: nn.Module, x: Tensor, scale: Tensor | None) -> Tensor:
    statistics, kind = Snapshot(operation.buffers()), x.device.type
    casts = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    generator = torch.random.fork_rng([x.device] if kind == "cuda" else [])
    with generator, torch.autocast(kind, *casts, cache_enabled=False):
        output = operation(x)
    statistics.restore()
    return output if scale is None else output * scale


class OperationGraphs:
    """Stands in for `Cell.run` while one network trains. None means: run the cell eagerly."""

    def __init__(self) -> None:
        self._cells: dict[Cell, _CellGraphs] | None = {}

    def __call__(
        self, cell: Cell, inputs: Sequence[Tensor], nodes: Nodes, outputs: Sequence[int]
    ) -> Tensor | None:
        cells = self._cells
        if cells is None or not (cell.training and torch.is_grad_enabled()):
            return None
        if len(set(outputs)) < len(outputs):
            return None
        if cell not in cells:
            cells[cell] = _CellGraphs()
        self._cells = None  # cells within this one's operations belong to its graphs
        try:
            output = cells[cell].run(inputs, nodes, outputs)
        except Exception as error:  # a real fault comes again when the cell runs eagerly
            warn_once(error)
            return None
        self._cells = cells
        return output
