"""What a step of the twin asks of a device: operations, waits and memory."""

import contextlib
import warnings

import pytest
import torch

from benchmarks.workloads import workload
from ogl_ext import FilteredSGD, GradientSpace, OrthogonalAdamW, OrthogonalSGD
from ogl_ext.kernels import tiles, twin
from python_tests.optim.stepping import everything_in, set_gradients
from python_tests.optim.watched_device import DEVICE, PeakMemory, WatchedDevice
from python_tests.torch_helpers import assert_identical

each_rule = pytest.mark.parametrize("kind", [OrthogonalSGD, OrthogonalAdamW])


@pytest.fixture(scope="module")
def path():
    """The shapes of 33 slots on one path of the paper's supernet, and of its plain layers."""
    darts = workload("one-path", paths=4)
    active = max(darts.active, key=len)
    chosen = [active[index * len(active) // 33] for index in range(33)]
    assert len(set(chosen)) == 33
    assert len({darts.sizes[slot] for slot in chosen}) >= 10
    return [darts.slots[slot] for slot in chosen], darts.plain


def ready(kind, path, device, **options):
    """An optimizer with gradients, with all that it reads on the device, and its slots."""
    slots = [[torch.ones(shape, device=device) for shape in slot] for slot in path[0]]
    protected = [weight for slot in slots for weight in slot]
    weights = protected + [torch.ones(shape, device=device) for shape in path[1]]
    if kind is FilteredSGD:
        depthwise = {w: len(w) for w in protected if w.dim() > 1 and w.shape[1] == 1}
        options |= {"protected": protected, "groups": depthwise}
    else:
        options["slots"] = slots
    optimizer = kind(weights, lr=torch.full((), 0.01, device=device), backend="torch", **options)
    optimizer.grad_scale = torch.full((), 2.0, device=device)
    optimizer.found_inf = torch.zeros((), dtype=torch.bool, device=device)
    set_gradients(weights, 0)
    return optimizer, slots


def watched_step(kind, path, has_float64=True, frozen=0, **options):
    with WatchedDevice(has_float64) as device:
        optimizer, slots = ready(kind, path, DEVICE, **options)
        for slot in slots[:frozen]:
            slot[0].grad = None
        device.reset()
        optimizer.step()
    return device


@each_rule
@pytest.mark.parametrize("options", [{"rank": 4}, {"rank": 16}, {"rank": 16, "commit": "manual"}])
def test_a_step_of_33_slots_makes_few_operations_and_one_read(path, kind, options):
    device = watched_step(kind, path, **options)
    assert device.operations.total() <= 220, device.operations
    assert (device.reads, device.uploads) == (1, 0)


@pytest.mark.parametrize("has_float64", [True, False])
def test_slots_with_a_frozen_tensor_share_one_more_read(path, has_float64):
    device = watched_step(OrthogonalAdamW, path, has_float64, frozen=10)
    assert device.operations.total() <= 400, device.operations
    assert device.reads == 2


def test_without_float64_only_small_matrices_travel(path):
    device = watched_step(OrthogonalAdamW, path, has_float64=False, rank=16)
    assert device.operations.total() <= 220, device.operations
    assert (device.reads, device.uploads) == (1, 2)


def test_matrices_too_large_for_the_batched_solver_go_to_the_host(path):
    device = watched_step(OrthogonalSGD, path, rank=32)
    assert "_linalg_eigh" not in device.operations
    assert device.reads == 1


@each_rule
def test_rank_0_neither_reads_nor_uploads(path, kind):
    device = watched_step(kind, path, rank=0)
    assert device.operations.total() <= 50, device.operations
    assert (device.reads, device.uploads) == (0, 0)


def test_one_channels_last_layer_does_not_split_up_the_work_on_the_others(path):
    with WatchedDevice() as device:
        optimizer, _ = ready(OrthogonalSGD, path, DEVICE, rank=0)
        layer = torch.ones(4, 4, 3, 3, device=DEVICE).contiguous(memory_format=torch.channels_last)
        optimizer.param_groups[0]["params"].append(layer)
        set_gradients([layer], 0)
        optimizer.step()
        device.reset()
        optimizer.step()
    assert device.operations.total() <= 25, device.operations


@pytest.mark.parametrize("commit", ["step", "manual"])
def test_the_filter_stacks_its_layers_and_makes_no_read(path, commit):
    device = watched_step(FilteredSGD, path, commit=commit)
    assert device.operations.total() <= 300, device.operations
    assert (device.reads, device.uploads) == (0, 0)


def test_a_gradient_space_solves_for_all_sizes_and_ranks_at_once():
    sizes = [3, 9, *range(100, 4000, 100)]
    with WatchedDevice() as device:
        space = GradientSpace(sizes, 4, DEVICE, "torch")
        vectors = [torch.ones(size, device=DEVICE) for size in sizes]
        for call, reads in ((space.update, 1), (space.project_, 0)):
            device.reset()
            call(vectors)
            assert device.operations.total() <= 300, device.operations
            assert (device.reads, device.uploads) == (reads, 0)


@pytest.mark.parametrize(("sizes", "copies"), [([400_000], 8), ([4000] * 100, 0)])
def test_working_memory_does_not_grow_with_the_bases(monkeypatch, sizes, copies):
    """With budgets a 64th of the real ones. A slot's own update may take some copies of it."""
    monkeypatch.setattr(tiles, "_LOADED_VALUES", tiles._LOADED_VALUES // 64)
    monkeypatch.setattr(twin, "_JOINED_WEIGHTS", twin._JOINED_WEIGHTS // 64)
    weights = [torch.ones(size) for size in sizes]
    optimizer = OrthogonalAdamW(weights, rank=16, backend="torch")
    set_gradients(weights, 0)
    with PeakMemory() as memory:
        optimizer.step()
    assert 0 < memory.peak < 2**22 + 4 * copies * max(sizes) < optimizer.nbytes


@contextlib.contextmanager
def synchronisations():
    found = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchron" in str(w.message)]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kind", "options", "most"),
    [
        (OrthogonalSGD, {"rank": 4}, 2),
        (OrthogonalAdamW, {"rank": 16}, 2),
        (OrthogonalSGD, {"rank": 32}, 2),
        (OrthogonalSGD, {"rank": 0}, 0),
        (OrthogonalAdamW, {"rank": 0}, 0),
        (FilteredSGD, {}, 0),
    ],
)
def test_synchronisations_on_a_gpu(path, kind, options, most):
    optimizer, _ = ready(kind, path, "cuda", **options)
    optimizer.step()
    with synchronisations() as found:
        optimizer.step()
    assert bool(most) <= len(found) <= most, found


@pytest.mark.cuda
@each_rule
def test_a_step_at_rank_0_replays_from_a_cuda_graph(path, kind):
    eager, captured = (ready(kind, path, "cuda", rank=0)[0] for _ in range(2))
    eager.step()
    captured.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for rate, skipped in [(0.5, False), (0.25, True), (0.125, False)]:
        for optimizer, step in ((eager, eager.step), (captured, graph.replay)):
            optimizer.param_groups[0]["lr"].fill_(rate)
            optimizer.found_inf.fill_(skipped)
            step()
    assert_identical(everything_in(captured), everything_in(eager))
