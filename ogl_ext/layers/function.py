"""Runs a described graph on the native kernels, as one step of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

from ogl_ext.kernels import load, native
from ogl_ext.layers.graph import Graph


class _RefusedError(Exception):
    """The kernels cannot run these tensors. Nothing has been changed."""


def _is_observed() -> bool:
    """Whether something needs to see, or to change, each torch operation."""
    return bool(
        torch.jit.is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def applies(inputs: Sequence[Tensor]) -> bool:
    """Whether the native kernels may stand in for torch on these inputs."""
    if torch.compiler.is_compiling():
        return False
    for x in inputs:
        if type(x) is not Tensor or not x.is_cpu or x.dtype != torch.float32 or x.dim() != 4:
            return False
    return not _is_observed() and load().module is not None


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _forward(
    graph: Graph, tensors: tuple[Tensor, ...], wanted: Sequence[bool]
) -> tuple[Tensor, Any]:
    try:
        output, plan = native().cell_forward(graph, tensors, wanted, True)
    except ValueError as error:
        raise _RefusedError from error
    return torch.from_numpy(output), plan


class _NativeCell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, *tensors: Tensor) -> Tensor:
        output, ctx.plan = _forward(graph, tensors, ctx.needs_input_grad[1:])
        ctx.graph = graph
        # Saving the output lets autograd notice a change in place to what backward will read.
        ctx.save_for_backward(output if ctx.plan.keeps_output else None, *tensors)
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the native layers have no second derivative; "
                'call ogl_ext.layers.set_backend(model, "torch") to use create_graph=True'
            )
        plan, ctx.plan = ctx.plan, None
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        tensors = ctx.saved_tensors[1:]
        if plan is None:  # the graph was retained, and the first pass freed the activations
            _, plan = native().cell_forward(ctx.graph, tensors, ctx.needs_input_grad[1:], False)
        arrays = plan.backward(tensors, _channels_last(gradient))
        return None, *(None if array is None else torch.from_numpy(array) for array in arrays)


def run(graph: Graph, tensors: Sequence[Tensor]) -> Tensor | None:
    """The graph's output, or None if torch has to compute it, or to explain why it cannot."""
    arguments = (*map(_channels_last, tensors[: graph.inputs]), *tensors[graph.inputs :])
    try:
        if torch.is_grad_enabled():
            return _NativeCell.apply(graph, *arguments)
        return _forward(graph, arguments, [False] * len(arguments))[0]
    except _RefusedError:
        return None


def release_memory() -> int:
    """Return the kernels' cached activation memory to the system, and give its size in bytes."""
    module = load().module
    return 0 if module is None else module.release_cached_memory()
