"""Parameter groups may change between steps, as they may with torch's SGD."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ogl_ext import OrthogonalSGD
from python_tests.optim.oracle import array, share_inside
from python_tests.optim.samples import for_each_optimizer, new_model, parameters_of, state_of, train
from python_tests.torch_helpers import assert_identical


def by_layer(model):
    return [{"params": layer.parameters()} for layer in model]


@for_each_optimizer("native", "torch")
@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(["replace", "remove", "add", "move", "drop", "reverse"]), max_size=5),
    st.randoms(),
)
def test_each_parameter_trains_as_if_it_had_its_own_optimizer(make, edits, random):
    optimizer, alone = make(by_layer(new_model())), {}
    for round_number, edit in enumerate([None, *edits]):
        groups = optimizer.param_groups
        group = random.choice([group["params"] for group in groups if group["params"]])
        index, spare = random.randrange(len(group)), len(parameters_of(optimizer)) - len(group)
        fresh = nn.Parameter(torch.randn(random.choice([group[index].shape, (5, 4), (1,)])))
        if edit == "replace":
            group[index] = fresh
        elif edit == "remove" and spare:
            del group[index]
        elif edit == "add":
            optimizer.add_param_group({"params": [fresh]})
        elif edit == "move":
            random.choice(groups)["params"].insert(0, group.pop(index))
        elif edit == "drop" and spare:
            optimizer.param_groups = [each for each in groups if each["params"] is not group]
        elif edit == "reverse":
            groups.reverse()
        for parameter in parameters_of(optimizer):
            if parameter not in alone:
                alone[parameter] = make([copy.deepcopy(parameter)])
        for each in (optimizer, *alone.values()):
            train(each, [2 * round_number, 2 * round_number + 1])
        for parameter in parameters_of(optimizer):
            torch.testing.assert_close([parameter], parameters_of(alone[parameter]))
    # What is saved fits an optimizer that is created for the groups as they now are.
    fresh = make([{"params": list(group["params"])} for group in optimizer.param_groups])
    fresh.load_state_dict(optimizer.state_dict())
    assert_identical(state_of(fresh), state_of(optimizer))
    assert fresh.nbytes == optimizer.nbytes


@for_each_optimizer()
def test_a_replaced_head_trains_and_the_old_one_stops(make):
    model = new_model()
    optimizer = make(by_layer(model))
    train(optimizer)
    old, new = model[2], nn.Linear(9, 3)
    old.weight.grad = torch.ones_like(old.weight)
    before = old.weight.clone(), new.weight.clone()
    optimizer.param_groups[2]["params"] = list(new.parameters())
    train(optimizer)
    assert torch.equal(old.weight, before[0])
    assert not torch.equal(new.weight, before[1])
    assert old.weight not in optimizer.state


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("commit", ["step", "manual"])
def test_what_is_left_of_a_shared_slot_stays_protected(backend, commit):
    model = new_model()
    slots = [list(layer.parameters()) for layer in model]
    optimizer = OrthogonalSGD(by_layer(model), slots=slots, commit=commit, backend=backend)
    train(optimizer)
    bases = [optimizer.space.basis(slot) for slot in range(3)]
    del optimizer.param_groups[0]
    del optimizer.param_groups[0]["params"][1]  # the second layer's bias
    assert optimizer.space.sizes == (81, 30)
    assert_identical(optimizer.space.basis(1), bases[2])
    before = model[1].weight.clone()
    train(optimizer, [7])
    change = array(model[1].weight - before).ravel()
    assert change.any()
    assert share_inside(array(bases[1][:, :81]), change) < 1e-4
    optimizer.param_groups[0]["params"].append(model[1].bias)
    assert optimizer.space.sizes == (90, 30)
    assert not optimizer.space.basis(0)[:, 81:].any()


BAD = {
    "float64": lambda model: torch.zeros(3, dtype=torch.float64, requires_grad=True),
    "sparse": lambda model: torch.eye(3).to_sparse().requires_grad_(),
    "elsewhere": lambda model: torch.zeros(3, device="meta", requires_grad=True),
    "in another group": lambda model: model[0].weight,
    "no tensor": lambda model: model[0],
}


@for_each_optimizer()
@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("how", ["added", "put in place"])
def test_a_refused_change_changes_nothing(make, bad, how):
    model = new_model()
    optimizer = make(by_layer(model))
    train(optimizer)
    untouched, kept = copy.deepcopy(optimizer), optimizer.param_groups[2]["params"]
    entries = [nn.Parameter(torch.ones(4, 4)), BAD[bad](model)]
    if how == "added":
        with pytest.raises((TypeError, ValueError)):
            optimizer.add_param_group({"params": entries})
    else:
        optimizer.param_groups[2]["params"] = entries
        with pytest.raises((TypeError, ValueError)):
            optimizer.step()
        optimizer.param_groups[2]["params"] = kept
    for each in (optimizer, untouched):
        train(each, [5, 6])
    assert_identical(parameters_of(optimizer), parameters_of(untouched))
    assert_identical(optimizer.state_dict()["state"], untouched.state_dict()["state"])


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
@for_each_optimizer()
def test_a_group_with_a_repeat_or_a_bad_setting_is_not_added(make):
    optimizer, extra = make(new_model().parameters()), nn.Parameter(torch.ones(3))
    for group, message in [
        ({"params": [extra, extra]}, "twice"),
        ({"params": [extra], "lr": -1}, "lr"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1


@for_each_optimizer()
def test_a_parameter_that_grew_names_a_remedy_that_works(make):
    model = new_model()
    optimizer = make(by_layer(model), momentum=0)
    train(optimizer)
    model[2].weight.data = torch.zeros(5, 9)
    with pytest.raises(ValueError, match=r"new nn\.Parameter"):
        train(optimizer)
    grown = optimizer.param_groups[2]["params"][0] = nn.Parameter(model[2].weight.data)
    train(optimizer)
    assert grown.any()
