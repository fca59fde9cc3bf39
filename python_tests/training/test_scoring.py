import copy
import math

import pytest
import torch
from torch.nn import functional
from torch.optim.swa_utils import update_bn

from ogl_ext.layers import set_backend
from ogl_ext.training import Scorer, Tally, scoring, seeded_generator


@pytest.fixture
def trained(new_trainer):
    trainer = new_trainer(steps=2)
    list(trainer.run())
    first, second = (trainer.sampler.space.sample(seeded_generator(seed)) for seed in (1, 2))
    return trainer.model, first, second


def new_scorer(supernet, batch):
    valid = [batch(20), batch(21), batch(22)]
    return Scorer(supernet, [batch(10)[0], batch(11)[0]], lambda start: valid[start // 8 :], 3)


def test_a_score_depends_on_nothing_scored_before_and_changes_nothing(trained, batch):
    supernet, first, second = trained
    before = copy.deepcopy(supernet.state_dict())
    alone, scorer = new_scorer(supernet, batch).score(first), new_scorer(supernet, batch)
    assert scorer.score(second) != alone
    assert scorer.score(first) == alone
    torch.testing.assert_close(supernet.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in supernet.modules())
    assert {getattr(module, "momentum", 0.1) for module in supernet.modules()} == {0.1}


@pytest.mark.parametrize("cache_bytes", [0, 15_000, 2**30])
def test_scores_equal_torchs_own_recalibration(trained, batch, monkeypatch, cache_bytes):
    monkeypatch.setattr(scoring, "_CACHE_BYTES", cache_bytes)
    supernet, architecture, _ = trained
    twin = copy.deepcopy(supernet).double()
    set_backend(twin, "torch")
    twin.architecture = architecture
    update_bn([batch(10)[0].double(), batch(11)[0].double()], twin)
    images, labels = map(torch.cat, zip(batch(20), batch(21), batch(22), strict=True))
    logits = twin.eval()(images.double())
    score = new_scorer(supernet, batch).score(architecture)
    assert score.loss == pytest.approx(functional.cross_entropy(logits, labels).item(), rel=1e-4)
    assert score.accuracy == (logits.argmax(1) == labels).double().mean()


def test_tally():
    tally = Tally(3, torch.device("cpu"))
    tally.add(torch.eye(3)[[0, 1, 1, 0]], torch.tensor([0, 1, 2, 2]))
    assert tally.score().accuracy == 0.5
    assert tally.confusion() == [[1, 0, 0], [0, 1, 0], [1, 1, 0]]
    assert tally.per_class()[2] == {"images": 2, "correct": 0}
    tally.add(torch.full((1, 3), math.nan), torch.tensor([0]))
    assert math.isnan(tally.score().accuracy)
    assert Tally(101, torch.device("cpu")).confusion() is None
