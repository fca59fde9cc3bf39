import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import hadamard
from torch import nn

from ogl_ext import run_search
from ogl_ext.errors import InputError
from ogl_ext.runs import read_json
from ogl_ext.samplers import RandomSampler
from ogl_ext.selection import SELECTORS, Selector
from ogl_ext.selection.candidates import CandidatePool, is_degenerate
from ogl_ext.selection.evidence import Evidence
from ogl_ext.spaces import Size, Task, get_space, parse_architecture
from ogl_ext.studies.reopen import reopen_search
from ogl_ext.training import DivergedError, Trainer, capacity
from ogl_ext.training.capacity import independent_share

DARTS = get_space("darts")


def candidates_of(run):
    return read_json(run / "candidates.json")["candidates"]


@given(st.integers(1, 12), st.integers(2, 5), st.integers(0, 99))
def test_the_independent_share_is_the_participation_ratio(channels, side, seed):
    maps = np.random.default_rng(seed).normal(size=(3, channels, side * side))
    spectra = [np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(image))) for image in maps]
    expected = np.mean([values.sum() ** 2 / (values**2).sum() for values in spectra]) / channels
    share = independent_share(torch.tensor(maps).float().view(3, channels, side, side))
    assert float(share) == pytest.approx(expected, rel=1e-4)


def test_capacity_counts_only_what_the_input_can_use():
    network = nn.Conv2d(4, 9, 1)
    independent = torch.tensor(hadamard(8)[1:5]).float().view(1, 4, 2, 4)
    whole = math.sqrt(4 * 9 * 8)
    assert capacity(network, independent) == pytest.approx(whole, rel=1e-4)
    assert capacity(network, independent[:, [0] * 4]) == pytest.approx(whole / 4, rel=1e-4)
    assert capacity(network, torch.ones(1, 4, 2, 4)) == 0
    assert not network._forward_hooks
    dropping = nn.Sequential(nn.Dropout(), network)
    assert capacity(dropping, independent) == pytest.approx(whole, rel=1e-4)

    class NinthPower(nn.Module):
        def forward(self, x):
            return x**9

    gain = (1.01**9 - 1) / 0.01
    chaotic = nn.Sequential(NinthPower(), network)
    assert capacity(chaotic, independent) == pytest.approx(whole / math.cbrt(gain), rel=1e-4)


def test_blurring_lowers_the_capacity_of_a_cell_of_equal_size():
    def measure(first):
        space, cell = parse_architecture(f"|{first}~0|+|none~0|nor_conv_3x3~1|+|none~0|none~1|"
                                         "skip_connect~2|")  # fmt: skip
        torch.manual_seed(0)
        network = space.network(cell, Task(10, 3, 16, 16), Size(2, 8))
        return capacity(network, torch.randn(4, 3, 16, 16))

    assert measure("avg_pool_3x3") < 0.9 * measure("skip_connect")


def test_capacity_has_six_votes_and_a_broken_candidate_none():
    pool = [
        Evidence(0.9, 0.1, 10),
        Evidence(0.1, 2.0, 30),
        Evidence(math.nan, math.nan, 99),
        Evidence(0.5, 1.0, 20),
    ]
    assert SELECTORS["combined"]().scores(pool) == pytest.approx(
        [9 / 21, 19 / 21, -math.inf, 14 / 21]
    )
    assert np.argsort(SELECTORS["supernet"]().scores(pool)).tolist() == [2, 1, 3, 0]
    assert SELECTORS["combined"]().scores(pool[2:3]) == [-math.inf]


def test_trials_rule_out_slow_learners_and_keep_the_order():
    losses = dict.fromkeys(range(8), 2.0) | {0: math.inf, 3: 1.5, 7: 1.0}
    assert SELECTORS["combined"]().after_trials([], losses) == [3, 7]


def test_capacity_corrects_the_loss_by_its_spread():
    # The logarithms' quartiles lie 0.1 and 1 apart, so capacity's exponent is 0.15.
    pool = [Evidence(0.5, math.exp(0.1 * i), math.expm1(i)) for i in range(3)]
    broken = Evidence(math.nan, math.nan, 9)
    assert SELECTORS["loss"]().scores([*pool, broken]) == pytest.approx([0, 0.05, 0.1, -math.inf])
    assert SELECTORS["loss"]().scores([broken]) == [-math.inf]


