from collections import Counter

import pytest
import torch

from ogl_ext.errors import InputError
from ogl_ext.spaces import SPACES, Limits, Task, get_space, parse_architecture
from python_tests.torch_helpers import rng

CIFAR10 = Task(10, 3, 32, 32)
every_space = pytest.mark.parametrize("space", [get_space(name) for name in SPACES], ids=SPACES)
cell_spaces = pytest.mark.parametrize("space", [get_space("darts"), get_space("nb201")])


def limits(space, **values):
    return Limits(space, CIFAR10, space.network_size, **values)


@every_space
@pytest.mark.parametrize("share", [1, 0.5, 0.01])
def test_a_scaled_limit_stays_above_the_minimum(space, share):
    def latency(architecture):
        return 5 + space.cost(architecture, CIFAR10, space.network_size).madds / 1e9

    least = latency(limits(space).smallest())
    scaled = limits(space, max_latency=least + 1e-3, latency=latency).scaled(share)
    assert scaled.max_latency == pytest.approx(least + share * 1e-3, abs=1e-9)
    assert scaled.allows(scaled.smallest())


@every_space
def test_no_draw_is_larger_than_the_largest(space):
    def madds(architecture):
        return space.cost(architecture, CIFAR10, space.network_size).madds

    generator = rng()
    assert max(madds(space.sample(generator)) for _ in range(20)) <= madds(limits(space).largest())


def test_darts_draws_distinct_inputs_and_uniform_operations():
    space, generator = get_space("darts"), rng()
    last_nodes = [graph.nodes[3] for _ in range(2000) for graph in space.sample(generator)]
    pairs = Counter((first.source, second.source) for first, second in last_nodes)
    assert set(pairs) == {(a, b) for b in range(5) for a in range(b)}
    assert list(pairs.values()) == pytest.approx([400] * 10, rel=0.2)
    names = Counter(edge.operation for node in last_nodes for edge in node)
    assert list(names.values()) == pytest.approx([1000] * 8, rel=0.12)


@every_space
def test_sampling_and_costing_leave_the_global_random_state_alone(space):
    state = torch.get_rng_state()
    assert space.sample(rng(3)) == space.sample(rng(3)) != space.sample(rng(4))
    space.cost(space.sample(rng()), Task(11, 2, 19, 23), space.network_size)
    assert torch.get_rng_state().equal(state)


@cell_spaces
def test_a_mutation_changes_one_edge(space):
    generator = rng()
    current = space.sample(generator)
    for _ in range(200):
        previous, current = current, space.mutate(current, generator)
        changed = [set(a.edges()) - set(b.edges()) for a, b in zip(current, previous, strict=True)]
        assert sum(map(len, changed)) == 1
        assert space.from_json(space.to_json(current)) == current


@every_space
def test_choices_survive_decoding(space):
    choices = space.encode(space.sample(rng()))
    assert space.encode(space.decode(choices)) == choices


def test_live_parameters_leave_out_what_is_cut_off():
    def live(text):
        space, architecture = parse_architecture(text)
        return space.live_params(architecture, CIFAR10, space.network_size)

    assert live("|nor_conv_3x3~0|+|none~0|nor_conv_3x3~1|+|none~0|none~1|skip_connect~2|") == 559386
    assert live("|nor_conv_3x3~0|+|none~0|nor_conv_3x3~1|+|skip_connect~0|none~1|none~2|") == 73306
    assert live("|none~0|+|none~0|nor_conv_3x3~1|+|skip_connect~0|none~1|nor_conv_3x3~2|") == 73306


def test_collapse_to_skips_is_warned_of():
    space = get_space("nb201")
    assert "4 of the cell's 6" in space.collapse_warning(space.decode([1, 1, 1, 1, 3, 3]))
    assert space.collapse_warning(space.decode([1, 1, 3, 3, 3, 3])) is None


@cell_spaces
@pytest.mark.parametrize("field", ["params", "madds"])
def test_the_stated_minimum_is_exact(space, field):
    nothing = space.decode([0] * len(space.decisions))
    least = getattr(space.cost(nothing, CIFAR10, space.network_size), field)
    with pytest.raises(InputError, match=f"--max-{field} {least - 1} .* is {least}"):
        limits(space, **{f"max_{field}": least - 1}).check()
    found = limits(space, max_skips=0, **{f"max_{field}": least}).sample(20, rng())
    assert len(set(found)) == 20
    assert {getattr(space.cost(a, CIFAR10, space.network_size), field) for a in found} == {least}
    assert {space.skips(a) for a in found} == {0}


def test_tight_limits_are_used_and_never_passed():
    space = get_space("darts")
    found = limits(space, max_params=1_700_000, max_madds=270_000_000).sample(50, rng())
    costs = [space.cost(architecture, CIFAR10, space.network_size) for architecture in found]
    assert 1_600_000 < max(cost.params for cost in costs) <= 1_700_000
    assert max(cost.madds for cost in costs) <= 270_000_000


def test_a_small_space_runs_out_of_candidates():
    space = get_space("nb201")
    assert len(limits(space, max_params=73_306, max_skips=0).sample(100, rng())) in range(50, 65)
    with pytest.raises(InputError, match="No architecture"):
        limits(space, accept=lambda _: False).sample(1, rng())
