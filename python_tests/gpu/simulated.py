"""A GPU for machines without one: it refuses what CUDA refuses, and notes when the host would wait.

Every tensor stays on the CPU. One that was sent to `cuda` has a tag on its storage, which its views
therefore share. The backward pass runs unwatched, and a gradient gets its owner's tag.
`test_simulated.py` holds these rules against a real GPU.
"""

import contextlib
import functools

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_BYTES = 2**33
_PLAIN = Tensor, torch.nn.Parameter


def _names(text):
    return frozenset(text.split())


_READS = _names(
    "item tolist bool int float complex index contains repr format is_nonzero equal allclose"
)
# The size of the result depends on the values, or a solver checks its status.
_HIDDEN_READS = _names(
    "nonzero argwhere masked_select unique unique_consecutive bincount cholesky_inverse inverse svd"
    " linalg_cholesky linalg_eigh linalg_eigvalsh linalg_inv linalg_pinv linalg_solve linalg_svd"
    " linalg_svdvals linalg_matrix_rank"
)
# These take a CPU tensor without dimensions as they take a number.
_TAKE_SCALARS = _names(
    "add sub mul div truediv floordiv floor_divide mod remainder pow eq ne lt le gt ge and or xor"
    " maximum minimum where lerp fill masked_fill"
)
# These look at no values, so their arguments may be anywhere.
_ANYWHERE = _names(
    "dim size stride numel len hash is_contiguous is_floating_point is_complex data_ptr"
    " storage_offset element_size untyped_storage device parse_to has_compatible_shallow_copy_type"
)
_SHAPED_LIKE = _names("view_as expand_as reshape_as")
_FROM_DATA = _names("tensor as_tensor asarray new_tensor")


def _tags(tensor):
    """A sparse tensor has no storage, and so no tags. Nor has anything that is not a tensor."""
    if type(tensor) in _PLAIN and tensor.layout is torch.strided:
        return tensor.untyped_storage().__dict__
    return {}


def _is_tagged(tensor, tag="on_gpu"):
    return tag in _tags(tensor)


def _tag(tensor, tag="on_gpu"):
    _tags(tensor)[tag] = True
    return tensor


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _refuse_mixture(name):
    raise RuntimeError(
        f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu"
    )


