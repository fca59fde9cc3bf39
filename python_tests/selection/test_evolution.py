from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ogl_ext import run_search
from ogl_ext.config.settings import SelectionSettings
from ogl_ext.runs import read_json
from ogl_ext.selection.evolution import breed, brood_size, drawn_count
from ogl_ext.spaces import SPACES, Limits, Size, Task, get_space

TASK, SIZE = Task(10, 3, 32, 32), Size(5, 16)


@given(st.integers(1, 400), st.integers(1, 20))
def test_the_generations_add_up_to_the_candidates(candidates, generations):
    chosen = SelectionSettings(candidates=candidates, generations=generations)
    present, rounds = drawn_count(chosen), 0
    while more := brood_size(chosen, present):
        present, rounds = present + more, rounds + 1
    assert present == candidates
    assert rounds <= generations


@pytest.mark.parametrize("name", SPACES)
@settings(max_examples=10)
@given(st.integers(0, 2**32))
def test_children_are_new_valid_and_within_the_limits(name, seed):
    space, generator = get_space(name), torch.Generator().manual_seed(seed)
    parents = [space.sample(generator) for _ in range(4)]
    limit = max(space.cost(parent, TASK, SIZE).params for parent in parents)
    allows = Limits(space, TASK, SIZE, max_params=limit).allows
    children = breed(space, parents, parents, allows, 10, generator)
    assert len(set(map(space.live, children)) - set(map(space.live, parents))) == 10
    for child in children:
        assert space.cost(child, TASK, SIZE).params <= limit
        assert space.from_json(space.to_json(child)) == child


@pytest.mark.parametrize("name", ["darts", "nb201"])
def test_an_exchange_moves_operations_and_keeps_the_inputs(name):
    space, generator = get_space(name), torch.Generator().manual_seed(0)

    def parts(cell):
        edges = [edge for graph in cell for _, edge in graph.edges()]
        return Counter(edge.operation for edge in edges), [edge.source for edge in edges]

    cell = space.sample(generator)
    changed = {space.exchange(cell, generator) for _ in range(20)}
    assert len(changed) > 3
    assert all(parts(other) == parts(cell) for other in changed)


def test_breeding_ends_when_nothing_is_allowed():
    space, generator = get_space("nb201"), torch.Generator().manual_seed(0)
    parents = [space.sample(generator)]
    assert breed(space, parents, parents, lambda _: False, 5, generator) == []


def test_later_generations_score_higher_under_a_limit(tiny_search, tmp_path):
    given = {"space": "nb201", "cells": 1, "retrain_cells": 1, "candidates": 36, "generations": 3}
    given |= {"max_params": 9000, "trial_steps": 0, "retrain": False}
    assert run_search(out=tmp_path, resume=True, **tiny_search | given)["method"] == "ogl"
    candidates = read_json(tmp_path / "candidates.json")["candidates"]
    assert Counter(entry["generation"] for entry in candidates) == {0: 12, 1: 8, 2: 8, 3: 8}
    assert max(entry["params"] for entry in candidates) <= 9000
    scores = [entry["score"] for entry in candidates]
    assert sum(scores[-12:]) > sum(scores[:12])


LARGEST_IS_WORST = """
from torch import nn
from ogl_ext.spaces import Choice

def conv(inputs, kernel):
    return [nn.Conv2d(inputs, 8, kernel, padding=kernel // 2), nn.BatchNorm2d(8), nn.ReLU()]

def site(label):
    blurred = nn.Sequential(*conv(8, 5), nn.AdaptiveAvgPool2d(1), nn.Upsample(8))
    return Choice(label, {"small": nn.Sequential(*conv(8, 3)), "large": blurred})

def build(task, size):
    head = [nn.Flatten(), nn.Linear(8 * 8 * 8, task.classes)]
    return nn.Sequential(*conv(1, 3), site("first"), site("second"), *head)
"""


def test_the_largest_does_not_win_where_it_is_not_the_best(tmp_path):
    (tmp_path / "blur.py").write_text(LARGEST_IS_WORST)
    space = f"{tmp_path / 'blur.py'}:build"
    result = run_search(out=tmp_path / "run", space=space, steps=60, trial_steps=20, retrain=False)
    assert result["architecture"] == {"first": "small", "second": "small"}
    candidates = read_json(tmp_path / "run" / "candidates.json")["candidates"]
    assert len(candidates) == 4
    assert not max(candidates, key=lambda entry: entry["capacity"])["selected"]
    assert max(candidates, key=lambda entry: entry["score"])["selected"]