@given(st.lists(st.tuples(st.floats(0, 10), st.floats(0, 1e6)), min_size=2, max_size=9))
def test_size_never_makes_up_for_a_clearly_worse_loss(rows):
    scores = SELECTORS["loss"]().scores([Evidence(0.5, *row) for row in rows])
    assert all(map(math.isfinite, scores))
    for (loss, size), score in zip(rows, scores, strict=True):
        for (other_loss, other_size), other in zip(rows, scores, strict=True):
            credit = max(1, math.cbrt((1 + size) / (1 + other_size)))
            assert score < other or loss <= 1.01 * credit * max(other_loss, 1e-9)


def test_an_inheriting_winner_may_be_deeper_for_a_little_more_loss():
    shallow, deeper, starved = (0.6, 50_000), (0.75, 190_000), (1.4, 450_000)
    pool = [Evidence(0.5, *row) for row in (shallow, deeper, starved)]
    assert SELECTORS["inherited"]().shortlist(pool) == [1, 0, 2]


def test_the_shortlist_alternates_and_puts_copies_last():
    rows = [(1.0, 100), (1.01, 100), (2.0, 101), (3.0, 102), (4.0, 103), (math.nan, 999)]
    pool = [Evidence(0.5, *row) for row in rows]
    assert SELECTORS["loss"]().shortlist(pool) == [0, 4, 3, 2, 1]
    assert SELECTORS["supernet"]().shortlist(pool) == [0, 1, 2, 3, 4]


def test_a_trial_counts_twice_as_much_as_the_supernet():
    pool = [Evidence(0.5, loss, 100) for loss in (1.0, 1.21, 0.5)]
    assert SELECTORS["loss"]().after_trials(pool, {2: math.inf, 0: 1.11, 1: 1.0}) == [1, 0]
    assert SELECTORS["loss"]().after_trials(pool, {2: math.inf, 1: 1.0, 0: 1.09}) == [0, 1]


@pytest.mark.parametrize("selection", SELECTORS)
def test_an_overflowed_trial_never_remains(selection):
    pool = [Evidence(0.5, 1.0, 100)] * 8
    assert SELECTORS[selection]().after_trials(
        pool, dict.fromkeys(range(8), math.inf) | {5: 2.0}
    ) == [5]


def test_no_winner_is_named_when_every_trial_overflows(tiny_search, tmp_path):
    with pytest.raises(DivergedError, match=r"Every finalist overflowed.*--retrain-lr"):
        run_search(out=tmp_path, retrain_lr=1e38, retrain=False, **tiny_search)
    assert not (tmp_path / "architecture.json").exists()


def test_the_lowest_loss_in_the_playoff_wins(tiny_search, tmp_path, monkeypatch):
    run, lengths = Trainer.run, []
    monkeypatch.setattr(Trainer, "run", lambda t: lengths.append(t.recipe.steps) or run(t))
    given = tiny_search | {"finalists": 3, "playoff": 2, "trial_steps": 2, "retrain": False}
    run_search(out=tmp_path, **given)
    assert lengths == [6, 2, 2, 2, 10, 10]
    leaders = [entry for entry in candidates_of(tmp_path) if entry["playoff_loss"] is not None]
    assert len(leaders) == 2
    assert min(leaders, key=lambda entry: entry["playoff_loss"])["selected"]


def test_combined_takes_the_fastest_learner_of_the_best_scores(tiny_search, tmp_path):
    run_search(out=tmp_path, resume=True, selection="combined", retrain=False, **tiny_search)
    candidates = candidates_of(tmp_path)
    ranked = sorted(candidates, key=lambda entry: -entry["score"])
    assert [entry["trial_loss"] is not None for entry in ranked] == [True] * 2 + [False] * 3
    winner = min(ranked[:2], key=lambda entry: entry["trial_loss"])
    assert [entry for entry in candidates if entry["selected"]] == [winner]


def test_a_reopened_search_gives_the_same_scores(finished_search):
    candidates = candidates_of(finished_search)
    reopened = reopen_search(finished_search)
    architectures = [DARTS.from_json(entry["architecture"]) for entry in candidates]
    assert reopened.selection_scores(list(map(reopened.evidence, architectures))) == [
        e["score"] for e in candidates
    ]
    assert not any(is_degenerate(DARTS, architecture) for architecture in architectures)


