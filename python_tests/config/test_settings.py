import json
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ogl_ext.config.effort import CPU, GPU, STREAMING_GPU
from ogl_ext.config.file import read_settings
from ogl_ext.config.flags import checked
from ogl_ext.config.plugins import configured
from ogl_ext.config.precedence import resolve
from ogl_ext.config.presets import PRESETS, search_preset
from ogl_ext.config.settings import FLAGS, Settings
from ogl_ext.errors import InputError
from ogl_ext.spaces import Task, get_space
from ogl_ext.workflows.search import COMMAND

CIFAR, IMAGENET = Task(100, 3, 32, 32), Task(1000, 3, 224, 224)
normalise = partial(checked, flags=FLAGS)


def resolved(task=CIFAR, images=45_000, effort=CPU, **given):
    invocation = COMMAND.invocation(**given)
    chosen = Settings.of(invocation.values())
    preset = search_preset(get_space(chosen.run.space), task, images, chosen, effort)
    assert preset.keys() <= FLAGS.keys()
    return SimpleNamespace(**Settings.of(invocation.values(preset)).values())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("epoch", 3, "Did you mean 'epochs'"),
        ("epochs", 0, "--epochs is 0, but must be at least 1"),
        ("epochs", 2.5, "whole number"),
        ("epochs", True, "whole number"),
        ("max_params", "400,000", "without separators"),
        ("max_params", "400.000", "without separators"),
        ("lr", "nan", "finite"),
        ("drop_path", 1, "at most 0.9"),
        ("preset", "fast", "quick, paper"),
        ("flip", "maybe", "true or false"),
    ],
)
def test_bad_values_are_named(name, value, message):
    with pytest.raises(InputError, match=message):
        normalise({name: value})


@given(st.sampled_from(list(FLAGS)), st.text() | st.floats() | st.integers() | st.lists(st.none()))
def test_any_value_is_accepted_or_refused_clearly(name, value):
    with suppress(InputError):
        values = normalise({name: value})
        assert normalise(json.loads(json.dumps(values))) == values


@pytest.mark.parametrize(
    "content",
    [
        b'# mine\nlr = 0.05  # peak\nmax-params = 4e5\ndata = "a #1; b"\nflip = true\n',
        b'\xef\xbb\xbflr;0,05;\r\n;;\r\nmax_params;400000;\r\ndata;"a #1; b";\r\nflip;TRUE;\r\n',
        "lr: 0,05\r\n--max-params: 400_000\r\ndata: 'a #1; b'\r\nflip: yes".encode("utf-16"),
        b'\xef\xbb\xbf{"lr": "0,05", "max_params": 400000,\r\n"data": "a #1; b", "flip": true}',
    ],
)
def test_settings_files_as_people_save_them(tmp_path, content):
    (tmp_path / "settings").write_bytes(content)
    expected = {"lr": 0.05, "max_params": 400_000, "data": "a #1; b", "flip": True}
    assert read_settings(tmp_path / "settings") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("lr=1\nlr=2", "Line 2 sets lr a second"), ("[search]", "Line 1"), ("{", "JSON")],
)
def test_bad_settings_files_name_the_place(tmp_path, text, message):
    (tmp_path / "mine.txt").write_text(text)
    with pytest.raises(InputError, match=rf"mine\.txt.*{message}"):
        read_settings(tmp_path / "mine.txt")


def test_options_take_the_type_of_their_default():
    def method(model, *, alpha=0.3, refresh=10):
        return alpha, refresh

    for text in ("alpha=0,1 refresh=5", "alpha = 0.1,refresh=5", "alpha=0.1; refresh=5"):
        assert configured("method", {"m": method}, "m", text)(None) == (0.1, 5)
    with pytest.raises(InputError, match=r"no option 'beta'.*alpha=0.3 refresh=10"):
        configured("method", {"m": method}, "m", "beta=1")


