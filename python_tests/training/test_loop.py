import copy
import math

import pytest
import torch
from torch.nn import functional

from ogl_ext.methods import Method, MethodSetup
from ogl_ext.samplers import FixedSampler
from ogl_ext.spaces import get_space
from ogl_ext.training import DivergedError, Recipe, Trainer, seeded_generator

SPACE = get_space("darts")


def fixed(seed):
    return FixedSampler(SPACE, torch.device("cpu"), SPACE.sample(seeded_generator(seed)))


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def changed(before, model):
    return {n for n, tensor in model.state_dict().items() if not torch.equal(tensor, before[n])}


def test_steps_equal_clipped_torch_sgd(new_trainer, batch):
    sampler = fixed(1)
    trainer = new_trainer("none", sampler=sampler, steps=3, grad_clip=0.05, label_smoothing=0.1)
    twin = copy.deepcopy(trainer.model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=1, momentum=0.9, weight_decay=3e-4)
    for step, record in enumerate(trainer.run()):
        images, labels = batch(step)
        optimizer.zero_grad()
        logits = twin(images, sampler.architecture)
        loss = functional.cross_entropy(logits, labels, label_smoothing=0.1)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.05)
        optimizer.param_groups[0]["lr"] = 0.025 * (1 + math.cos(math.pi * step / 3))
        optimizer.step()
        assert norm > 0.05
        assert record["loss"] == pytest.approx(loss.item(), rel=1e-3)
        assert record["accuracy"] == (logits.argmax(1) == labels).float().mean()
    torch.testing.assert_close(trainer.model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)


def test_idle_operations_do_not_move(new_trainer):
    trainer = new_trainer()
    steps = trainer.run()
    next(steps), next(steps)
    before = state_of(trainer.model)
    next(steps)
    active = {name for name, weight in trainer.model.named_parameters() if weight.grad is not None}
    operations = {".".join(name.split(".")[:4]) for name in active}
    moved = {name for name in changed(before, trainer.model) if "conv" in name}
    assert moved
    assert all(".".join(name.split(".")[:4]) in operations for name in moved)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_step_changes_nothing_and_is_reported(new_trainer, batch, poison):
    def train(step):
        images, labels = batch(step)
        return images * (poison if step == 2 else 1), labels

    trainer = new_trainer(train=train)
    steps = trainer.run()
    next(steps), next(steps)
    before, space = state_of(trainer.model), trainer.method.optimizer.space
    bases = [space.basis(slot).clone() for slot in range(len(space))]
    record = next(steps)
    assert (record["skipped_steps"], record["loss"]) == (1, None)
    assert not changed(before, trainer.model)
    assert all(torch.equal(space.basis(slot), basis) for slot, basis in enumerate(bases))
    assert math.isfinite(list(steps)[-1]["loss"])


@pytest.mark.parametrize(("steps", "stops_by"), [(1000, 10), (4, 3)])
def test_repeated_non_finite_steps_stop_the_run(new_trainer, batch, steps, stops_by):
    trainer = new_trainer(train=lambda n: (batch(n)[0] * math.nan, batch(n)[1]), steps=steps)
    with pytest.raises(DivergedError, match=r"not finite.*which trained Genotype"):
        list(trainer.run())
    assert trainer.index == stops_by


def test_a_restored_trainer_continues_bit_for_bit(new_trainer):
    whole, second = new_trainer(drop_path=0.3), new_trainer(drop_path=0.3)
    steps = whole.run()
    next(steps), next(steps)
    saved = copy.deepcopy(whole.state_dict())
    records = list(steps)
    second.load_state_dict(saved)
    assert list(second.run()) == records
    assert not changed(state_of(whole.model), second.model)


def test_the_seed_chooses_the_paths(new_trainer):
    assert list(new_trainer(steps=1).run()) != list(new_trainer(steps=1, seed=1).run())


def test_stages_protect_every_layer_from_the_end_of_a_stage(new_trainer):
    setup = MethodSetup(rank=64, staged=True, all_layers=True)
    first = new_trainer(setup=setup, sampler=fixed(1), steps=2)
    method, classifier = first.method, first.model.classifier
    slots = method.protected_slots()
    assert sum(map(len, slots)) == len(list(first.model.parameters()))
    slot = next(n for n, weights in enumerate(slots) if weights[0] is classifier.weight)
    list(first.run())
    assert len(method.optimizer.space.basis(slot)) == 0
    method.end_stage()
    basis = method.optimizer.space.basis(slot)
    before = torch.nn.utils.parameters_to_vector(slots[slot]).detach()
    list(Trainer(fixed(2), method, first.recipe, first.feed, seed=1).run())
    change = torch.nn.utils.parameters_to_vector(slots[slot]).detach() - before
    assert len(basis) == 2
    assert (basis @ change).norm() < 1e-3 * change.norm()


def test_basis_memory_is_fixed(new_trainer):
    trainer = new_trainer(steps=3)
    planned = trainer.method.memory_bytes()
    list(trainer.run())
    assert trainer.method.memory_bytes() == planned > 0


def test_gradients_left_by_a_hook_never_reach_the_weights(new_trainer):
    class Untidy(Method):
        def after_update(self, path, step):
            for weight in self.model.parameters():
                weight.grad = torch.ones_like(weight)

    plain, other = new_trainer("none", steps=2), new_trainer("none", steps=2)
    other.method = Untidy(other.model, SPACE, MethodSetup())
    assert list(other.run()) == list(plain.run())
    assert not changed(state_of(plain.model), other.model)


def test_rates():
    warm = Recipe(steps=10, steps_per_epoch=5, lr=0.3, min_lr=0.1, warmup=0.2)
    assert [warm.rate(step) for step in (0, 1, 2, 6)] == pytest.approx([0.1, 0.2, 0.3, 0.2])
    stepped = Recipe(steps=10, steps_per_epoch=3, lr=0.1, epoch_decay=0.97)
    assert [stepped.rate(step) for step in (2, 3, 9)] == pytest.approx([0.1, 0.097, 0.1 * 0.97**3])


@pytest.mark.cuda
@pytest.mark.parametrize("bf16", [False, True])
def test_a_step_never_waits_for_the_gpu(new_trainer, batch, bf16):
    resident = tuple(tensor.cuda() for tensor in batch(0))
    trainer = new_trainer(train=lambda _: resident, device="cuda", steps=1000, bf16=bf16)
    steps = trainer.run()
    next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert [next(steps) for _ in range(5)] == [None] * 5
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_skipped_step_names_its_architecture_even_after_a_resume(new_trainer, batch):
    def train(step):
        return batch(step)[0] * (math.nan if step == 1 else 1), batch(step)[1]

    whole, resumed = new_trainer(train=train, steps=400), new_trainer(train=train, steps=400)
    steps, space = whole.run(), whole.sampler.space
    assert [next(steps) for _ in range(3)] == [None] * 3
    resumed.load_state_dict(copy.deepcopy(whole.state_dict()))
    record = next(steps)
    assert record["last_skipped_step"] == 2
    drawn = space.sample(seeded_generator(0, "path", 1))
    assert record["last_skipped_architecture"] == space.to_text(drawn)
    assert next(resumed.run()) == record
