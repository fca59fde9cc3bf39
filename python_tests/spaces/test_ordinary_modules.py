"""What people put into a model of their own is searched, counted, saved and loaded."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

from ogl_ext import load_model, run_retrain, run_search
from ogl_ext.errors import InputError
from ogl_ext.spaces import SPACES, Choice, Limits, Size, Task
from ogl_ext.spaces.alignment import align_options
from ogl_ext.spaces.choice_space import ChoiceSpace
from ogl_ext.spaces.cost import count_params, measure

TASK, SIZE = Task(3, 1, 8, 8), Size(1, 4)


class Apply(nn.Module):
    """Runs `function(self, x)`, and holds the given modules, parameters and buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            plain = type(part) is torch.Tensor
            self.register_buffer(name, part) if plain else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def on_tokens(function, **parts):
    return Apply(lambda m, x: function(m, x.flatten(2).mT).mT.reshape(x.shape), **parts)


def conv():
    return nn.Conv2d(4, 4, 1, bias=False)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def space_of(layers, head=lambda task: nn.Linear(4, task.classes)):
    """`layers()` gives the option "it", and then any layers that follow the choice."""

    def factory(task, size):
        option, *rest = made if isinstance(made := layers(), list) else [made]
        choice = Choice("a", {"it": option, "skip": nn.Identity()})
        stem = nn.Conv2d(task.channels, 4, 3, padding=1), nn.BatchNorm2d(4)
        pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*stem, choice, *rest, *pool, head(task))

    return ChoiceSpace("mine", factory)


def track(module, x):
    if module.training:
        module.mean = 0.9 * module.mean + 0.1 * x.mean().detach()
        module.calls += 1
    return x - module.mean


def in_one_label():
    shared = conv()
    return [shared, Choice("a", {"it": shared, "skip": nn.Sequential(shared)})]


ORDINARY = {
    "lazy": lambda: [nn.Sequential(nn.LazyConv2d(4, 1), nn.LazyBatchNorm2d()), nn.LazyConv2d(4, 1)],
    "tied to a fixed layer": lambda: [conv()] * 3,
    "tied within a label": in_one_label,
    "parametrized": lambda: nn.Sequential(
        parametrizations.weight_norm(conv()),
        parametrizations.spectral_norm(conv()),
        nn.utils.spectral_norm(conv()),
        on_tokens(lambda m, t: m.f(t), f=parametrizations.orthogonal(nn.Linear(4, 4))),
    ),
    "norms": lambda: nn.Sequential(
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.GroupNorm(2, 4),
        nn.LayerNorm([4, 8, 8]),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.BatchNorm2d(4, momentum=None),
    ),
    "no weights": lambda: nn.ReLU(inplace=True),
    "partly frozen": lambda: nn.Sequential(conv().requires_grad_(False), conv(), nn.PReLU()),
    "unused and scalar weights": lambda: Apply(lambda m, x: x * m.s, s=weight(), spare=conv()),
    "buffers": lambda: Apply(
        lambda m, x: (x[:, m.order] * m.keep).clamp(min=m.floor),
        order=torch.arange(4).flip(0),
        keep=torch.ones(1, dtype=torch.bool).expand(4, 1, 1),
        floor=torch.tensor(-torch.inf),
        empty=torch.zeros(0, dtype=torch.uint8),
    ),
    "assigned buffers": lambda: Apply(track, mean=torch.zeros(()), calls=torch.tensor(0)),
    "view": lambda: Apply(
        lambda m, x: m.f(x.view(len(x), -1)).view(x.shape), f=nn.Linear(256, 256)
    ),
    "transformer": lambda: on_tokens(
        lambda m, t: m.lstm(m.f(t))[0],
        f=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        lstm=nn.LSTM(4, 4, batch_first=True),
    ),
}
METHODS = ["ogl", "ogl-filter", "di", "wpl", "nsas"]


@pytest.mark.parametrize("name", ORDINARY)
def test_a_whole_search(name, tiny_search, tmp_path, monkeypatch):
    space = space_of(ORDINARY[name])
    monkeypatch.setitem(SPACES, "mine", lambda: space)
    for architecture in space.covering():
        network = space.network(architecture, TASK, SIZE)
        assert space.cost(architecture, TASK, SIZE).params == count_params(network)
    settings = tiny_search | {"space": "mine", "quiet": True}
    method = METHODS[list(ORDINARY).index(name) % len(METHODS)]
    run_search(out=tmp_path / "search", method=method, **settings)
    result = run_retrain({"a": "it"}, settings["data"], out=tmp_path, steps=3, space="mine")
    model = load_model(tmp_path)
    assert count_params(model) == result["params"]
    assert model(torch.rand(2, 8, 8, 1).permute(0, 3, 1, 2)).isfinite().all()
    assert model.network.model[1].running_mean.any()


