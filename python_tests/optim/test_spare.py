"""`spare`: how many directions are tracked beyond the rank."""

import copy

import pytest
import torch

from ogl_ext import GradientSpace, OrthogonalAdamW, OrthogonalSGD
from ogl_ext.errors import InputError
from ogl_ext.kernels import basis_bytes

each_optimizer = pytest.mark.parametrize("kind", [OrthogonalSGD, OrthogonalAdamW])


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("spare", [0, 1, 9])
def test_the_basis_is_that_of_an_svd_cut_to_rank_plus_spare(backend, spare):
    torch.manual_seed(0)
    space, kept = GradientSpace([70], 4, backend=backend, spare=spare), torch.empty(0, 70).double()
    for vector in torch.randn(30, 70) * 0.9 ** torch.arange(70):
        space.update([vector])
        _, values, directions = torch.linalg.svd(torch.cat([kept, vector[None]]), False)
        kept = (values[:, None] * directions)[: 4 + spare]
    torch.testing.assert_close(space.singular_values(0), values[:4].float())
    basis, expected = space.basis(0), directions[:4].float()
    torch.testing.assert_close(basis.T @ basis, expected.T @ expected, rtol=0, atol=1e-4)
    assert space.nbytes == basis_bytes([70], 4, spare)


def stepped(kind, weight=None, **options):
    weight = torch.nn.Parameter(torch.ones(3200)) if weight is None else weight
    optimizer = kind([weight], rank=4, **options)
    for _ in range(12):
        weight.grad = torch.randn(3200)
        optimizer.step()
    return optimizer


@each_optimizer
def test_the_default_keeps_six_more_rows_at_rank_4(kind):
    sizes = [stepped(kind, spare=spare).nbytes // (4 * 3200) for spare in (None, 0, 2)]
    assert sizes == [10, 4, 6]


@each_optimizer
def test_a_state_loads_only_with_as_many_rows(kind):
    saved = stepped(kind, spare=0)
    other = stepped(kind, spare=0)
    other.load_state_dict(saved.state_dict())
    for each in (other, copy.deepcopy(saved)):
        assert each.nbytes == saved.nbytes
        assert torch.equal(each.space.basis(0), saved.space.basis(0))
    stepped(kind, spare=6).load_state_dict(stepped(kind).state_dict())
    with pytest.raises(InputError, match="have spare=0, but these have the default spare"):
        stepped(kind).load_state_dict(saved.state_dict())
    with pytest.raises(InputError, match="have the default spare, but these have spare=0"):
        saved.space.load_state_dict(stepped(kind).space.state_dict())


def test_rank_0_tracks_nothing():
    assert GradientSpace([3200], 0, spare=5).nbytes == GradientSpace([3200], 0).nbytes


@pytest.mark.parametrize("spare", [-1, 253])
def test_an_impossible_count_is_refused(spare):
    with pytest.raises(InputError, match="at rank 4, choose one from 0 to 252"):
        GradientSpace([10], 4, spare=spare)