def test_by_the_supernet_alone_the_most_accurate_finalist_wins(tiny_search, tmp_path):
    run_search(out=tmp_path, resume=True, selection="supernet", retrain=False, **tiny_search)
    candidates = candidates_of(tmp_path)
    finalists = [entry for entry in candidates if entry["final_accuracy"] is not None]
    others = [entry for entry in candidates if entry not in finalists]
    assert (len(finalists), len(others)) == (2, 3)
    assert min(e["accuracy"] for e in finalists) >= max(e["accuracy"] for e in others)
    assert all(e["capacity"] is None and e["trial_loss"] is None for e in candidates)
    reopened = reopen_search(tmp_path)
    for entry in finalists:
        architecture = DARTS.from_json(entry["architecture"])
        assert reopened.supernet_score(architecture) == entry["final_accuracy"]
    (winner,) = (entry for entry in candidates if entry["selected"])
    assert winner["final_accuracy"] == max(entry["final_accuracy"] for entry in finalists)


def test_a_finalist_whose_trial_diverges_loses(tiny_search, tmp_path, monkeypatch):
    run, started = Trainer.run, []

    def diverge_in_the_first_trial(trainer):
        started.append(trainer)
        if len(started) == 2:
            raise DivergedError("overflow")
        return run(trainer)

    monkeypatch.setattr(Trainer, "run", diverge_in_the_first_trial)
    run_search(out=tmp_path, resume=True, retrain=False, **tiny_search)
    first, *others = sorted(candidates_of(tmp_path), key=lambda entry: -entry["score"])
    (second,) = (entry for entry in others if entry["trial_loss"] is not None)
    assert (first["trial_loss"], second["selected"]) == (None, True)


def test_oversampling_keeps_the_largest_draws(finished_search):
    setup = reopen_search(finished_search).setup

    def draw(**settings):
        changed = setup.but(generations=0, **settings)
        return CandidatePool(changed, None).draw(RandomSampler(DARTS, setup.device))

    def madds(architectures):
        costs = (DARTS.cost(DARTS.live(a), setup.task, setup.network_size) for a in architectures)
        return sorted(cost.madds for cost in costs)

    assert madds(draw(candidates=4, oversample=3)) == madds(draw(candidates=12, oversample=1))[-4:]


def test_a_selector_needs_only_a_line_in_the_table(tiny_search, tmp_path, monkeypatch):
    class Smallest(Selector):
        uses_capacity = True

        def rate(self, accuracies, losses, capacities):
            return -capacities

    monkeypatch.setitem(SELECTORS, "smallest", Smallest)
    run_search(
        out=tmp_path, **tiny_search | {"selection": "smallest", "finalists": 1, "retrain": False}
    )
    assert min(candidates_of(tmp_path), key=lambda entry: entry["capacity"])["selected"]


FIXED_SIZE_SPACE = """
from torch import nn
from ogl_ext.spaces import Choice

def build(task, size):
    options = {f"k{k}": nn.Conv2d(1, 2, k, padding=k // 2) for k in (1, 3)}
    head = nn.Linear(2 * task.height * task.width, task.classes)
    return nn.Sequential(nn.Conv2d(task.channels, 1, 1), Choice("k", options), nn.Flatten(), head)
"""


@pytest.mark.parametrize(("space", "side"), [("darts", 14), ("fixed_size:build", 28)])
def test_the_images_are_halved_if_the_network_takes_them(
    space, side, tiny_search, write_stripes, tmp_path, monkeypatch
):
    (tmp_path / "fixed_size.py").write_text(FIXED_SIZE_SPACE)
    monkeypatch.syspath_prepend(tmp_path)
    run, sides = Trainer.run, []

    def record(trainer):
        sides.append(trainer.feed.train(0)[0].shape[-1])
        return run(trainer)

    monkeypatch.setattr(Trainer, "run", record)
    data = write_stripes(tmp_path / "large.npz", count=30, side=28)
    given = tiny_search | {"data": data, "space": space, "steps": 1, "retrain": False}
    run_search(out=tmp_path / "run", **given)
    assert sides == [side] * 3


def test_half_resolution_is_refused_if_the_network_fixes_its_size(tiny_search, tmp_path):
    (tmp_path / "fixed.py").write_text(FIXED_SIZE_SPACE)
    given = tiny_search | {"space": f"{tmp_path / 'fixed.py'}:build", "half_resolution": True}
    with pytest.raises(InputError, match="--half-resolution: the network does not take half of 8"):
        run_search(out=tmp_path / "run", **given)
    assert not (tmp_path / "run").exists()
