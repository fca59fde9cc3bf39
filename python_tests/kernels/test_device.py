"""What only a GPU can show. The numerical cases in python_tests/optim run on one too."""

import pytest
import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from ogl_ext import GradientSpace, OrthogonalAdamW, OrthogonalSGD
from ogl_ext.kernels import backend_info
from ogl_ext.spaces import Size, Task, get_space
from python_tests.torch_helpers import rng

pytestmark = pytest.mark.cuda
SIZES = 50, 11_392, 300_000


@pytest.fixture(params=[OrthogonalSGD, OrthogonalAdamW])
def kind(request):
    return request.param


def start(kind, device="cuda", **options):
    torch.manual_seed(0)
    weights = [torch.randn(size).to(device) for size in SIZES]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    stream = [torch.randn(20, size).to(device) for size in SIZES]
    return weights, stream, kind(weights, backend="native", **options)


def train(weights, stream, step):
    for index in range(20):
        for weight, gradients in zip(weights, stream, strict=True):
            weight.grad.copy_(gradients[index])
        step()
    return torch.cat(weights)


def reference(kind, **options):
    weights, stream, optimizer = start(kind, **options)
    return train(weights, stream, optimizer.step)


def test_the_self_test_passes():
    assert backend_info("cuda")["backend"] == "cuda"


def test_two_runs_are_bit_identical(kind):
    assert torch.equal(reference(kind), reference(kind))


def test_steps_follow_a_busy_side_stream(kind):
    weights, stream, optimizer = start(kind)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would overtake the copies
        result = train(weights, stream, optimizer.step)
    side.synchronize()
    assert torch.equal(result, reference(kind))


def test_a_captured_step_replays_with_a_rate_on_the_device(kind):
    rate = torch.tensor(1.0, device="cuda")
    weights, stream, optimizer = start(kind, lr=rate)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    rate.fill_(0.025)
    assert torch.equal(train(weights, stream, graph.replay), reference(kind, lr=0.025))


@pytest.mark.parametrize("active", ["one path", "all operations"])
def test_a_supernet_step_is_one_launch_with_no_copy_or_allocation(kind, active):
    space = get_space("darts")
    model = space.supernet(Task(10, 3, 32, 32), Size(8, 16)).cuda()
    optimizer = kind(model.parameters(), slots=model.slots(), backend="native")
    if active == "one path":
        path = space.sample(rng())
        model(torch.randn(4, 3, 32, 32, device="cuda"), path).sum().backward()
    else:
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
    optimizer.step()
    torch.cuda.synchronize()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        optimizer.step()
        torch.cuda.synchronize()
    on_device = [event for event in recording.events() if event.device_type == DeviceType.CUDA]
    names = [event.name for event in on_device if not event.name.startswith("Optimizer.step")]
    assert len(names) == 1
    assert "step_kernel" in names[0]
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_a_vector_on_the_wrong_device_raises():
    for home, away in (("cuda", "cpu"), ("cpu", "cuda")):
        with pytest.raises(ValueError, match=f"must be on {home}"):
            GradientSpace([4], 1, home).update([torch.ones(4, device=away)])


def test_the_optimizer_follows_its_model_to_the_gpu(kind):
    weights, stream, optimizer = start(kind, "cpu")
    for weight in weights:
        weight.grad = None
        weight.data = weight.data.cuda()
        weight.grad = torch.zeros_like(weight)
    assert torch.equal(train(weights, stream, optimizer.step), reference(kind))
    assert optimizer.space.backend == "cuda"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_need_not_be_on_the_current_device(kind):
    weights, stream, optimizer = start(kind, "cuda:1")
    torch.testing.assert_close(train(weights, stream, optimizer.step).cpu(), reference(kind).cpu())
    assert torch.cuda.current_device() == 0
