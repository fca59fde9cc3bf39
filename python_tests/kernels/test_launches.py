"""How the CUDA back end packs slots into launches: on the emulator, and on a GPU."""

import contextlib

import pytest
import torch

from ogl_ext import FilteredSGD, OrthogonalAdamW, OrthogonalSGD
from ogl_ext.kernels.self_test import self_test_problem
from ogl_ext.spaces import Size, Task, get_space
from python_tests.kernels.emulator import emulated
from python_tests.torch_helpers import rng

# The sizes of each slot's tensors, the rank, the parameter groups, and the launches of one step.
PACKINGS = {
    "many slots": ([[3]] * 800, 1, 1, 2),
    "many tensors": ([[1] * 1000] * 3, 2, 1, 2),
    "many groups": ([[5, 6]] * 40, 2, 80, 2),
    "large and small": ([[40_000], [9], [20_000, 13_000]], 2, 1, 6),
    "large and plain": ([[100_000], [1]], 0, 2, 1),
    "one slot of too many tensors": ([[1] * 2500, [9]], 2, 1, 1),
    "one slot of too many groups": ([[2] * 70, [9]], 2, 71, 1),
}


def trained(sizes, rank, groups, device="cpu", steps=2, kind=OrthogonalSGD):
    generator = rng()
    slots = [[torch.randn(n, generator=generator).to(device) for n in slot] for slot in sizes]
    weights = [weight for slot in slots for weight in slot]
    optimizer = kind(
        [{"params": weights[g::groups], "lr": 1 / (2 + g)} for g in range(groups)],
        rank=rank,
        slots=slots,
        backend="native",
    )
    for _ in range(steps):
        for weight in weights:
            weight.grad = torch.randn(weight.shape, generator=generator).to(device)
        optimizer.step()
    return torch.cat(weights).cpu()


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, OrthogonalSGD) for name in PACKINGS]
    + [(name, OrthogonalAdamW) for name in ("many tensors", "many groups", "large and plain")],
)
def test_emulated_packing_agrees_with_the_cpu(name, kind):
    *case, launches = PACKINGS[name]
    with emulated() as library:
        before = library.launches()
        result = trained(*case, kind=kind)
        assert library.launches() - before == 2 * launches
    torch.testing.assert_close(result, trained(*case, kind=kind))


@pytest.mark.cuda
@pytest.mark.parametrize("name", PACKINGS)
@pytest.mark.parametrize("kind", [OrthogonalSGD, OrthogonalAdamW])
def test_packing_on_a_gpu_agrees_with_the_cpu(name, kind):
    case = PACKINGS[name][:-1]
    torch.testing.assert_close(trained(*case, device="cuda", kind=kind), trained(*case, kind=kind))


@pytest.mark.parametrize(
    ("kind", "rank", "steps"),
    [(OrthogonalSGD, 2, 17), (OrthogonalAdamW, 2, 3), (OrthogonalAdamW, 0, 3)],
)
def test_the_order_of_blocks_and_threads_changes_no_bit(kind, rank, steps):
    results = []
    with emulated() as library, contextlib.ExitStack() as stack:
        stack.callback(library.run_backwards, False)
        for backwards in (False, True):
            library.run_backwards(backwards)
            results.append(trained([[3000, 7], [40_000], [50]], rank, 2, steps=steps, kind=kind))
    assert torch.equal(*results)


@pytest.mark.parametrize("method", ["ogl", "adamw", "ogl-filter"])
def test_one_emulated_launch_covers_every_operation_of_the_darts_supernet(method):
    # The paper's depth gives its number of tensors; fewer channels only make it quicker.
    model = get_space("darts").supernet(Task(10, 3, 32, 32), Size(8, 2))
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    with emulated() as library:
        if method == "ogl-filter":
            optimizer = FilteredSGD(model.parameters())
        else:
            kind = OrthogonalSGD if method == "ogl" else OrthogonalAdamW
            optimizer = kind(model.parameters(), slots=model.slots())
        before = library.launches()
        optimizer.step()
        assert library.launches() - before == (2 if method == "ogl-filter" else 1)


def test_the_self_test_passes_on_the_emulator_and_runs_all_four_kernels():
    with emulated() as library:
        before = library.launches()
        assert self_test_problem(torch.device("cpu")) is None
        assert library.launches() - before == (12 + 3 * 5) + (3 + 2 * 5)  # SGD, then AdamW
