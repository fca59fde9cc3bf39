from itertools import pairwise

import pytest
from PIL import Image

from ogl_ext import run_adapt
from ogl_ext.adaxpert.scenario import Scenario
from ogl_ext.data import load_data
from ogl_ext.errors import InputError
from ogl_ext.runs import read_json
from ogl_ext.training import Trainer


@pytest.mark.parametrize(
    ("kind", "sizes", "train"),
    [
        ("volume", [10, 20, 40, 80, 100], [115, 230, 460, 920, 1150]),
        ("classes", [2, 4, 8, 10], [230, 460, 920, 1150]),
    ],
)
def test_each_stage_holds_the_one_before(kind, sizes, train):
    stages = Scenario(kind, images=1150).stages(load_data("digits"))
    assert list(stages) == sizes
    assert [len(stage.train) for stage in stages.values()] == pytest.approx(train, abs=8)
    for old, new in pairwise(stages.values()):
        for name in ("train", "valid", "test"):
            assert set(getattr(old, name).keys) <= set(getattr(new, name).keys)
        assert old.train.labels.unique().tolist() == list(range(len(old.classes)))


def test_a_scenario_compares_plots_and_goes_on(write_classes, tiny, tmp_path, monkeypatch):
    out, data = tmp_path / "out", write_classes(tmp_path / "d.npz", [30] * 4)
    arguments = {"out": out, "scenario": Scenario("classes", sweep=(1000,)), **tiny}
    result = run_adapt(data, **arguments)
    content = read_json(out / "scenario.json")
    assert [step["size"] for step in content["steps"]] == [2, 3, 4]
    for step in content["steps"]:
        madds = {name: model["madds"] for name, model in step["models"].items()}
        assert madds["smallest"] <= min(madds["adaxpert"], madds["no-distance"]) < madds["largest"]
        assert (step["from_first"]["wasserstein"] > 0) == (step["size"] > 2)
    assert step["models"]["adaxpert"]["test_accuracy"] == result["test_accuracy"]
    assert [entry["trade_off"] for entry in content["sweep"]] == pytest.approx([3e-4, 0.3])
    variant = read_json(out / "comparisons/003-no-distance-controller/config.json")
    assert variant["options"]["trade_off"] == 0
    for name in ("change", "accuracy", "sweep", "features"):
        with Image.open(out / f"{name}.png") as picture:
            assert len(picture.convert("L").getcolors()) > 50

    monkeypatch.setattr(Trainer, "run", lambda _: pytest.fail("trained again"))
    assert run_adapt(data, **arguments) == result
    assert read_json(out / "scenario.json") == content
    with pytest.raises(InputError, match="other data or flags"):
        run_adapt(data, seed=1, **arguments)
    with pytest.raises(InputError, match="holds a scenario"):
        run_adapt(data, out=out)
