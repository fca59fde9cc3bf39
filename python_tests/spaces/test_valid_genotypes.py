import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ogl_ext import run_search
from ogl_ext.runs import read_json
from ogl_ext.samplers import GdasSampler
from ogl_ext.spaces import get_space
from python_tests.torch_helpers import rng

DARTS = get_space("darts")
VALID = DARTS.valid_only()


def is_valid(genotype):
    nodes = [node for graph in genotype for node in graph.nodes]
    named = all(edge.operation != "none" for node in nodes for edge in node)
    return named and all(len(node) == len({edge.source for edge in node}) == 2 for node in nodes)


@given(st.integers(0, 999))
def test_every_way_to_an_architecture_gives_a_valid_one(seed):
    generator = rng(seed)
    drawn = VALID.sample(generator)
    changed = [change(drawn, generator) for change in (VALID.mutate, VALID.exchange) * 5]
    derived = VALID.derive(list(torch.randn(28, 8, generator=generator)))
    assert all(map(is_valid, [drawn, *changed, derived, VALID.smallest(len)]))


def test_only_the_papers_rule_takes_an_input_twice():
    logits = torch.zeros(28, 8)
    logits[0, 4:6] = 5
    assert not is_valid(DARTS.derive(list(logits)))
    assert is_valid(VALID.derive(list(logits)))


def test_a_default_search_has_only_valid_candidates(finished_search):
    entries = read_json(finished_search / "candidates.json")["candidates"]
    assert all(is_valid(DARTS.from_json(entry["architecture"])) for entry in entries)


@pytest.mark.parametrize(
    ("operation", "limit", "said"),
    [
        ("skip_connect", None, "GDAS collapsed"),
        ("sep_conv_5x5", 7000, "over a limit"),
        ("sep_conv_5x5", None, None),
    ],
)
def test_a_search_says_when_it_passes_over_the_derived_cell(
    operation, limit, said, tiny_search, tmp_path, monkeypatch, capsys
):
    def prefer(sampler, step):
        sampler.logits.detach()[:, DARTS.operations.index(operation)] = 9

    monkeypatch.setattr(GdasSampler, "after_update", prefer)
    given = tiny_search | {"sampler": "gdas", "steps": 1, "retrain": False, "max_params": limit}
    result = run_search(out=tmp_path, **given)
    out, err = capsys.readouterr()
    assert is_valid(DARTS.from_json(result["architecture"]))
    assert said in err if said else "GDAS" not in err
    assert "-step trials" not in out
