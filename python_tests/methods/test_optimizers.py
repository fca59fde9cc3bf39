"""`MethodSetup.optimizer` chooses what the methods train with."""

import itertools

import pytest
import torch

from ogl_ext import OrthogonalAdamW
from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS, MethodSetup
from ogl_ext.runs.state import flatten, unflatten

ADAMW = {"optimizer": "adamw", "rank": 3, "momentum": 0.8, "weight_decay": 0.1}
NEED_SGD = "di", "ogl-filter"


@pytest.mark.parametrize("method", [name for name in METHODS if name not in NEED_SGD])
def test_a_method_trains_with_adamw_across_a_resume_and_a_bad_batch(rig, method):
    whole, resumed = (rig(method, setup=ADAMW) for _ in range(2))
    whole.spoilt = resumed.spoilt = {1}
    start, first = whole.weights(), whole.trainer("random", 5)
    steps = first.run()
    list(itertools.islice(steps, 3))
    tree, tensors = flatten(first.state_dict())
    second = resumed.trainer("random", 5)
    second.load_state_dict(unflatten(tree, {name: t.clone() for name, t in tensors.items()}))
    assert list(steps) == list(second.run())
    assert whole.weights().equal(resumed.weights())
    assert whole.weights().isfinite().all()
    assert not whole.weights().equal(start)
    optimizer = resumed.method.optimizer
    assert isinstance(optimizer, OrthogonalAdamW)
    assert optimizer.space.rank == (3 if method == "ogl" else 0)
    assert optimizer.state[resumed.model.classifier.weight]["step"] == 4


def test_the_method_none_is_torch_adamw(rig, overlapping):
    ours, plain = rig("none", setup=ADAMW), rig("none")
    plain.method.optimizer = torch.optim.AdamW(
        plain.model.parameters(), betas=(0.8, 0.999), weight_decay=0.1
    )
    # Torch's step refuses the flag that the loop sets.
    plain.method.optimizer.register_step_pre_hook(lambda it, *_: delattr(it, "found_inf"))
    for run in (ours, plain):
        run.train(overlapping[0], 1)
    torch.testing.assert_close(ours.weights(), plain.weights())
    assert ours.method.optimizer.defaults["betas"] == (0.8, 0.999)


@pytest.mark.parametrize("method", NEED_SGD)
def test_a_method_that_needs_sgd_says_so(rig, method):
    with pytest.raises(InputError, match=f"method {method} cannot train with adamw"):
        rig(method, setup=ADAMW)


def test_an_unknown_optimizer_is_refused():
    with pytest.raises(InputError, match="'adam'; choose sgd or adamw"):
        MethodSetup(optimizer="adam")
