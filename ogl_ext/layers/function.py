"""Runs a described graph on the native kernels, as one step of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ogl_ext.kernels import load, native
from ogl_ext.layers import twin
from ogl_ext.layers.graph import Graph


class _RefusedError(Exception):
    """The kernels cannot run these tensors. Nothing has been changed."""


def _has_function_mode() -> bool:
    """A default device is such a mode too, but it changes no layer."""
    return not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def _is_observed() -> bool:
    """Whether something needs to see, or to change, each torch operation."""
    return bool(
        torch.jit.is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch._C._len_torch_dispatch_stack()
        or (torch._C._len_torch_function_stack() and _has_function_mode())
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


def is_channels_last(x: Tensor) -> bool:
    """Judged by strides, as torch's layers do: a single channel is contiguous in both layouts."""
    if x.dim() != 4 or not 0 < x.stride(1) < x.stride(2):
        return False
    (_, channels, height, width), (image, channel, row, pixel) = x.shape, x.stride()
    return channel * channels <= pixel and pixel * width <= row and row * height <= image


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _with_native_inputs(graph: Graph, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (*map(_channels_last, tensors[: graph.inputs]), *tensors[graph.inputs :])


def _is_batched(gradient: Tensor) -> bool:
    """Whether it stands for many gradients, as in a vectorised Jacobian."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or functorch.is_batchedtensor(gradient)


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
    def forward(ctx: Any, graph: Graph, layout: torch.memory_format, *tensors: Tensor) -> Tensor:
        output, ctx.plan = _forward(graph, tensors, ctx.needs_input_grad[2:])
        ctx.graph = graph
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            ctx.plan = None  # checkpointing or offloading, which are there to free the activations
        elif ctx.plan.keeps_output:
            ctx.output, ctx.output_version = output.detach(), output._version
        return output.to(memory_format=layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, ctx.plan = ctx.plan, None
        if plan is not None and plan.keeps_output:
            output, ctx.output = ctx.output, None
            if output._version != ctx.output_version:
                plan = None  # the caller has changed, in place, activations that it would read
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or _is_batched(gradient):
            return None, None, *twin.gradients(ctx.graph, tensors, wanted, gradient)
        # Hooks on saved tensors may give them back in another layout.
        tensors = _with_native_inputs(ctx.graph, tensors)
        if plan is None:  # also if the graph was retained, since a pass frees the activations
            _, plan = native().cell_forward(ctx.graph, tensors, wanted, False)
        arrays = plan.backward(tensors, _channels_last(gradient))
        return None, None, *(None if array is None else torch.from_numpy(array) for array in arrays)


def run(graph: Graph, tensors: Sequence[Tensor]) -> Tensor | None:
    """The graph's output, or None if torch has to compute it, or to explain why it cannot."""
    # Code after a stock layer counts on its layout: channels-last only if an input or weight is.
    layout = torch.channels_last if any(map(is_channels_last, tensors)) else torch.contiguous_format
    arguments = _with_native_inputs(graph, tensors)
    try:
        if torch.is_grad_enabled():
            return _NativeCell.apply(graph, layout, *arguments)
        return _forward(graph, arguments, [False] * len(arguments))[0].to(memory_format=layout)
    except _RefusedError:
        return None


def release_memory() -> int:
    """Return the kernels' cached activation memory to the system, and give its size in bytes."""
    module = load().module
    return 0 if module is None else module.release_cached_memory()