def test_the_paper_preset():
    ogl = resolved(preset="paper")
    assert (ogl.cells, ogl.channels, ogl.batch_size, ogl.epochs, ogl.steps) == (
        8,
        16,
        64,
        240,
        None,
    )
    assert (ogl.retrain_cells, ogl.retrain_channels, ogl.retrain_batch_size) == (20, 36, 96)
    assert (ogl.retrain_epochs, ogl.cutout, ogl.drop_path, ogl.auxiliary) == (1000, 0.5, 0.2, 0.4)
    assert resolved(preset="paper", method="none").retrain_epochs == 600
    assert resolved(preset="paper", sampler="gdas").retrain_epochs == 600
    large = resolved(IMAGENET, preset="paper")
    assert (large.retrain_cells, large.retrain_channels, large.retrain_epochs) == (14, 52, 250)
    assert (large.retrain_batch_size, large.label_smoothing, large.drop_path) == (128, 0.1, 0)


def test_quick_grows_with_the_data_up_to_a_budget():
    steps = [resolved(images=images).retrain_steps for images in (1000, 2000, 10**6, 10**7)]
    assert steps[0] < steps[1] < steps[2] == steps[3]


@pytest.mark.parametrize("images", [20, 1000, 5000, 10**5, 10**7])
@pytest.mark.parametrize("side", [32, 224])
def test_a_gpu_trains_the_same_networks_on_more_images(images, side):
    task = Task(10, 3, side, side)
    cpu, gpu = (resolved(task, images, effort, space="nb201") for effort in (CPU, GPU))
    assert (gpu.channels, gpu.retrain_channels) == (cpu.channels, cpu.retrain_channels)
    assert gpu.steps * gpu.batch_size >= cpu.steps * cpu.batch_size
    assert gpu.retrain_steps * gpu.batch_size >= cpu.retrain_steps * cpu.batch_size
    assert gpu.steps + gpu.retrain_steps <= 30_000
    assert gpu.batch_size == cpu.batch_size or images // gpu.batch_size >= 32


def test_a_gpus_batch_follows_the_data():
    assert [resolved(images=n, effort=GPU).batch_size for n in (500, 5000, 10**6)] == [32, 128, 256]
    assert resolved(IMAGENET, effort=GPU).batch_size == 64
    streamed = resolved(effort=STREAMING_GPU)
    assert streamed.retrain_steps * streamed.batch_size == pytest.approx(300_000, rel=0.01)
    assert resolved(effort=GPU, preset="paper") == resolved(preset="paper")


def test_a_trials_batch_shrinks_with_the_retrainings():
    sizes = [resolved(effort=GPU, batch_size=n).trial_batch_size for n in (None, 128, 16)]
    assert sizes == [128, 64, 32]
    assert resolved(batch_size=512).trial_batch_size == 32
    assert resolved(effort=GPU, batch_size=16, trial_batch_size=100).trial_batch_size == 100


@pytest.mark.parametrize("preset", PRESETS)
def test_limits_in_nb201_refer_to_the_benchmarks_network(preset):
    settings = resolved(space="nb201", preset=preset)
    assert (settings.retrain_cells, settings.retrain_channels) == (5, 16)


def test_flags_override_the_preset():
    usual, halved = resolved(), resolved(batch_size=32)
    assert halved.retrain_batch_size == 32
    assert (halved.steps, halved.retrain_steps) == (2 * usual.steps, 2 * usual.retrain_steps)
    assert (resolved(epochs=3).steps, resolved(retrain_epochs=3).retrain_steps) == (None, None)
    assert resolved(epochs=3, steps=7).steps == 7


def test_the_method_is_ogl_unless_the_options_are_the_filters():
    assert resolved().method == resolved(preset="paper").method == resolved(rank=8).method == "ogl"
    assert resolved(method_options="shared=true").method == "ogl"
    for options in ("alpha=0,1", "decay = 0.9; refresh=5", "depthwise=shared"):
        assert resolved(method_options=options).method == "ogl-filter"
    assert resolved(method_options="alpha=2", method="di").method == "di"


