"""A stand-in for a GPU that computes on the CPU, and counts what would be slow on a real one."""

import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE = torch.device("meta")  # the one name besides "cpu" that every build of torch accepts
# These read a value, a solver's status, or the size of their result.
_READS = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2),
    *(aten._linalg_eigh, aten._linalg_svd, aten._linalg_check_errors, aten.repeat_interleave),
}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.contents = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("a tensor was used outside of its WatchedDevice")


class WatchedDevice(TorchDispatchMode):
    """While it is active, `DEVICE` holds values. Operations on the CPU alone are not counted."""

    def __init__(self, has_float64=True):
        super().__init__()
        self._has_float64 = has_float64
        self.reset()

    def reset(self):
        self.operations, self.reads, self.uploads = Counter(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        from_device = any(isinstance(tensor, OnDevice) for tensor in tensors)
        to_device = kwargs["device"] == DEVICE if kwargs.get("device") else from_device
        if not from_device and not to_device:
            return function(*args, **kwargs)
        if name is aten._foreach_copy_ and args[0][0].device != args[1][0].device:
            with self:  # torch then copies one pair at a time
                for target, source in zip(*args[:2], strict=True):
                    target.copy_(source)
            return None
        if name is aten.copy_:
            from_device, to_device = isinstance(args[1], OnDevice), isinstance(args[0], OnDevice)
        if name in (aten.copy_, aten._to_copy):
            self.reads += not to_device
            self.uploads += not from_device
        else:
            self.reads += name in _READS
            strays = [t for t in tensors if not isinstance(t, OnDevice) and (t.dim() or t.is_meta)]
            assert not strays, f"{function} mixes devices"
        if not function.is_view and name is not aten._unsafe_view:
            self.operations[name.__name__] += _launches(name.__name__, args)

        inner_args, inner_kwargs = tree_map_only(OnDevice, lambda t: t.contents, (args, kwargs))
        if kwargs.get("device"):
            inner_kwargs["device"] = torch.device("cpu")
        result = function(*inner_args, **inner_kwargs)
        if not to_device or result is None:
            return result
        result = tree_map_only(torch.Tensor, self._placed, result)
        return return_and_correct_aliasing(function, args, kwargs, result)

    def _placed(self, values):
        if values.dtype == torch.float64 and not self._has_float64:
            raise TypeError("this device has no float64")
        return OnDevice(values)


def _launches(name, args):
    """CUDA does a `_foreach` operation tensor by tensor, unless each pair is laid out alike."""
    if not name.startswith("_foreach") or not isinstance(args[1], list | tuple):
        return 1
    alike = all(
        a.is_contiguous() and b.is_contiguous() and (a.shape, a.dtype) == (b.shape, b.dtype)
        for a, b in zip(*args[:2], strict=True)
    )
    return 1 if alike else len(args[0])


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made under it have held at once."""

    def __init__(self):
        super().__init__()
        self.peak = self._held = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            for storage in _storages(result) - _storages((args, kwargs)):
                self._held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
            self.peak = max(self.peak, self._held)
        return result

    def _free(self, nbytes):
        self._held -= nbytes


def _storages(tree):
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}
