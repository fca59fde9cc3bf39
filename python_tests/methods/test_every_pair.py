import itertools

import pytest

from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS
from ogl_ext.runs.state import flatten, unflatten
from ogl_ext.samplers import SAMPLERS

# Small enough that six steps fill the archive and end several of WPL's turns.
OPTIONS = {"nsas": {"archive": 2}, "wpl": {"batches": 2}}


def stored(state):
    tree, tensors = flatten(state)
    return unflatten(tree, {name: tensor.clone() for name, tensor in tensors.items()})


@pytest.mark.parametrize(
    ("space", "sampler", "method"),
    [*itertools.product(["nb201"], SAMPLERS, METHODS), *(("darts", "gdas", m) for m in OPTIONS)],
)
def test_a_resumed_run_ends_bit_identical(rig, space, sampler, method):
    whole, resumed = (rig(method, space, **OPTIONS.get(method, {})) for _ in range(2))
    start, first = whole.weights(), whole.trainer(sampler, 6)
    steps = first.run()
    list(itertools.islice(steps, 3))
    second = resumed.trainer(sampler, 6)
    second.load_state_dict(stored(first.state_dict()))
    assert list(steps) == list(second.run())
    assert whole.weights().equal(resumed.weights())
    assert whole.weights().isfinite().all()
    assert not whole.weights().equal(start)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("method", METHODS)
def test_non_finite_batches_spoil_no_state(rig, sampler, method):
    run = rig(method, **OPTIONS.get(method, {}))
    run.spoilt = {1, 1003}
    trainer = run.trainer(sampler, 6)
    assert list(trainer.run())[-1]["skipped_steps"] == 1
    assert all(tensor.isfinite().all() for tensor in flatten(trainer.state_dict())[1].values())


@pytest.mark.parametrize("method", ["di", "nsas", "wpl"])
def test_in_stages_a_method_starts_to_act_in_the_second(rig, overlapping, method):
    setup = {"staged": True, "all_layers": True}
    runs = [rig(name, setup=setup) for name in ("none", method)]
    differences = []
    for architecture in overlapping[:2]:
        for run in runs:
            run.train(architecture, 3)
            run.method.end_stage()
        differences.append((runs[0].weights() - runs[1].weights()).abs().max())
    assert differences[0] < 1e-5
    assert differences[1] > 1e-3


@pytest.mark.parametrize(
    ("method", "option", "value"),
    [
        ("di", "alpha", 0),
        ("di", "every", 0),
        ("nsas", "beta", 2),
        ("nsas", "archive", 0),
        ("wpl", "batches", 0),
    ],
)
def test_bad_options_are_refused(rig, method, option, value):
    with pytest.raises(InputError, match=f"--method-options.*{option}"):
        rig(method, **{option: value})
