"""The host must not wait for the GPU within a step, or it cannot launch the next one meanwhile."""

import pytest

from ogl_ext.methods import METHODS
from ogl_ext.phases.standalone import standalone_trainer
from ogl_ext.phases.supernet import supernet_trainer
from ogl_ext.samplers import SAMPLERS
from ogl_ext.selection.evidence import gather
from ogl_ext.training.recalibration import recalibrate
from python_tests.gpu.samples import FAST, REGULARISED, setup_of
from python_tests.torch_helpers import rng

# So long that no early step writes the log. Graphs are off, since their first replays are read.
LONG = {"steps": 5000, "retrain_steps": 5000, "cuda_graphs": False}
OPTIONS = {"wpl": "batches=2", "ogl-filter": "refresh=2"}


def waits_of(gpu, work):
    gpu.waits.clear()
    with gpu.watching():
        work()
    return list(gpu.waits)


def waits_in_steps(gpu, trainer, count=3):
    """Those of each step, apart from the optimizer's, which its own tests count."""
    optimizer, steps = trainer.method.optimizer, trainer.run()
    update = optimizer.step

    def unwatched_update():
        before = len(gpu.waits)
        update()
        del gpu.waits[before:]

    optimizer.step = unwatched_update
    return [waits_of(gpu, lambda: next(steps)) for _ in range(count)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_only_gdas_waits_in_a_step_and_only_once(gpu, tiny, sampler, method):
    flags = {"sampler": sampler, "method": method, "method_options": OPTIONS.get(method)}
    waits = waits_in_steps(gpu, supernet_trainer(setup_of(**tiny | LONG | flags)))
    assert list(map(len, waits)) == [sampler == "gdas"] * 3, waits


@pytest.mark.parametrize("space", ["darts", "nb201", "mobilenet", "pretrained"])
def test_no_space_waits_in_a_step(gpu, request, tiny, space):
    flags = tiny | {"space": space, "cells": 3, "retrain_cells": 3, "channels": 1}
    flags["preset"] = "paper"  # the quick one would first count the cost of many networks
    if space == "nb201":
        flags |= {"cells": 1, "retrain_cells": 1}
    if space == "pretrained":
        flags = request.getfixturevalue(space)
    setup = setup_of(**flags | LONG | REGULARISED | {"sampler": "gdas", "method": "none"})
    (waits,) = waits_in_steps(gpu, supernet_trainer(setup), 1)
    assert len(waits) == 1, waits
    trainer = standalone_trainer(setup, setup.space.sample(rng()))
    trainer.index = 2500  # where drop-path is on
    assert waits_in_steps(gpu, trainer, 1) == [[]]


@pytest.mark.parametrize(
    "flags", [FAST | {"muon": 0.2}, {"resized_crops": True, "image_size": 8}], ids=["muon", "crops"]
)
def test_retraining_does_not_wait_in_a_step(gpu, tiny, flags):
    setup = setup_of(**tiny | LONG | flags)
    assert waits_in_steps(gpu, standalone_trainer(setup, setup.space.sample(rng()))) == [[]] * 3


def test_a_short_training_does_not_log_every_step(gpu, tiny):
    setup = setup_of(**tiny | LONG | {"retrain_steps": 20})
    waits = waits_in_steps(gpu, standalone_trainer(setup, setup.space.sample(rng())), 10)
    assert list(map(bool, waits)) == [False] * 9 + [True]


def test_a_log_line_of_di_reads_no_more_for_more_layers(gpu, tiny):
    trainer = supernet_trainer(setup_of(**tiny | LONG | {"method": "di"}))
    waits_in_steps(gpu, trainer)
    assert len(waits_of(gpu, trainer.method.metrics)) == 1


@pytest.mark.parametrize("cached_bytes", [0, 2**20])
def test_a_candidate_is_read_once(gpu, tiny, monkeypatch, cached_bytes):
    monkeypatch.setattr("ogl_ext.training.scoring._CACHE_BYTES", cached_bytes)
    setup = setup_of(**tiny | {"space": "nb201"})
    scorer, candidate = setup.screening_scorer(setup.new_supernet()), setup.space.sample(rng())
    waits = waits_of(gpu, lambda: gather(setup, scorer, True, candidate))
    assert len(waits) == 1, waits


def test_recalibration_does_not_wait(gpu, tiny):
    setup = setup_of(**tiny | {"space": "nb201"})
    network = setup.new_network(setup.space.sample(rng()))
    batches = setup.inputs.calibration(setup.data.train, 8, 2)
    assert waits_of(gpu, lambda: recalibrate(network, batches)) == []
