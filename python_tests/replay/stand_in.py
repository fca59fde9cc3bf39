"""CUDA's stream capture, on the CPU: operations are recorded, and replayed on the same memory.

As on a GPU, recording changes no tensor, numbers from Python are fixed, and reading a value is
refused. Memory that the graph has not written yet, or that its pool has lent out, holds NaN.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ogl_ext.kernels.plans import NativeStepPlan
from ogl_ext.replay import capture

READS = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default


def alias(tensor):
    """The same memory, unknown to autograd."""
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(*place)


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    recording = None

    def __init__(self, pool):
        super().__init__()
        self.pool, self.launches, self.own, self.saved = pool, [], {}, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in READS:
            raise RuntimeError("called a synchronizing CUDA operation")
        held, held_keywords = tree_map_only(torch.Tensor, alias, (args, kwargs or {}))
        given = {address(tensor): tensor for tensor in tensors_in((held, held_keywords))}
        for at, tensor in given.items():
            if at not in self.own and at not in self.saved:
                self.saved[at] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = func(*args, **(kwargs or {}))
        made = {i: alias(t) for i, t in enumerate(tensors_in(result)) if address(t) not in given}
        self.own |= {address(tensor): tensor for tensor in made.values()}

        def launch():
            outputs = tensors_in(func(*held, **held_keywords))
            for index, tensor in made.items():
                tensor.copy_(outputs[index])

        if (made or func._schema.is_mutable) and func.namespace == "aten":
            self.launches.append(launch)
        return result

    def record(self, work):
        Graph.recording = self
        try:
            # The CPU's generator plays the device's, which a capture does not advance.
            with torch.random.fork_rng([]), self:
                work()
        finally:
            Graph.recording = None
            for storage, before in self.saved.values():
                storage.copy_(before)
            self.spoil()
        self.pool.append(self)

    def spoil(self):
        for tensor in self.own.values():
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)

    def replay(self):
        place = self.pool.index(self)
        for other in self.pool[: max(place - 1, 0)] + self.pool[place + 2 :]:
            other.spoil()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for launch in self.launches:
                launch()


def install(monkeypatch):
    def captured(work, device, pool):
        graph = Graph(pool.graphs)
        graph.record(work)
        return graph.replay

    class Pool:
        def __init__(self):
            self.graphs = []

    def step(plan, *arguments):
        """Our kernel gets its settings and its gradients' addresses by value."""
        if Graph.recording is None:
            return native_step(plan, *arguments)
        weights = [member.parameter for slot in plan._twin.slots for member in slot]
        with _disable_current_modes():
            gradients = [None if w.grad is None else alias(w.grad) for w in weights]

        def launch():
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            assert native_step(plan, *arguments)

        Graph.recording.launches.append(launch)
        return True

    native_step = NativeStepPlan.step
    monkeypatch.setattr(NativeStepPlan, "step", step)
    monkeypatch.setattr(capture, "_captured", captured)
    monkeypatch.setattr(capture, "new_pool", Pool)
    monkeypatch.setattr(capture, "is_available", lambda device: True)
    monkeypatch.setattr(capture, "has_room", lambda device: True)
