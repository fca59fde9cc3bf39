"""The bases and filters pass through `torch.distributed.checkpoint`."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from ogl_ext import OrthogonalSGD
from ogl_ext.errors import InputError
from ogl_ext.runs.state import flatten, unflatten
from python_tests.optim.samples import for_each_optimizer, maker, new_model, state_of, train
from python_tests.torch_helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

OPTIONS = {
    "usual": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True, cpu_offload=True),
}


def trained(make, **options):
    model = new_model()
    optimizer = make(model.parameters(), **options)
    train(optimizer)
    return model, optimizer


def through_disk(folder, source, target, options=None):
    """`source` and `target` are each a model and its optimizer."""
    dcp.save(
        {"optimizer": get_optimizer_state_dict(*source, options=options)}, checkpoint_id=folder
    )
    state = {"optimizer": get_optimizer_state_dict(*target, options=options)}
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(*target, state["optimizer"], options=options)


def assert_continue_alike(source, target):
    for model, optimizer in (source, target):
        model.requires_grad_()
        train(optimizer, [8, 9, 10])
    assert_identical(target[0].state_dict(), source[0].state_dict())


@for_each_optimizer()
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("on_disk", [False, True])
def test_training_resumes_bit_for_bit(make, options, on_disk, tmp_path):
    source, options = trained(make), OPTIONS[options]
    model = copy.deepcopy(source[0])
    target = model, make(model.parameters(), lr=0.5)
    if on_disk:
        through_disk(tmp_path, source, target, options)
    else:
        state = get_optimizer_state_dict(*source, options=options)
        set_optimizer_state_dict(*target, state, options=options)
    assert_continue_alike(source, target)


@for_each_optimizer()
@pytest.mark.parametrize("options", ["usual", "flattened"])
@pytest.mark.parametrize("still_frozen", [False, True])
def test_a_frozen_layer_keeps_its_protection(make, options, still_frozen, tmp_path):
    source = trained(make, momentum=0)  # torch drops a frozen parameter's momentum
    model = copy.deepcopy(source[0])
    source[0][0].requires_grad_(False)
    model[0].requires_grad_(not still_frozen)
    target = model, make(model.parameters(), momentum=0)
    through_disk(tmp_path, source, target, OPTIONS[options])
    assert_continue_alike(source, target)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_parameters_with_no_state_of_their_own_can_be_flattened(on_disk, frozen, tmp_path):
    def with_optimizer(model):
        return model, OrthogonalSGD(model.parameters(), momentum=0, slots=[model[0].parameters()])

    source, options = with_optimizer(new_model()), OPTIONS["flattened"]
    train(source[1])
    source[0][0].weight.requires_grad_(not frozen)
    target = with_optimizer(copy.deepcopy(source[0]))
    if on_disk:
        through_disk(tmp_path, source, target, options)
    else:
        state = get_optimizer_state_dict(*source, options=options)
        set_optimizer_state_dict(*target, state, options=options)
    assert_continue_alike(source, target)


@for_each_optimizer()
def test_protection_follows_the_names_of_the_parameters(make):
    model, optimizer = trained(make)
    backwards = make(list(model.parameters())[::-1])
    set_optimizer_state_dict(model, backwards, get_optimizer_state_dict(model, optimizer))
    assert_identical(state_of(backwards), state_of(optimizer))


def test_shared_slots_tied_weights_and_two_optimizers(tmp_path):
    def build():
        model = new_model()
        model[0].bias = model[1].bias
        first = OrthogonalSGD(model[:2].parameters(), slots=[model[1].parameters()])
        return model, [first, OrthogonalSGD(model[2].parameters(), rank=0)]

    source, target = build(), build()
    for optimizer in source[1]:
        train(optimizer)
    through_disk(tmp_path, source, target)
    for saved, loaded in zip(source[1], target[1], strict=True):
        assert_identical(loaded.state_dict()["state"], saved.state_dict()["state"])
    assert len(target[1][0].space.basis(0)) == 3


@for_each_optimizer()
def test_the_state_fits_safetensors_and_json(make, tmp_path):
    source = trained(make)
    tree, tensors = flatten(source[1].state_dict())
    safetensors.torch.save_file(tensors, tmp_path / "state")
    model = copy.deepcopy(source[0])
    target = model, make(model.parameters())
    target[1].load_state_dict(unflatten(tree, safetensors.torch.load_file(tmp_path / "state")))
    assert_continue_alike(source, target)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda parameters: OrthogonalSGD(parameters, rank=2), "rank 4"),
        (lambda parameters: OrthogonalSGD(parameters, rank=0), "protects parameter 0"),
        (maker("orthogonal", "manual"), "manual"),
        (maker("filtered"), "protects parameter 1"),
        (maker("adamw"), "has no betas"),
    ],
)
def test_the_state_of_another_optimizer_is_refused_and_changes_nothing(make, message):
    state = get_optimizer_state_dict(*trained(maker("orthogonal")))
    model, optimizer = trained(make)
    before = state_of(optimizer)
    with pytest.raises(InputError, match=message):
        set_optimizer_state_dict(model, optimizer, state)
    assert_identical(state_of(optimizer), before)


def test_an_optimizer_pickled_whole_by_the_first_release_continues():
    source = trained(maker("orthogonal"))
    model, state = copy.deepcopy((source[0], source[1].__getstate__()))
    del state["_held"]  # which that release did not have
    optimizer = OrthogonalSGD.__new__(OrthogonalSGD)
    optimizer.__setstate__(state)
    assert_continue_alike(source, (model, optimizer))


def test_filters_pickled_by_the_first_release_are_found():
    source = trained(maker("filtered"))
    content = pickle.dumps(source, protocol=2)  # which spells names as plain lines
    assert b"ogl_ext.optim.layer_filter\n" in content
    old = content.replace(b"ogl_ext.optim.layer_filter\n", b"ogl_ext.optim.filters\n")
    assert_continue_alike(source, pickle.loads(old))  # noqa: S301


def test_a_state_without_bases_or_of_a_newer_format_is_refused():
    model, optimizer = trained(maker("orthogonal"))
    with pytest.raises(InputError, match="does not protect parameter 0"):
        optimizer.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    state = get_optimizer_state_dict(model, optimizer)
    state["state"]["0.weight"]["protection"]["format_version"] += 1
    with pytest.raises(InputError, match="upgrade"):
        set_optimizer_state_dict(model, optimizer, state)
