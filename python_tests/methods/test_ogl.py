import pytest

from ogl_ext import run_search
from ogl_ext.kernels.plans import NativeStepPlan


@pytest.mark.parametrize("shared", [False, True])
def test_shared_layers_get_a_basis_only_if_asked(rig, shared):
    made = rig("ogl", shared=shared)
    protected = {weight for slot in made.method.protected_slots() for weight in slot}
    assert (made.model.classifier.weight in protected) == shared
    assert made.method.memory_bytes() > rig("ogl").method.memory_bytes() or not shared


def test_the_default_search_fills_its_bases_on_the_fused_kernels(
    tiny_search, tmp_path, monkeypatch
):
    step, filled = NativeStepPlan.step, []
    plan = NativeStepPlan.__init__

    def remember(self, effective, *arguments):
        self.bases = effective
        plan(self, effective, *arguments)

    def count(self, *arguments):
        done = step(self, *arguments)
        filled.append(int(self.bases.rows.count_nonzero()))
        return done

    monkeypatch.setattr(NativeStepPlan, "__init__", remember)
    monkeypatch.setattr(NativeStepPlan, "step", count)
    run_search(out=tmp_path, resume=True, retrain=False, trial_steps=0, **tiny_search)
    assert len(filled) == tiny_search["steps"]
    assert 0 < filled[0] < filled[-1]
