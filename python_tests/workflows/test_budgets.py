"""`--max-latency`, `--minutes` and `--frontier`. Time is simulated, so no test depends on speed."""

import itertools
import math
from types import SimpleNamespace

import onnx
import pytest

from ogl_ext import load_model, run_search
from ogl_ext.deploy import latency, latency_estimate
from ogl_ext.deploy.export import export_onnx
from ogl_ext.engine.signals import Interrupted
from ogl_ext.errors import InputError
from ogl_ext.runs import read_json, write_json
from ogl_ext.selection.timing import thinned_to_fit
from ogl_ext.spaces import Task
from ogl_ext.spaces.cost import count_params
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import Scorer, Trainer

# The option with the fewest multiply-adds has the most parameters.
HEAVY_OR_BUSY = """
from torch import nn
from ogl_ext.spaces import Choice

def factory(task, size):
    classes = task.classes
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    heavy = nn.Sequential(*pool, nn.Linear(1, 300), nn.Linear(300, classes))
    busy = nn.Sequential(nn.Conv2d(1, 16, 3), *pool, nn.Linear(16, classes))
    return Choice("head", {"heavy": heavy, "busy": busy})
"""


def convolution_weights(model):
    """Stands in for a latency. Like the real one, it is not a sum of multiply-adds."""
    graph = onnx.load_from_string(model).graph
    sizes = {one.name: math.prod(one.dims) for one in graph.initializer}
    return sum(1 + sizes[n.input[1]] ** 0.5 for n in graph.node if n.op_type == "Conv") / 100


@pytest.fixture
def timed_models(monkeypatch):
    timed = []

    def latencies_ms(models, _):
        times = list(map(convolution_weights, models))
        timed.extend(times[1:])  # the first is the yardstick
        return times

    monkeypatch.setattr(latency, "latencies_ms", latencies_ms)
    monkeypatch.setattr(latency_estimate, "_PROBES", 5)
    return timed


@pytest.mark.parametrize(("space", "limit"), [("pretrained", 3.0), ("nb201", 1.6)])
def test_the_exported_model_meets_the_latency_limit(
    tiny_search, tiny_pretrained, tmp_path, timed_models, signal_at, space, limit
):
    flags = tiny_pretrained if space == "pretrained" else tiny_search | {"space": space}
    signal_at(Trainer, "_step", 2)
    with pytest.raises(Interrupted):
        run_search(out=tmp_path, max_latency=limit, **flags)
    assert max(timed_models) > limit
    timed_models.clear()
    run_search(out=tmp_path, resume=True, quiet=True)
    assert 0 < len(timed_models) <= 6  # only finalists: the estimate was stored
    export_onnx(tmp_path, tmp_path / "model.onnx")
    assert limit / 2 < convolution_weights((tmp_path / "model.onnx").read_bytes()) <= limit


def test_a_wrong_estimate_lets_nothing_slow_through(
    tiny_search, tmp_path, timed_models, monkeypatch
):
    monkeypatch.setattr(latency_estimate.LatencyEstimate, "timed", lambda *_: 100.0)
    result = run_search(out=tmp_path, space="nb201", max_latency=50, retrain=False, **tiny_search)
    assert "conv" not in result["architecture"]


def test_a_low_estimate_thins_the_best_candidates(
    tiny_pretrained, tmp_path, timed_models, monkeypatch
):
    monkeypatch.setattr(latency_estimate.LatencyEstimate, "timed", lambda of, one: 1.4 * of(one))
    # The busiest candidates score best, as they do after real training.
    monkeypatch.setattr(Scorer, "score", lambda _, one: (0.5, 1 / sum(one.widths)))
    result = run_search(out=tmp_path, max_latency=3.0, retrain=False, **tiny_pretrained)
    candidates = read_json(tmp_path / "candidates.json")["candidates"]
    bred, thinned = candidates[:6], candidates[6:]
    assert not max(bred, key=lambda each: each["score"])["selected"]
    assert result["architecture"] in [each["architecture"] for each in thinned]


