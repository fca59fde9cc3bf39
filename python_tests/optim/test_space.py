import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ogl_ext import GradientSpace
from ogl_ext.errors import InputError
from ogl_ext.kernels import basis_bytes
from ogl_ext.kernels.bases import SlotShape
from python_tests.optim.oracle import (
    StreamingSvd,
    array,
    orthonormal,
    orthonormality_error,
    rounded,
    share_inside,
)
from python_tests.torch_helpers import assert_identical


def fed(target, stream, rank):
    space = target.space([stream.shape[1]], rank)
    for vector in target.tensor(stream):
        space.update([vector])
    return space


def snapshot(space):
    return {k: v.clone() for k, v in space.state_dict().items() if torch.is_tensor(v)}


@pytest.mark.parametrize(
    ("size", "rank", "true_rank"),
    [(2, 1, 1), (33, 4, 3), (257, 4, 4), (2100, 16, 16), (300, 64, 64), (70_001, 3, 3)],
)
def test_a_stream_of_low_rank_gives_the_exact_svd(target, size, rank, true_rank):
    rng = np.random.default_rng(size)
    mixing = rng.standard_normal((2 * true_rank + 3, true_rank)) * np.geomspace(1, 0.05, true_rank)
    stream = rounded(mixing @ orthonormal(rng, true_rank, size))
    space = fed(target, stream, rank)
    _, values, rows = np.linalg.svd(stream, full_matrices=False)
    basis, exact = array(space.basis(0)), rows[:true_rank]
    assert basis.shape == exact.shape
    assert np.linalg.norm(basis - basis @ exact.T @ exact, 2) < 1e-4
    np.testing.assert_allclose(array(space.singular_values(0)), values[:true_rank], rtol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(stream @ basis.T, axis=0), values[:true_rank], 1e-4)


@pytest.mark.parametrize(
    ("rank", "ratio"), [(1, 0.95), (4, 0.95), (4, 0.7), (16, 0.95), (64, 0.95)]
)
def test_a_full_rank_stream_captures_98_percent_of_the_best_energy(target, rank, ratio):
    rng, size, length = np.random.default_rng(rank), 140, 200
    values = ratio ** np.arange(size)
    stream = orthonormal(rng, size, length).T * values @ orthonormal(rng, size, size)
    basis = array(fed(target, stream, rank).basis(0))
    assert np.square(stream @ basis.T).sum() >= 0.98 * np.square(values[:rank]).sum()


@pytest.mark.parametrize(("rank", "kind"), [(4, "noise"), (16, "growing"), (4, "nearly inside")])
def test_the_basis_stays_orthonormal_over_100_000_updates(target, rank, kind):
    rng, size = np.random.default_rng(0), 70
    updates = 300 if target.is_slow else 100_000
    stream = rng.standard_normal((updates, size))
    if kind == "growing":  # new vectors keep replacing the whole basis
        stream *= np.geomspace(1e-15, 1e15, updates)[:, None]
    if kind == "nearly inside":
        stream = 1e-5 * stream + stream[:, :rank] @ orthonormal(rng, rank, size)
    basis = array(fed(target, stream, rank).basis(0))
    assert len(basis) == rank
    assert orthonormality_error(basis) < 1e-4


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_zero_repeated_and_opposite_vectors_give_the_right_rank(target, scale):
    a, b = np.random.default_rng(0).standard_normal((2, 45)) * scale
    space = target.space([45], 8)
    for vector, rank in [(0 * a, 0), (a, 1), (a, 1), (-a, 1), (0 * a, 1), (b, 2), (a - 3 * b, 2)]:
        space.update([target.tensor(vector)])
        basis = array(space.basis(0))
        assert basis.shape == (rank, 45)
        assert orthonormality_error(basis) < 1e-5
    exact = np.linalg.svd([a, a, a, b, a - 3 * b], compute_uv=False)[:2]
    np.testing.assert_allclose(array(space.singular_values(0)), exact, rtol=1e-4)


