import itertools
from statistics import fmean

import pytest
import torch

from ogl_ext.methods.nsas import Archive
from ogl_ext.spaces import get_space, parse_architecture
from python_tests.torch_helpers import rng

NB201 = get_space("nb201")


def cells(*rows):
    return [NB201.decode([int(digit) for digit in row]) for row in rows]


def test_the_step_descends_the_weighted_sum_of_losses(rig, bare_sgd):
    run = rig("nsas", setup=bare_sgd, beta=0.3)
    current, *archive = cells("333333", "222222", "313213")
    run.method.archive.entries += archive
    losses = [run.loss(architecture, run.batch(0)) for architecture in (current, *archive)]
    total = 0.7 * losses[0] + 0.3 / 2 * (losses[1] + losses[2])
    gradients = torch.autograd.grad(total, list(run.model.parameters()), materialize_grads=True)
    wanted = run.weights() - 0.05 * torch.cat([gradient.flatten() for gradient in gradients])
    archived_only = run.model.cells[0].operations["0_1_nor_conv_1x1"][1].weight
    before = archived_only.detach().clone()
    (line,) = run.train(current, 1)
    torch.testing.assert_close(run.weights(), wanted)
    assert not archived_only.equal(before)
    assert line["loss"] == pytest.approx(losses[0].item())


def test_distance_is_the_share_of_edges_that_differ_per_node():
    darts, first = parse_architecture("DARTS_V1")
    _, second = parse_architecture("DARTS_V2")
    # Node 2 agrees in another order; nodes 3 and 5 differ in 1 and 2 edges.
    assert darts.distance(first[0], second[0]) == 3 / 8
    assert NB201.distance(*(cell[0] for cell in cells("333333", "303313"))) == pytest.approx(2 / 6)


def test_novelty_is_the_mean_distance_to_the_ten_nearest():
    own, *others = (cell[0] for cell in cells("333333", *["333331"] * 9, "333111", "111111"))
    assert Archive(NB201, 8).novelty(own, others) == pytest.approx((9 / 6 + 3 / 6) / 10)


def test_the_nearest_entry_gives_way_only_to_a_more_novel_sample():
    archive = Archive(NB201, 3)
    archive.entries = cells("111111", "111122", "333333")
    archive.update(*cells("111112"), None)
    assert archive.entries == cells("111111", "111122", "333333")
    archive.update(*cells("444422"), None)
    assert archive.entries == cells("111111", "444422", "333333")


def test_each_kind_of_cell_ends_more_varied_than_random_ones():
    space, generator = get_space("darts"), rng()
    archive, samples = Archive(space, 8), [space.sample(generator) for _ in range(60)]
    for sample in samples:
        archive.update(sample, generator)
    assert len(archive.entries) == 8

    def spread(architectures, kind):
        pairs = itertools.combinations(architectures, 2)
        return fmean(space.distance(a[kind], b[kind]) for a, b in pairs)

    assert all(spread(archive.entries, kind) > spread(samples, kind) + 0.03 for kind in (0, 1))


def test_in_stages_the_archive_holds_the_earlier_architectures(rig, overlapping):
    run = rig("nsas", setup={"staged": True})
    for stage, architecture in enumerate(overlapping):
        run.train(architecture, 2)
        assert run.method.archive.entries == overlapping[:stage]
        run.method.end_stage()
