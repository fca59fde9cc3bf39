import mmap
import sys

import pytest
import torch

from ogl_ext.kernels import native, plans


@pytest.fixture
def fast_target(target):
    if target.name not in (native().current_isa(), "cuda"):
        pytest.skip("too slow here; the smaller cases take the same branches")
    return target


def test_a_slot_of_25_million_floats(fast_target):
    torch.manual_seed(0)
    space, size = fast_target.space([25_000_001, 1], 2), 25_000_001
    first, second, probe = torch.rand(3, size, device=fast_target.device) - 0.3
    for vector in (first, second):
        space.update([vector, vector[:1]])
    space.project_([probe, None])
    stream = torch.stack([first, second]).double()
    exact = torch.linalg.eigvalsh(stream @ stream.T).flip(0).sqrt()
    torch.testing.assert_close(space.singular_values(0).double(), exact, rtol=1e-5, atol=0)
    assert (stream @ probe.double()).abs().max() < 1e-5 * exact[1] * probe.norm()
    assert space.basis(1).shape == (0, 1)


def test_thousands_of_slots(fast_target):
    torch.manual_seed(0)
    sizes = [2 + index % 97 for index in range(5000)]
    space = fast_target.space(sizes, 4)
    values = torch.randn(sum(sizes), device=fast_target.device)
    space.update(values.split(sizes))
    space.project_(values.split(sizes))
    assert values.abs().max() < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="reserves addresses as Linux does")
def test_offsets_beyond_32_bits(target):
    if target.name in ("twin", "cuda"):
        pytest.skip("it would need the 16 GB for real")
    # An idle first slot pushes the second one out. Its pages are never touched.
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, 4 * (2**32 + 128), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    rows = torch.frombuffer(memory, dtype=torch.float32)
    state = rows, torch.zeros(12, dtype=torch.float64), torch.zeros(2, 3, dtype=torch.int32)
    plan = plans.native().SpacePlan([(2**31, 2, 2), (64, 2, 2)], state)
    assert plan.update((None, torch.ones(64)))
    assert rows[2**32 :].square().sum() == pytest.approx(1)
    vector = torch.arange(64.0)
    assert plan.project((None, vector))
    torch.testing.assert_close(vector, torch.arange(64.0) - 31.5)