def test_equal_singular_values_give_an_orthonormal_basis(target):
    space = fed(target, np.vstack([np.eye(40)[:20]] * 3), 16)
    basis = array(space.basis(0))
    assert len(basis) == 16
    assert orthonormality_error(basis) < 1e-5
    assert np.abs(basis[:, 20:]).max() < 1e-5


@pytest.mark.parametrize("exponents", [(-15, 15), (15, -15), (0, -15, 15, 0, 15)])
def test_mixed_scales_keep_the_strongest_directions(target, exponents):
    stream = np.random.default_rng(0).standard_normal((len(exponents), 50))
    stream *= 10.0 ** np.array(exponents)[:, None]
    basis = array(fed(target, stream, 4).basis(0))
    assert len(basis) == exponents.count(15)  # the others are below its rounding error
    assert orthonormality_error(basis) < 1e-5
    assert share_inside(basis, stream[exponents.index(15)]) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 3e38])
def test_a_non_finite_vector_changes_no_basis(target, value):
    space = fed(target, np.random.default_rng(0).standard_normal((15, 40)), 4)
    before = snapshot(space)
    vector = target.tensor(np.ones(40))
    vector[[3, 39]] = value
    space.update([vector])
    assert_identical(snapshot(space), before)


@pytest.mark.parametrize("size", [100, 70_001])
@pytest.mark.parametrize("outside", [1, 1e-2, 1e-5])
@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_projection_removes_even_a_dominant_part_inside(target, size, outside, scale):
    rng = np.random.default_rng(0)
    space = fed(target, rng.standard_normal((6, size)), 4)
    basis = array(space.basis(0))
    vector = rounded(scale * (basis.sum(0) + outside * orthonormal(rng, 1, size)[0]))
    result = target.tensor(vector)
    space.project_([result])
    assert share_inside(basis, array(result)) < (1e-4 if outside > 1e-3 else 1e-2)
    assert np.linalg.norm(array(result) - (vector - basis @ vector @ basis)) < 2e-6 * scale