@pytest.mark.parametrize(
    ("layer", "params", "madds"),
    [
        (lambda: conv().requires_grad_(False), 16, 64 * 16),
        (lambda: nn.Sequential(*[conv()] * 2), 16, 2 * 64 * 16),
        (lambda: nn.ConvTranspose2d(4, 4, 1, bias=False), 16, 64 * 16),
        (lambda: Apply(lambda m, x: functional.conv2d(x, m.w), w=weight(4, 4, 1, 1)), 16, 64 * 16),
        (
            lambda: Apply(lambda m, x: torch.einsum("nchw,cd->ndhw", x, m.w), w=weight(4, 4)),
            16,
            1024,
        ),
        (lambda: on_tokens(lambda m, t: t * (t @ m.w)[..., None], w=weight(4)), 4, 64 * 4),
        (lambda: on_tokens(lambda m, t: m.f(t, t), f=nn.Bilinear(4, 4, 4, False)), 64, 64 * 64),
        (
            lambda: on_tokens(lambda m, t: functional.scaled_dot_product_attention(*[t[None]] * 3)),
            0,
            2 * 64 * 64 * 4,
        ),
        (
            lambda: on_tokens(
                lambda m, t: m.f(t), f=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            ),
            172,
            64 * (4 * 16 + 2 * 32) + 2 * 64 * 64 * 4,
        ),
        (
            lambda: on_tokens(lambda m, t: m.f(t)[0], f=nn.LSTM(4, 4, 1, False, batch_first=True)),
            128,
            64 * 128,
        ),
        (
            lambda: Apply(lambda m, x: x + m.f(m.q.expand(1, 4, 8, 8)), f=conv(), q=weight(1)),
            17,
            1024,
        ),
    ],
)
def test_everything_counts(layer, params, madds):
    space = space_of(layer)
    taken, skipped = (space.cost((index,), TASK, SIZE) for index in (0, 1))
    assert (taken.params - skipped.params, taken.madds - skipped.madds) == (params, madds)
    assert taken == measure(space.network((0,), TASK, SIZE), 1, 8, 8)
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.mkldnn.enabled


def test_costs_are_measured_once():
    built = []
    space = space_of(lambda: built.append(1) or conv())
    space.cost((0,), TASK, SIZE)
    built.clear()
    space.cost((1,), TASK, SIZE)
    assert not built


def test_advice_names_only_sizes_that_matter():
    with pytest.raises(InputError, match=r"Raise the limit\.$"):
        Limits(space_of(conv), TASK, Size(4, 4), max_params=1).check()
    with pytest.raises(InputError, match=r"or lower --retrain-channels\.$"):
        Limits(SPACES["nb201"](), TASK, SIZE, max_params=1).check()


@pytest.mark.parametrize("layers", [lambda: nn.LazyConv2d(4, 1), in_one_label])
def test_lazy_and_tied_options_are_aligned_once(layers):
    supernet = space_of(layers).supernet(TASK, SIZE)
    matrix = supernet.candidates()[0].weight[..., 0, 0]
    expected = 0.3 * matrix + 0.6 * torch.eye(4)
    align_options(supernet)
    torch.testing.assert_close(matrix, expected)


class WithExtraState(nn.Identity):
    def get_extra_state(self):
        return {"version": 1}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: Apply(lambda m, x: x, spare=nn.LazyLinear(2)), "lazy module.*spare.weight"),
        (lambda: Apply(lambda m, x: (x, x)), "'it' of 'a' returns a tuple"),
        (lambda: Apply(lambda m, x: x.reshape(1, 4, 8, 8)), "training step of a=it"),
        (lambda: nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True)), "a=it.*inplace operation"),
        (lambda: Apply(lambda m, x: m.f(x.double()).float(), f=conv().double()), "torch.float64"),
        (WithExtraState, "_extra_state' is not a dense tensor"),
        (
            lambda: Apply(lambda m, x: x + m.f(torch.tensor(0)), f=nn.Embedding(1, 8, sparse=True)),
            "sparse=False",
        ),
    ],
)
def test_what_cannot_work_is_named_before_training(
    layer, message, tiny_search, tmp_path, monkeypatch
):
    monkeypatch.setitem(SPACES, "mine", lambda: space_of(layer))
    out = tmp_path / "run"
    with pytest.raises(InputError, match=message):
        run_search(out=out, space="mine", **tiny_search)
    with pytest.raises(InputError, match=message):
        run_retrain({"a": "it"}, tiny_search["data"], out=out, space="mine")
    assert not out.exists()


def test_a_second_output_in_training_is_named():
    def head(task):
        return Apply(lambda m, x: (m.f(x), x) if m.training else m.f(x), f=nn.Linear(4, 3))

    with pytest.raises(InputError, match="gives a tuple"):
        space_of(conv, head).check(TASK, SIZE)


def test_a_path_with_nothing_to_train_is_named():
    def factory(task, size):
        first = Choice("a", {"conv": nn.Conv2d(1, 1, 1), "skip": nn.Identity()})
        second = Choice("b", {"skip": nn.Identity(), "conv": nn.Conv2d(1, 1, 1)})
        return nn.Sequential(first, second, nn.Flatten(), nn.Linear(64, 3).requires_grad_(False))

    space = ChoiceSpace("mine", factory)
    space.check(TASK, SIZE, (0, 0))
    with pytest.raises(InputError, match=r"a=skip, b=skip.*No trainable weight"):
        space.check(TASK, SIZE)
