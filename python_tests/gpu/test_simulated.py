"""What torch does with each mixture of devices. The simulated GPU and a real one must agree."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from python_tests.torch_helpers import rng

# Each gives a tensor on the GPU, and the host does not wait.
FREE = {
    "a view": lambda t: t.gpu.T[1:].detach(),
    "a CPU scalar": lambda t: t.gpu * t.cpu_scalar,
    "a CPU scalar first": lambda t: t.cpu_scalar - t.gpu,
    "a CPU scalar in place": lambda t: t.gpu.add_(t.cpu_scalar),
    "where with a CPU scalar": lambda t: torch.where(t.gpu > 0, t.gpu, t.cpu_scalar),
    "zeros": lambda t: torch.zeros(2, device="cuda"),
    "full": lambda t: torch.full((), 2.0, device=t.gpu.device),
    "zeros_like": lambda t: torch.zeros_like(t.gpu),
    "new_ones": lambda t: t.gpu.new_ones(2),
    "rand": lambda t: torch.rand(2, device="cuda"),
    "a cast": lambda t: t.gpu.to(torch.float64).float().bool(),
    "to the same device": lambda t: torch.as_tensor(t.gpu, device="cuda").to("cuda"),
    "view_as": lambda t: t.gpu.view_as(t.cpu),
    "GPU indices": lambda t: t.gpu[t.gpu_indices],
    "a pinned copy": lambda t: t.cpu.pin_memory().to("cuda", non_blocking=True),
    "a pinned copy_": lambda t: t.gpu.copy_(t.cpu.pin_memory(), non_blocking=True),
    "filling a row": lambda t: t.gpu.__setitem__(0, 1.0) or t.gpu,
    "deepcopy": lambda t: copy.deepcopy(t.gpu),
    "a parameter": lambda t: nn.Parameter(t.gpu),
    "cholesky_ex": lambda t: torch.linalg.cholesky_ex(t.gpu).L,
    "a gradient": lambda t: t.gpu.requires_grad_().sum().backward() or t.gpu.grad,
    "autograd.grad": lambda t: torch.autograd.grad(t.gpu.requires_grad_().sum(), t.gpu)[0],
}
# Each makes the host wait, and gives a tensor on this device, or no tensor.
WAITING = {
    "item": (None, lambda t: t.gpu_scalar.item()),
    "tolist": (None, lambda t: t.gpu.tolist()),
    "bool": (None, lambda t: bool(t.gpu_scalar)),
    "float": (None, lambda t: float(t.gpu_scalar)),
    "format": (None, lambda t: f"{t.gpu_scalar:.1f}"),
    "equal": (None, lambda t: torch.equal(t.gpu, t.gpu + 1)),
    "cpu": ("cpu", lambda t: t.gpu.cpu()),
    "to a CPU tensor's place": ("cpu", lambda t: t.gpu.to(t.cpu)),
    "copy_ to the host": ("cpu", lambda t: t.cpu.copy_(t.gpu)),
    "a GPU number as a CPU index": ("cpu", lambda t: t.cpu[t.gpu_indices[0]]),
    "cuda": ("cuda", lambda t: t.cpu.cuda()),
    "to": ("cuda", lambda t: t.cpu.to("cuda", torch.float64)),
    "a blocking pinned copy": ("cuda", lambda t: t.cpu.pin_memory().to("cuda")),
    "copy_ to the device": ("cuda", lambda t: t.gpu.copy_(t.cpu)),
    "tensor": ("cuda", lambda t: torch.tensor([1.0], device="cuda")),
    "new_tensor": ("cuda", lambda t: t.gpu.new_tensor(1.0)),
    "as_tensor": ("cuda", lambda t: torch.as_tensor(t.cpu, device="cuda")),
    "a module": ("cuda", lambda t: nn.Linear(2, 2).to("cuda").weight),
    "CPU indices": ("cuda", lambda t: t.gpu[t.cpu_indices]),
    "a list of indices": ("cuda", lambda t: t.gpu[[1, 0]]),
    "a mask": ("cuda", lambda t: t.gpu[t.gpu > 0]),
    "setting one element": ("cuda", lambda t: t.gpu.__setitem__((0, 0), 1.0) or t.gpu),
    "setting a row": ("cuda", lambda t: t.gpu.__setitem__(0, t.cpu[0]) or t.gpu),
    "nonzero": ("cuda", lambda t: t.gpu.nonzero()),
    "eigh": ("cuda", lambda t: torch.linalg.eigh(t.gpu)[0]),
    "cholesky": ("cuda", lambda t: torch.linalg.cholesky(t.gpu)),
}
REFUSED = {
    "add": lambda t: t.gpu + t.cpu,
    "one element is no scalar": lambda t: t.gpu * t.cpu_scalar[None],
    "a GPU scalar": lambda t: t.cpu * t.gpu_scalar,
    "into a CPU scalar": lambda t: t.cpu_scalar.add_(t.gpu_scalar),
    "stacking scalars": lambda t: torch.stack([t.gpu_scalar, t.cpu_scalar]),
    "cat": lambda t: torch.cat([t.gpu, t.cpu]),
    "matmul": lambda t: t.gpu @ t.cpu,
    "out": lambda t: torch.add(t.gpu, 1, out=t.cpu),
    "a CPU mask": lambda t: t.gpu.masked_fill(t.cpu > 0, 0),
    "GPU indices": lambda t: t.cpu[t.gpu_indices],
    "index_select": lambda t: t.gpu.index_select(0, t.cpu_indices),
    "labels": lambda t: functional.cross_entropy(t.gpu, t.cpu_indices),
    "a module": lambda t: nn.Conv2d(1, 1, 1)(t.gpu[None, None]),
    "a gradient": lambda t: setattr(t.gpu, "grad", t.cpu),
    "numpy": lambda t: t.gpu.numpy(),
    "pinning": lambda t: t.gpu.pin_memory(),
    "a CPU generator": lambda t: torch.rand(2, device="cuda", generator=rng()),
    "a CPU generator in place": lambda t: t.gpu.normal_(generator=rng()),
}


@pytest.fixture
def tensors(gpu):
    on_cpu = {"": torch.eye(2), "_scalar": torch.tensor(2.0), "_indices": torch.tensor([1, 0])}
    on_gpu = {f"gpu{name}": tensor.cuda() for name, tensor in on_cpu.items()}
    return SimpleNamespace(**on_gpu, **{f"cpu{name}": tensor for name, tensor in on_cpu.items()})


def outcome(gpu, case, tensors):
    """The result's device, and whether the host waited."""
    gpu.waits.clear()
    with gpu.watching():
        result = case(tensors)
    return result.device.type if torch.is_tensor(result) else None, bool(gpu.waits)


@pytest.mark.parametrize("case", FREE)
def test_what_needs_no_wait(gpu, tensors, case):
    assert outcome(gpu, FREE[case], tensors) == ("cuda", False)


@pytest.mark.parametrize("case", WAITING)
def test_what_makes_the_host_wait(gpu, tensors, case):
    device, function = WAITING[case]
    assert outcome(gpu, function, tensors) == (device, True)


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_refused(tensors, case):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|cuda"):
        REFUSED[case](tensors)


def test_a_copy_is_apart_from_its_source(tensors):
    tensors.cpu.cuda().zero_()
    tensors.gpu.cpu().zero_()
    assert (tensors.cpu.is_cpu, tensors.cpu.is_cuda) == (tensors.gpu.is_cuda, tensors.gpu.is_cpu)
    assert tensors.cpu.tolist() == tensors.gpu.tolist() == [[1, 0], [0, 1]]


def test_autocast_lowers_the_precision(tensors):
    with torch.autocast("cuda", torch.bfloat16):
        assert (tensors.gpu @ tensors.gpu).dtype == torch.bfloat16


def test_memory_runs_out(gpu):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**40, device="cuda")
