from dataclasses import astuple

import pytest
import torch

from ogl_ext.spaces import SPACES, DropPath, Size, Task, get_space, parse_architecture
from ogl_ext.spaces.cost import count_params, measure
from ogl_ext.spaces.operations import OPERATIONS
from python_tests.torch_helpers import rng

TASK, SIZE = Task(3, 1, 8, 8), Size(3, 4)
every_space = pytest.mark.parametrize("space", [get_space(name) for name in SPACES], ids=SPACES)


def images(task=TASK, count=4):
    return torch.randn(count, task.channels, task.height, task.width, generator=rng())


@pytest.mark.parametrize("shape", [(28, 28), (33, 33), (31, 45), (2, 1)])
@pytest.mark.parametrize("stride", [1, 2])
def test_operations_agree_in_shape(shape, stride):
    x = torch.randn(2, 3, *shape)
    for build in OPERATIONS.values():
        assert build(3, stride, True)(x).shape == x[:, :, ::stride, ::stride].shape


@every_space
@pytest.mark.parametrize(
    ("task", "size"),
    [
        (Task(5, 1, 28, 28), Size(1, 2)),
        (Task(2, 3, 33, 33), Size(2, 3)),
        (Task(7, 4, 31, 45), Size(3, 1)),
        (Task(2, 1, 1, 1), Size(1, 2)),
        (Task(2, 1, 65, 63), Size(1, 2)),
        (Task(2, 3, 131, 101), Size(2, 3)),
        (Task(2, 1, 401, 399), Size(1, 2)),
    ],
)
def test_any_task_runs_and_costs_what_it_states(space, task, size):
    supernet, generator, x = space.supernet(task, size), rng(task.width), images(task, 2)
    for _ in range(2):
        architecture = space.sample(generator)
        network = space.network(architecture, task, size, auxiliary=True)
        for logits in (supernet(x, architecture), *network.outputs(x)):
            assert logits is None or logits.shape == (2, task.classes)
        network = space.network(architecture, task, size)
        measured = measure(network, *astuple(task)[1:])
        assert space.cost(architecture, task, size) == measured


@pytest.mark.parametrize("name", ["darts", "nb201"])
def test_large_images_reach_the_cells_downsampled(name):
    space, task = get_space(name), Task(2, 3, 320, 320)
    assert space.supernet(task, Size(1, 2)).embed(images(task, 2))[-1].shape[2:] == (40, 40)


@pytest.mark.parametrize("reduction", [False, True])
def test_a_darts_cell_computes_its_genotype(reduction):
    space = get_space("darts")
    cell = space.supernet(TASK, SIZE).cells[int(reduction)].double()
    inputs = [torch.randn(4, chain[1].in_channels, 7, 7).double() for chain in cell.preprocess]
    for seed in range(8):
        graph = space.sample(rng(seed))[0]
        states = [chain(x) for chain, x in zip(cell.preprocess, inputs, strict=True)]
        zero = torch.zeros(4, 8, 4, 4) if reduction else torch.zeros(4, 4, 7, 7)
        for target, node in enumerate(graph.nodes, 2):
            edges = [(f"{s}_{target}_{name}", s) for name, s in node if name != "none"]
            states.append(sum((cell.operations[key](states[s]) for key, s in edges), zero.double()))
        torch.testing.assert_close(cell(inputs, graph), torch.cat(states[2:], dim=1))


def test_only_the_sampled_path_runs():
    space, architecture = parse_architecture(
        "|nor_conv_1x1~0|+|nor_conv_3x3~0|none~1|+|none~0|nor_conv_3x3~1|none~2|"
    )
    supernet = space.supernet(TASK, Size(1, 4))
    before = {name: value.clone() for name, value in supernet.state_dict().items()}
    supernet(images(), architecture).square().sum().backward()
    moved = [n for n, value in supernet.state_dict().items() if not value.equal(before[n])]
    trained = [name for name, weight in supernet.named_parameters() if weight.grad is not None]
    for names in (moved, trained):
        edges = {name.split(".")[3] for name in names if ".operations." in name}
        assert edges == {"0_1_nor_conv_1x1", "1_3_nor_conv_3x3"}