@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(0, 70) | st.integers(1000, 2200), min_size=1, max_size=4),
    rank=st.sampled_from([0, 1, 2, 5, 16, 19]),
    seed=st.integers(0, 99),
)
def test_ragged_slots_follow_float64_whichever_are_active(target, sizes, rank, seed):
    rng, space = np.random.default_rng(seed), target.space(sizes, rank)
    oracles = [StreamingSvd(*SlotShape.of(size, rank)) for size in sizes]
    for _ in range(28):
        vectors = [rounded(rng.standard_normal(n)) if rng.random() < 0.8 else None for n in sizes]
        tensors = [None if vector is None else target.tensor(vector) for vector in vectors]
        space.update(tensors)
        for oracle, vector, tensor in zip(oracles, vectors, tensors, strict=True):
            if vector is not None:
                assert np.array_equal(array(tensor), vector)
                oracle.update(vector)
    probes = [rounded(rng.standard_normal(size)) for size in sizes]
    results = [target.tensor(probe) for probe in probes]
    space.project_(results)
    for slot, oracle in enumerate(oracles):
        assert len(space.basis(slot)) == min(rank, sizes[slot] // 2, len(oracle.values))
        expected = oracle.values[: oracle.limit]
        np.testing.assert_allclose(array(space.singular_values(slot)), expected, rtol=1e-4)
        np.testing.assert_allclose(array(results[slot]), oracle.project(probes[slot]), atol=1e-3)


def test_memory_is_fixed_and_known_beforehand(target):
    space = target.space([100, 7], 4)

    def addresses():
        return [value.data_ptr() for value in space.state_dict().values() if torch.is_tensor(value)]

    before = addresses()
    for seed in range(20):
        space.update([target.tensor(np.random.default_rng(seed).random(100)), None])
    assert space.nbytes == basis_bytes([100, 7], 4)
    assert addresses() == before


def test_copies_and_other_back_ends_continue_from_a_saved_state(target):
    stream = np.random.default_rng(0).standard_normal((40, 50))
    space = fed(target, stream[:20], 4)
    twin = GradientSpace([50], 4, backend="torch")
    twin.load_state_dict(space.state_dict())
    copies = [copy.deepcopy(space), pickle.loads(pickle.dumps(space))]  # noqa: S301
    for vector in stream[20:]:
        twin.update([torch.tensor(vector).float()])
        for each in (space, *copies):
            each.update([target.tensor(vector)])
    for each in copies:
        assert_identical(snapshot(each), snapshot(space))
    np.testing.assert_allclose(
        array(twin.singular_values(0)), array(space.singular_values(0)), 1e-5
    )


def test_projection_is_noticed_by_autograd(target):
    space = fed(target, np.ones((1, 4)), 1)
    vector, weight = target.tensor([1, 2, 3, 4]), target.parameter(np.ones(4))
    product = (vector * weight).sum()
    space.project_([vector])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def shrunk(vector, nbytes):
    vector.untyped_storage().resize_(nbytes)
    return vector


BAD_VECTORS = {
    "float64": (lambda v: v.double(), "float32"),
    "half": (lambda v: v.half(), "float32"),
    "integers": (lambda v: v.int(), "float32"),
    "short": (lambda v: v[:-1], "shape"),
    "long": (lambda v: v.repeat(2), "shape"),
    "matrix": (lambda v: v.view(1, -1), "shape"),
    "strided": (lambda v: v.repeat(2)[::2], "contiguous"),
    "expanded": (lambda v: v[:1].expand(40), "contiguous"),
    "sparse": (lambda v: v.to_sparse(), "dense"),
    "meta": (lambda v: v.to("meta"), "meta"),
    "array": (array, "torch.Tensor"),
    "freed": (lambda v: shrunk(v, 0), "storage"),
    "shrunk": (lambda v: shrunk(v, 16), "storage"),
}


@pytest.mark.parametrize("kind", BAD_VECTORS)
def test_a_bad_vector_raises_and_nothing_changes(target, kind):
    spoil, message = BAD_VECTORS[kind]
    space, good = target.space([40, 40], 2), target.tensor(np.arange(40))
    space.update([good, good])
    before = snapshot(space)
    for operation in (space.update, space.project_):
        with pytest.raises((TypeError, ValueError), match=f"slot 1.*{message}"):
            operation([good, spoil(good.clone())])
    assert_identical(snapshot(space), before)
    assert_identical(good, target.tensor(np.arange(40)))


def test_bad_lists_and_arguments_raise(target):
    space, vector = target.space([4, 4], 1), target.tensor(np.arange(6))
    with pytest.raises(ValueError, match="expected 2 vectors"):
        space.update([None])
    with pytest.raises(ValueError, match="slots 0 and 1 share memory"):
        space.project_([vector[2:], vector[:4]])
    with pytest.raises(IndexError, match="slot 2"):
        space.basis(2)
    with pytest.raises(InputError, match="rank is 257"):
        target.space([4], 257)
    with pytest.raises(ValueError, match="negative"):
        target.space([-1], 1)
    with pytest.raises(InputError, match="sizes"):
        space.load_state_dict(target.space([4, 5], 1).state_dict())
    damaged = copy.deepcopy(space.state_dict())
    damaged["counts"][0, 0] = 1000
    with pytest.raises(InputError, match="damaged"):
        space.load_state_dict(damaged)


def test_the_kernels_survive_tampering_with_the_state(target):
    if target.name == "twin":
        pytest.skip("torch checks its own bounds")
    space, vector = target.space([40], 2), target.tensor(np.arange(40))
    space.update([vector])
    state = space.state_dict()
    state["rows"].set_(state["rows"].clone())
    space.update([vector.flip(0)])
    assert orthonormality_error(array(space.basis(0))) < 1e-5
    for count in (2**31 - 1, -(2**31)):
        state["counts"].fill_(count)
        space.update([vector])
        assert 0 < state["counts"][0, 0] <= SlotShape.of(40, 2).capacity
    state["rows"].resize_(3)
    with pytest.raises(ValueError, match="no longer fit"):
        space.update([vector])