def test_thinning_keeps_to_the_widths_of_good_candidates():
    space = PretrainedSpace("test_efficientnet")
    ranked = [each for each in space.even_slices() if len(each.widths) == len(space.menu.blocks)]
    widest, narrower = ranked[-1], ranked[-2]

    def estimate(one):
        return space.cost(one, Task(3, 3, 32, 32), space.network_size).madds

    # Even the narrower one is only just fast enough for the last share.
    estimate.timed = lambda one: estimate(one) + 2
    limit = min(estimate(narrower) / 0.74, estimate(widest))
    settings = SimpleNamespace(selection=SimpleNamespace(max_latency=limit))
    setup = SimpleNamespace(space=space, latency=estimate, seed=0, settings=settings)
    variants = thinned_to_fit(setup, 4 * [widest, narrower])
    assert len(variants) > 3
    for variant in variants:
        assert estimate(variant) <= limit
        assert variant.head in (widest.head, narrower.head)
        for width, *used in zip(variant.widths, widest.widths, narrower.widths, strict=True):
            assert width in used


@pytest.mark.parametrize("slow_timings", [{0, 1}, set(range(1, 100))])
def test_a_busy_spell_does_not_unseat_a_best_candidate_that_fits(
    tiny_pretrained, tmp_path, timed_models, monkeypatch, slow_timings
):
    timings = itertools.count()

    def timer(models):
        return [100.0 if next(timings) in slow_timings else 1.0]

    timer.counted_ms = []
    monkeypatch.setattr(latency_estimate.LatencyEstimate, "_timer", staticmethod(timer))
    run_search(out=tmp_path, max_latency=3.0, retrain=False, **tiny_pretrained)
    candidates = read_json(tmp_path / "candidates.json")["candidates"]
    assert len(candidates) == tiny_pretrained["candidates"]
    assert max(candidates, key=lambda each: each["score"])["selected"]


@pytest.mark.parametrize(
    ("before", "after", "limit", "warning"),
    [
        (1, 1.7, 3, "1.7 times slower while the finalists were timed"),
        (1.7, 1, 5, "1.7 times slower while latency was estimated"),
        (1, 1.7, 100, None),
        (1, 1, 3, None),
    ],
)
def test_a_long_busy_spell_that_may_shrink_the_model_is_named(
    tiny_pretrained, tmp_path, monkeypatch, capsys, before, after, limit, warning
):
    machine, clock = SimpleNamespace(slowdown=before), itertools.count()

    def latencies_ms(models, _):
        return [machine.slowdown * convolution_weights(model) for model in models]

    def score(_, one):
        machine.slowdown = after
        return 0.5, 1 / sum(one.widths)

    monkeypatch.setattr(latency, "latencies_ms", latencies_ms)
    monkeypatch.setattr(latency, "perf_counter", lambda: 10 * next(clock))
    monkeypatch.setattr(Scorer, "score", score)
    run_search(out=tmp_path, max_latency=limit, retrain=False, **tiny_pretrained | {"quiet": False})
    errors = " ".join(capsys.readouterr().err.split())
    assert warning in errors if warning else "times slower" not in errors


def test_an_impossible_latency_is_refused_with_the_minimum(tiny_search, tmp_path, timed_models):
    with pytest.raises(InputError, match="cannot be met") as refusal:
        run_search(out=tmp_path / "run", space="nb201", max_latency=0.001, **tiny_search)
    assert f"is {timed_models[0]:.3g} ms" in str(refusal.value)
    assert not (tmp_path / "run").exists()