@every_space
def test_a_path_with_no_operations_still_trains(space):
    supernet = space.supernet(TASK, SIZE)
    supernet(images(), space.decode([0] * len(space.decisions))).square().sum().backward()
    assert supernet.classifier.bias.grad.abs().sum() > 0


def test_each_gate_scales_its_own_edge():
    space = get_space("darts")
    supernet = space.supernet(TASK, SIZE).double()
    choices = [1 + index % 7 for index in range(len(space.decisions))]
    for index in (0, 6, 13, 14, 22):
        gates = torch.ones(len(choices)).double()
        gates[index] = 0
        without = space.decode([0 if i == index else c for i, c in enumerate(choices)])
        x = images().double()
        torch.testing.assert_close(supernet(x, space.decode(choices), gates), supernet(x, without))


def test_slots_are_the_candidates_with_weights():
    supernet = get_space("darts").supernet(TASK, SIZE)
    # Four convolutions on 14 edges of 3 cells, and 8 strided skips in each of 2 reductions.
    assert len(supernet.slots()) == 4 * 14 * 3 + 8 * 2
    in_slots = [id(weight) for slot in supernet.slots() for weight in slot]
    assert in_slots == [id(w) for name, w in supernet.named_parameters() if ".operations." in name]


@every_space
def test_stand_alone_batch_norm_is_affine(space):
    network = space.network(space.sample(rng()), TASK, SIZE)
    assert {m.affine for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)} == {True}


def test_drop_path_follows_its_generator_and_only_in_training():
    space, architecture = parse_architecture("DARTS_V2")
    network, x = space.network(architecture, TASK, SIZE, auxiliary=True), images()

    def run(seed):
        return network.outputs(x, drop_path=DropPath(0.5, rng(seed)))

    assert run(1).logits.equal(run(1).logits)
    assert not run(1).logits.equal(run(2).logits)
    assert run(1).auxiliary.shape == (4, 3)
    network.eval()
    assert run(1).logits.equal(network(x))
    assert run(1).auxiliary is None


def test_drop_path_keeps_the_mean_and_spares_identities():
    (mask,) = DropPath(0.2, rng()).masks(1, torch.empty(20_000, 1, 1, 1))
    assert set(mask.flatten().tolist()) == {0.0, 1.25}
    assert mask.mean() == pytest.approx(1, abs=0.02)
    skips = [["skip_connect", 0], ["skip_connect", 1]]
    space = get_space("darts")
    architecture = space.from_json({"normal": skips, "reduce": skips})
    cell, inputs = space.network(architecture, TASK, SIZE).cells[0], [torch.randn(4, 12, 5, 5)] * 2
    assert cell(inputs, architecture[0], None, DropPath(0.9)).equal(cell(inputs, architecture[0]))


def test_a_repeated_edge_has_its_own_weights():
    twice = [["sep_conv_3x3", 1], ["sep_conv_3x3", 1]]
    space = get_space("darts")
    architecture = space.from_json({"normal": twice * 4, "reduce": twice * 4})
    network = space.network(architecture, TASK, SIZE)
    assert count_params(network) == space.cost(architecture, TASK, SIZE).params
    assert space.supernet(TASK, SIZE)(images(), architecture).shape == (4, 3)


def test_a_network_refuses_the_wrong_architecture():
    space = get_space("nb201")
    with pytest.raises(ValueError, match="needs an architecture"):
        space.supernet(TASK, SIZE)(images())
    with pytest.raises(ValueError, match="built for"):
        space.network(space.sample(rng(0)), TASK, SIZE)(images(), space.sample(rng(1)))
