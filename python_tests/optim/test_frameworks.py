"""Training frameworks take our optimizers. The real ones are tested where they are installed."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from ogl_ext import FilteredSGD, OrthogonalSGD
from python_tests.optim.samples import KINDS, SETTINGS, for_each_optimizer, maker, new_model, train
from python_tests.torch_helpers import assert_identical, rng

CLIP = 0.05
# These two protect nothing, so they must train just as torch's SGD does.
UNPROTECTED = [
    lambda parameters: torch.optim.SGD(parameters, **SETTINGS),
    lambda parameters: OrthogonalSGD(parameters, rank=0, **SETTINGS),
    lambda parameters: FilteredSGD(parameters, protected=[], **SETTINGS),
]


def samples():
    inputs = torch.randn(16, 6, generator=rng())
    return [{"x": x, "labels": x[:3].argmax()} for x in inputs]


def assert_same_as_sgd(fit):
    expected, *ours = (fit(make).state_dict() for make in UNPROTECTED)
    for found in ours:
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@for_each_optimizer()
def test_a_scaler_treats_them_as_it_treats_sgd(make):
    """Frameworks clip only if this flag is off, and take a call of `step` to mean no overflow."""
    model, calls = new_model(), []
    optimizer, scaler = make(model.parameters()), torch.amp.GradScaler("cpu", init_scale=1024)
    assert not getattr(optimizer, "_step_supports_amp_scaling", False)
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    for factor, steps in [(1, 1), (torch.inf, 1), (1, 2)]:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(factor * model(torch.ones(6)).float().sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
        assert len(calls) == steps


@for_each_optimizer()
def test_a_wrapper_that_subclasses_and_forwards_loses_nothing(make):
    """Lightning's wrapper runs our methods on itself, and only `step` on the optimizer."""
    optimizer, plain = (make([{"params": m.parameters()} for m in new_model()]) for _ in range(2))

    class Wrapper(type(optimizer)):
        def __init__(self):
            self.step = optimizer.step

        def __getattr__(self, name):
            return getattr(optimizer, name)

    for each in (Wrapper(), plain):
        train(each)
        del each.param_groups[0]
        each.add_param_group({"params": nn.Parameter(torch.ones(4, 4))})
        each.state_dict()
        train(each, [5, 6])
    assert_identical(optimizer.state_dict()["state"], plain.state_dict()["state"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning_with_mixed_precision_and_clipping(precision, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            self.layers, self.make = new_model(), make

        def training_step(self, batch):
            return functional.cross_entropy(self.layers(batch["x"]), batch["labels"])

        def configure_optimizers(self):
            optimizer = self.make(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def fit(make, epochs=2, start=None):
        scaler = torch.amp.GradScaler("cpu", 2.0**20) if precision == "16-mixed" else None
        trainer = lightning.Trainer(
            accelerator="cpu",
            plugins=lightning.plugins.MixedPrecision(precision, "cpu", scaler),
            gradient_clip_val=CLIP,
            max_epochs=epochs,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        module = Module(make)
        trainer.fit(module, torch.utils.data.DataLoader(samples(), 2), ckpt_path=start)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module

    assert_same_as_sgd(fit)
    for make in map(maker, KINDS):
        fit(make, epochs=1)
        assert_identical(fit(make, start=tmp_path / "1.ckpt").state_dict(), fit(make).state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scaled", [False, True])
def test_hugging_faces_trainer_with_mixed_precision_and_clipping(scaled, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = new_model()

        def forward(self, x, labels):
            with torch.autocast("cpu", torch.float16 if scaled else torch.bfloat16):
                return {"loss": functional.cross_entropy(self.layers(x), labels)}

    def fit(make, start=None):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            bf16=True,
            max_grad_norm=CLIP,
            per_device_train_batch_size=2,
            num_train_epochs=2,
            save_steps=8,
            report_to=[],
            disable_tqdm=True,
        )
        model = Model()
        trainer = transformers.Trainer(
            model, arguments, train_dataset=samples(), optimizers=(make(model.parameters()), None)
        )
        if scaled:  # as fp16 does on a GPU; the first steps overflow, and must not be scheduled
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**20)
            trainer.accelerator.state._mixed_precision = "fp16"
        trainer.train(resume_from_checkpoint=start)
        assert (trainer.lr_scheduler.last_epoch < 16) == scaled
        return model

    assert_same_as_sgd(fit)
    for make in map(maker, KINDS):
        whole = fit(make).state_dict()
        assert_identical(fit(make, str(tmp_path / "checkpoint-8")).state_dict(), whole)
