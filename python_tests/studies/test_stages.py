import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ogl_ext.engine.start import prepare
from ogl_ext.methods import Method
from ogl_ext.selection.candidates import is_degenerate
from ogl_ext.spaces import get_space
from ogl_ext.studies.measures import measure, summarise
from ogl_ext.studies.stages import Contender, Design, StagedTraining, overlapping
from ogl_ext.workflows.forgetting import COMMAND

NB201 = get_space("nb201")


@pytest.fixture(scope="module")
def setup():
    given = {"space": "nb201", "cells": 1, "channels": 4, "steps": 4, "batch_size": 16}
    given |= {"final_images": 100, "rank": 2}
    return prepare(COMMAND.invocation(device="cpu", quiet=True, **given))


def stages(setup, points=1):
    return StagedTraining(setup, Design(stages=2, points=points), 3, on_step=lambda: None)


def curve(*rows):
    return [{"stage": stage, "accuracy": row} for stage, row in enumerate(rows, 1)]


@settings(max_examples=20)
@given(st.integers(0, 2**32 - 1))
def test_neighbours_differ_in_one_edge_that_matters(seed):
    chain = overlapping(NB201, Design(), seed)
    assert len({cell[0].live() for cell in chain}) == 4
    assert not any(is_degenerate(NB201, cell) for cell in chain)
    choices = torch.tensor(list(map(NB201.encode, chain)))
    assert choices.diff(dim=0).count_nonzero(dim=1).tolist() == [1, 1, 1]


def test_measures_follow_their_definitions():
    points = curve([0.9, 0.1, 0.1], [0.5, 0.8, 0.2], [0.4, 0.6, 0.7])
    points.insert(1, {"stage": 1.5, "accuracy": [0, 0, 0]})
    assert measure(points, alone=[0.8, 0.7, 0.9]) == pytest.approx(
        {"forgetting": 0.35, "new_accuracy": 0.75, "final_accuracy": 1.7 / 3, "order_tau": 1 / 3}
    )


def test_differences_are_paired_by_seed():
    def trial(kept):
        ends = {"none": kept, "ogl": kept + 0.1}
        curves = {name: curve([0.9, 0.1], [end, 0.8]) for name, end in ends.items()}
        return {"alone": [0.9, 0.8], "curves": curves}

    methods = summarise({0: trial(0.2), 1: trial(0.4), 2: trial(0.6)}, ["none", "ogl"])["methods"]
    assert methods["ogl"]["forgetting"] == pytest.approx(0.4)
    assert methods["ogl"]["intervals"]["forgetting"] == pytest.approx((-0.0968, 0.8968), abs=1e-4)
    assert methods["ogl"]["minus"]["none"]["intervals"]["forgetting"] == pytest.approx((-0.1, -0.1))


@pytest.mark.parametrize("rate", [1, 0.1])
def test_sharing_the_first_stage_changes_nothing(setup, rate):
    made = []

    def unshared(*arguments):
        made.append(Method(*arguments))
        return made[-1]

    shared = stages(setup)
    shared.alone()
    shared.in_turn(Contender(Method, 3))
    points = shared.in_turn(Contender(Method, rate))
    assert points == stages(setup).in_turn(Contender(unshared, rate))
    assert made[0].optimizer.param_groups[0]["lr"] == pytest.approx(
        rate * shared.trainer(made[0], 0).recipe.rate(3)
    )


def test_scoring_more_often_does_not_change_training(setup):
    often = stages(setup, points=2).in_turn(Contender.named("ogl"))
    assert [point["stage"] for point in often] == [0, 0.5, 1, 1.5, 2]
    assert often[::2] == stages(setup).in_turn(Contender.named("ogl"))