class SimulatedGpu(TorchFunctionMode):
    """`waits` gets the name of each host read and of each blocking copy.

    Where torch's own count is in doubt, it errs towards a wait: every copy to the host counts, and
    so does every copy from memory that is not pinned. Only a huge `torch.empty` exhausts it.
    """

    def __init__(self):
        super().__init__()
        self.waits = []
        self._rules = {}

    def watching(self):
        return contextlib.nullcontext()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in self._rules:
            self._rules[func] = self._rule_of(func)
        return self._rules[func](*args, **(kwargs or {}))

    def _rule_of(self, func):
        full = getattr(func, "__name__", "")
        if full in ("__get__", "__set__", "__delete__"):
            field = getattr(func.__self__, "__name__", "")
            rule = getattr(self, f"_{full.strip('_')}_{field}", None)
            return functools.partial(rule, func) if rule else func
        name = full.strip("_").removeprefix("foreach_")
        is_special = full.endswith("__")
        if name in _ANYWHERE:
            return func
        if rule := getattr(self, f"_call_{name}", None):
            return functools.partial(rule, func)
        in_place = full.endswith("_") and not is_special
        if is_special and name[0] in "ir" and name[1:] in _TAKE_SCALARS:  # as in __iadd__
            name, in_place = name[1:], name[0] == "i"
        converts = name in ("bool", "int", "float") and not is_special
        waits = name in _READS | _HIDDEN_READS and not converts
        return functools.partial(self._compute, func, name, in_place, waits)

    def _compute(self, func, name, in_place, waits, /, *args, **kwargs):
        tensors = _tensors((*args, *kwargs.values()))
        if name in _SHAPED_LIKE:
            del tensors[1:]
        on_cpu = [tensor for tensor in tensors if not _is_tagged(tensor)]
        on_gpu = len(on_cpu) < len(tensors)
        if name in _FROM_DATA or kwargs.get("device") is not None:
            return self._create(func, name, on_gpu, args, kwargs)
        if not on_gpu:
            return func(*args, **kwargs)
        if on_cpu:
            # What is written to, and a mask, must be on the device whatever their size.
            fixed = _tensors([kwargs.get("out"), *args[: in_place + (name == "masked_fill")]])
            fixed += args[1:2] if name == "masked_fill" else []
            are_scalars = name in _TAKE_SCALARS and not any(tensor.dim() for tensor in on_cpu)
            if not are_scalars or not all(map(_is_tagged, fixed)):
                _refuse_mixture(name)
        numbers = [kwargs.get("alpha"), kwargs.get("value"), *args[2:3] * (name == "masked_fill")]
        is_search = name == "where" and len(tensors) == len(args) == 1
        sends_scalar = name == "where" and on_cpu
        if waits or is_search or sends_scalar or any(map(_is_tagged, numbers)):
            self.waits.append(name)
        return self._run_on_gpu(func, args, kwargs)

    def _create(self, func, name, from_gpu, args, kwargs):
        """A call that names its device, or makes a tensor of data."""
        data = args[name == "new_tensor"] if name in _FROM_DATA and args else None
        if (device := kwargs.get("device")) is None:
            device = GPU if _is_tagged(args[0]) else CPU
        elif _is_gpu(device):
            kwargs["device"] = CPU
        to_gpu = _is_gpu(device)
        if isinstance(data, Tensor):
            return self._moved(func(*args, **kwargs), data, to_gpu, non_blocking=False)
        if data is not None and (to_gpu or (from_gpu and _tensors([data]))):
            self.waits.append(name)
            return _tag(func(*args, **kwargs).clone()) if to_gpu else func(*args, **kwargs)
        return self._run_on_gpu(func, args, kwargs) if to_gpu else self._on_host(func, args, kwargs)

    def _on_host(self, func, args, kwargs):
        if kwargs.pop("pin_memory", False):
            return _tag(func(*args, **kwargs), "pinned")
        return func(*args, **kwargs)

    def _run_on_gpu(self, func, args, kwargs):
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if func is torch.empty and func(*args, **kwargs | {"device": "meta"}).nbytes > _BYTES:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        result = func(*args, **kwargs)
        for tensor in _tensors([result]):
            _tag(tensor)
        return result

    def _moved(self, result, source, to_gpu, non_blocking):
        if _is_tagged(source) != to_gpu:
            self._note_copy(source, non_blocking)
            if result.untyped_storage() is source.untyped_storage():
                result = result.clone()
        return _tag(result) if to_gpu else result

    def _note_copy(self, source, non_blocking):
        if _is_tagged(source):
            self.waits.append("copy to the host")
        elif source.numel() and not (non_blocking and _is_tagged(source, "pinned")):
            self.waits.append("copy to the device")

    def _call_to(self, func, tensor, *args, **kwargs):
        to_gpu, first = _is_tagged(tensor), args[0] if args else None
        if isinstance(first, Tensor):
            to_gpu = _is_tagged(first)
        elif isinstance(first, str | torch.device):
            to_gpu = _is_gpu(first)
            args = (CPU if to_gpu else first, *args[1:])
        elif kwargs.get("device") is not None and (to_gpu := _is_gpu(kwargs["device"])):
            kwargs["device"] = CPU
        flags = [value for value in args if isinstance(value, bool)]
        non_blocking = kwargs.get("non_blocking", any(flags[:1]))
        return self._moved(func(tensor, *args, **kwargs), tensor, to_gpu, non_blocking)

    def _call_cuda(self, func, tensor, device=None, non_blocking=False):
        return self._moved(tensor, tensor, True, non_blocking)

    def _call_cpu(self, func, tensor, **kwargs):
        return self._moved(func(tensor, **kwargs), tensor, False, False)

    def _call_type_as(self, func, tensor, other):
        return self._moved(func(tensor, other), tensor, _is_tagged(other), False)

    def _call_copy(self, func, targets, sources, non_blocking=False):
        for target, source in zip(_tensors([targets]), _tensors([sources]), strict=False):
            if _is_tagged(target) != _is_tagged(source):
                self._note_copy(source, non_blocking)
        return func(targets, sources)

    def _call_pin_memory(self, func, tensor):
        if _is_tagged(tensor):
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        return tensor if _is_tagged(tensor, "pinned") else _tag(tensor.clone(), "pinned")

    def _call_is_pinned(self, func, tensor):
        return _is_tagged(tensor, "pinned")

    def _call_numpy(self, func, tensor, *args, **kwargs):
        if _is_tagged(tensor):
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy.")
            self.waits.append("numpy")
        return func(tensor, *args, **kwargs)

    _call_array = _call_numpy

    def _call_getitem(self, func, tensor, index):
        self._check_index(tensor, index)
        result = func(tensor, index)
        return _tag(result) if _is_tagged(tensor) else result

    def _call_setitem(self, func, tensor, index, value):
        is_number = not isinstance(value, Tensor)
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
        if is_mask and is_number and _is_tagged(index) and _is_tagged(tensor):
            return func(tensor, index, value)  # torch fills under the mask
        scatters = self._check_index(tensor, index)
        if _is_tagged(tensor) != _is_tagged(value):
            is_scalar = is_number or not (value.dim() or _is_tagged(value))
            if scatters and not is_scalar:
                _refuse_mixture("index_put_")
            if scatters or not is_scalar or not tensor[index].dim():  # or else it is a fill
                self.waits.append("setitem")
        return func(tensor, index, value)

    def _check_index(self, tensor, index):
        """Returns whether the index gathers elements, and so gives no view."""
        gathers, on_gpu = False, _is_tagged(tensor)
        for part in index if isinstance(index, tuple) else (index,):
            if isinstance(part, slice):
                self.waits += ["index" for end in (part.start, part.stop) if _is_tagged(end)]
            elif isinstance(part, Tensor) and not part.dim():  # it is read as a number
                self.waits += ["index"] * _is_tagged(part)
            elif hasattr(part, "__len__"):
                gathers = True
                if _is_tagged(part) and not on_gpu:
                    raise RuntimeError("indices should be either on cpu or on the same device")
                if on_gpu and (not _is_tagged(part) or part.dtype == torch.bool):
                    self.waits.append("index")
        return gathers

    def _call_conv2d(self, func, images, weight, *args, **kwargs):
        if _is_tagged(images) and weight.shape[2:] == (1, 1):
            # The fault that layers/workarounds.py avoids on a CPU would strike here too.
            usual = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
            images, weight = (self._like(usual(each), each) for each in (images, weight))
        return self._compute(func, "conv2d", False, False, images, weight, *args, **kwargs)

    def _call_grad(self, func, outputs, inputs, *args, **kwargs):
        gradients = func(outputs, inputs, *args, **kwargs)
        return tuple(map(self._like, gradients, _tensors([inputs]), strict=True))

    def _like(self, tensor, owner):
        return _tag(tensor) if _is_tagged(owner) else tensor

    def _get_grad(self, func, tensor):
        return self._like(func(tensor), tensor)

    def _set_grad(self, func, tensor, gradient):
        if gradient is not None and _is_tagged(gradient) != _is_tagged(tensor):
            _refuse_mixture("grad")
        return func(tensor, gradient)

    def _get_device(self, func, tensor):
        return GPU if _is_tagged(tensor) else func(tensor)

    def _get_is_cuda(self, func, tensor):
        return _is_tagged(tensor)

    def _get_is_cpu(self, func, tensor):
        return func(tensor) and not _is_tagged(tensor)


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu" if device_type == "cuda" else device_type, *args, **kwargs)


@contextlib.contextmanager
def simulated_gpu(patch):
    """Within it, torch sees one GPU. `patch` is pytest's `monkeypatch`."""
    gpu = SimulatedGpu()
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "get_device_name": lambda device=None: "Simulated GPU",
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: gpu.waits.append("synchronize"),
        "mem_get_info": lambda device=None: (_BYTES, _BYTES),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        # Both devices draw from the CPU's generator.
        "default_generators": (torch.default_generator,),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    for name, stand_in in stand_ins.items():
        patch.setattr(torch.cuda, name, stand_in)
    # Torch's optimizers would ask the driver whether a graph is being captured.
    patch.setattr(torch.accelerator, "is_available", lambda: False)
    patch.setattr(torch, "autocast", _Autocast)
    with gpu:
        yield gpu