def test_the_paper_preset_has_none_of_the_quick_supernets_aids():
    paper = resolved(preset="paper")
    assert (paper.sampler, paper.selection, paper.generations) == ("random", "supernet", 0)
    assert (paper.align, paper.half_resolution, paper.supernet_shift) == (False, None, None)


def test_flags_keep_their_meaning_under_the_quick_preset():
    assert resolved().generations > 0
    assert resolved(oversample=3).generations == resolved(sampler="gdas").generations == 0
    assert resolved(oversample=3, generations=2).generations == 2
    assert resolved(half_resolution=False).steps < resolved().steps
    assert resolved(shift=0.25).supernet_shift is None


def test_a_config_from_before_a_setting_repeats_its_run(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"command": "search", "settings": {"steps": 5}}))
    old = resolved(settings=path)
    assert (old.steps, old.align, old.half_resolution, old.generations) == (5, False, None, 0)
    path.write_text(json.dumps({"settings": {"steps": 5}}))
    assert read_settings(path) == {"steps": 5}


@given(
    st.integers(1000, 10**12), st.sampled_from(",' "), st.sampled_from(["max_cost", "max_params"])
)
def test_grouped_thousands_are_never_read_as_another_number(number, separator, name):
    with pytest.raises(InputError):
        normalise({name: f"{number:,} ".replace(",", separator)})


@pytest.mark.parametrize(
    ("text", "number"), [("0,025", 0.025), ("1,5", 1.5), ("1234,567", 1234.567)]
)
def test_a_comma_that_cannot_group_is_a_decimal_mark(text, number):
    assert normalise({"max_cost": text}) == {"max_cost": number}


def test_a_point_that_may_group_is_not_passed_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="read as 400. For thousands, write 400000"):
        assert normalise({"max_cost": "400.000"}) == {"max_cost": 400}
    (tmp_path / "mine.json").write_text('{"max_params": 400.000}')
    with pytest.raises(InputError, match="without separators"):
        read_settings(tmp_path / "mine.json")


def test_options_refuse_grouped_thousands():
    with pytest.raises(InputError, match=r"Write 2500 or 2\.5"):
        configured("method", {"m": lambda *, alpha=0.3: alpha}, "m", "alpha=2,500")


def test_flags_win_over_a_file_a_run_and_the_preset():
    layers = {
        "file": {"lr": 2, "warmup": 2, "steps": 7},
        "run": {"lr": 3, "warmup": 3, "seed": 3},
        "preset": {"lr": 4, "warmup": 4, "seed": 4, "rank": 4},
    }
    assert resolve({"lr": 1}, **layers) == {"lr": 1, "warmup": 2, "seed": 3, "rank": 4, "steps": 7}
    assert "steps" not in resolve({"epochs": 1}, **layers)


def test_the_supernet_and_the_retraining_each_have_their_own_training():
    settings = Settings.of({"lr": 0.3, "min_lr": 0.1, "retrain_epochs": 2, "drop_path": 0.2})
    supernet, alone = settings.supernet.recipe(10), settings.retraining.recipe(10)
    assert (supernet.steps, supernet.lr, supernet.min_lr, supernet.drop_path) == (10, 0.3, 0.1, 0)
    assert (alone.steps, alone.lr, alone.min_lr, alone.drop_path) == (20, 0.025, 0, 0.2)
    assert Settings.of(settings.values()) == settings
    with pytest.raises(InputError, match="Did you mean 'retrain_lr'"):
        settings.but(retrain_rl=1)


def test_another_optimizer_brings_its_own_rate():
    preset = {"lr": 0.1, "retrain_lr": 0.1, "muon": 0.2}
    values = resolve({"retrain_optimizer": "adamw"}, preset=preset)
    assert (values["lr"], values["retrain_lr"], values["muon"]) == (0.1, 2e-3, 0)
    assert resolve({"optimizer": "adamw", "lr": 0.5}, preset=preset)["lr"] == 0.5
    assert resolve({"optimizer": "sgd"}, preset=preset)["lr"] == 0.1