@pytest.fixture
def clock(monkeypatch):
    """A step takes a second, and a score half of one."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    for module in ("engine.run", "workflows.budget", "workflows.search"):
        monkeypatch.setattr(f"ogl_ext.{module}.time", clock)

    def takes(owner, name, seconds):
        original = getattr(owner, name)

        def slowed(*arguments):
            clock.now += seconds
            return original(*arguments)

        monkeypatch.setattr(owner, name, slowed)

    takes(Trainer, "_step", 1.0)
    takes(Scorer, "score", 0.5)
    return clock


def unscheduled(flags):
    planned = ("steps", "retrain_steps", "candidates", "finalists")
    return {name: v for name, v in flags.items() if name not in planned} | {"quiet": True}


@pytest.mark.parametrize("more", [{}, {"retrain": False}, {"frontier": 2}])
def test_the_command_fills_its_minutes(tiny_search, tmp_path, clock, more):
    run_search(out=tmp_path, minutes=3, space="nb201", **unscheduled(tiny_search), **more)
    assert 0.7 * 180 < clock.now <= 180


def test_a_planned_run_resumes_and_repeats(tiny_pretrained, tmp_path, clock, signal_at):
    signal_at(Trainer, "_step", 60)
    first, second = tmp_path / "first", tmp_path / "second"
    with pytest.raises(Interrupted):
        run_search(out=first, minutes=2.5, **unscheduled(tiny_pretrained))
    run_search(out=first, resume=True, quiet=True)
    assert 0.7 * 150 < clock.now <= 150
    run_search(out=second, settings=first / "config.json")
    file = "model.safetensors"
    assert (first / file).read_bytes() == (second / file).read_bytes()


def test_too_few_minutes_are_refused_with_a_minimum_that_works(tiny_search, tmp_path, clock):
    with pytest.raises(InputError, match="too short") as refusal:
        run_search(out=tmp_path / "run", minutes=0.1, **unscheduled(tiny_search))
    assert not (tmp_path / "run").exists()
    least, clock.now = float(str(refusal.value).split("about ")[1].split(". ")[0]), 0.0
    run_search(out=tmp_path / "run", minutes=least, **unscheduled(tiny_search))
    assert 0.7 * 60 * least < clock.now <= 60 * least


@pytest.mark.parametrize("space", ["pretrained", "darts"])
def test_a_frontier_has_growing_models_that_work_alone(
    tiny_search, tiny_pretrained, tmp_path, signal_at, with_latency, space
):
    flags = tiny_pretrained if space == "pretrained" else tiny_search | {"trial_steps": 0}
    signal_at(Trainer, "_step", 15)  # in the second largest model
    with pytest.raises(Interrupted, match=f"--out {tmp_path} --resume"):
        run_search(out=tmp_path, frontier=3, max_params=50_000, **flags)
    result = run_search(out=tmp_path, resume=True)
    models = result["frontier"]
    assert [model["path"] for model in models] == ["frontier/1", "frontier/2", "."]
    assert all(a["madds"] < b["madds"] for a, b in itertools.pairwise(models))
    for model in models:
        loaded = load_model(tmp_path / model["path"])
        assert sum(p.numel() for p in loaded.parameters()) == model["params"] <= 50_000
        own = read_json(tmp_path / model["path"] / "result.json")
        assert model["latency_ms"] == own["latency_ms"] > 0
    assert "Latency, ms" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("limit", [{"max_params": 900}, {"max_cost": 900}])
def test_smaller_models_never_break_a_limit(tiny_search, tmp_path, limit, capsys):
    (tmp_path / "heads.py").write_text(HEAVY_OR_BUSY)
    cost = (lambda network, _: count_params(network)) if "max_cost" in limit else None
    flags = tiny_search | limit | {"space": f"{tmp_path / 'heads.py'}:factory", "cost": cost}
    result = run_search(out=tmp_path / "run", frontier=2, **flags)
    assert [model["params"] <= 900 for model in result["frontier"]] == [True]
    assert "there are only 1" in " ".join(capsys.readouterr().err.split())


def test_a_loose_limit_leaves_a_pretrained_frontier_as_it_is(tiny_pretrained, tmp_path):
    result = run_search(out=tmp_path, frontier=3, max_params=10**8, **tiny_pretrained)
    madds = [model["madds"] for model in result["frontier"]]
    assert madds[2] / 4 < madds[1] < 0.7 * madds[2]
    assert madds[0] < madds[1]
    # Any lower, and the supernet would not have trained such slices.
    for smaller, larger in itertools.pairwise(result["frontier"]):
        limits = read_json(tmp_path / smaller["path"] / "config.json")["settings"]
        assert limits["max_params"] >= larger["params"] / 2
        assert limits["max_madds"] >= larger["madds"] / 2


def test_the_summary_says_when_a_smaller_model_is_as_accurate(tiny_pretrained, tmp_path, capsys):
    result = run_search(out=tmp_path, frontier=2, **tiny_pretrained)
    for larger, is_named in ((0.5, True), (0.6, False)):
        result["frontier"][0]["valid_accuracy"] = 0.5
        result["frontier"][1]["valid_accuracy"] = larger
        write_json(tmp_path / "result.json", result)
        run_search(out=tmp_path, resume=True, quiet=False)
        said = " ".join(capsys.readouterr().out.split())
        assert ("Model 1 is smaller than model 2" in said) == is_named


def test_minutes_replace_a_files_schedule(finished_search, tmp_path, clock):
    with pytest.raises(InputError, match="too short"):
        run_search(out=tmp_path, settings=finished_search / "config.json", minutes=0.01)


def test_a_frontier_needs_retraining(tiny_search):
    with pytest.raises(InputError, match="leave out --no-retrain"):
        run_search(frontier=2, retrain=False, **tiny_search)
