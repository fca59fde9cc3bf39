import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from ogl_ext.cli import main
from ogl_ext.data import Preprocessing
from ogl_ext.deploy import calibration, evaluate_model, export, int8, quantisation, weights
from ogl_ext.deploy.model_file import Classifier
from ogl_ext.deploy.predictor import onnx_predictor
from ogl_ext.errors import InputError
from ogl_ext.runs import read_json, write_json
from ogl_ext.training import seeded

IMAGES = torch.rand(48, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.fixture(scope="module")
def plain():
    """A float file of over 1 MB, with the layers of the usual pretrained networks."""
    with seeded(0):
        network = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, 2, 1), nn.SiLU()),
            Residual(nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, 32, 1, bias=False)),
            *(nn.Conv2d(32, 512, 1), nn.ReLU6(), nn.Conv2d(512, 512, 3, 1, 1, groups=512)),
            *(nn.Hardswish(), nn.Conv2d(512, 512, 1), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 3)),
        )
        for weight in (weight for weight in network.parameters() if weight.dim() > 1):
            nn.init.kaiming_normal_(weight)
    model = Classifier(network, ("a", "b", "c"), Preprocessing(3, 8, 8))
    return export.checked_onnx(model.eval())[0]


def as_loaded(content, path):
    """The graph that ONNX Runtime runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(content, options)
    return onnx.load(path).graph


@pytest.mark.parametrize(("share", "float_layers"), [(0, 0), (1 / 3, 2), (1, 6)])
def test_the_model_is_small_close_and_cannot_saturate(
    plain, tmp_path, monkeypatch, capfd, share, float_layers
):
    monkeypatch.setattr(quantisation, "_FLOAT_SHARES", [share])
    content = quantisation.quantise(plain, IMAGES[:32], IMAGES[32:]).content
    assert capfd.readouterr() == ("", "")
    assert len(content) < 0.3 * len(plain) > 300_000
    proto = onnx.load_from_string(content)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert metadata["quantisation"] == {"format_version": 1, "float_layers": float_layers}
    found, expected = (onnx_predictor(one, "").logits(IMAGES[32:]) for one in (content, plain))
    assert (found - expected).abs().max() < 0.05 * expected.abs().max()

    graph = as_loaded(content, tmp_path / "loaded.onnx")
    operators = [node.op_type for node in graph.node]
    assert operators.count("QLinearConv") == 6 - float_layers
    assert "Cast" not in operators
    signed = [numpy_helper.to_array(one) for one in graph.initializer if one.data_type == one.INT8]
    assert 2 * 255 * max(np.abs(one.astype(int)).max() for one in signed) < 2**15


def test_layers_are_left_in_float_until_the_answers_are_close(plain, monkeypatch):
    monkeypatch.setattr(quantisation, "_FLOAT_SHARES", [0, 1])
    monkeypatch.setattr(quantisation, "_MOST_DRIFT", 1)
    first = quantisation.quantise(plain, IMAGES[:32], IMAGES[32:])
    monkeypatch.setattr(quantisation, "_MOST_DRIFT", 0.99 * first.drift)
    second = quantisation.quantise(plain, IMAGES[:32], IMAGES[32:])
    assert (first.float_layers, second.float_layers, second.layers) == (0, 6, 7)


def test_a_bias_takes_back_the_mean_error_of_rounding(plain):
    graph = onnx.load_from_string(plain).graph
    constants, node = weights.Constants(graph), next(n for n in graph.node if n.op_type == "Conv")
    weight, bias = constants[node.input[1]], constants.bias(node)
    weights.correct_biases(graph, {node.input[0]: IMAGES.mean(0)}, floats=())
    step = weight.abs().amax((1, 2, 3), keepdim=True) / 64
    rounded = (weight / step).round() * step, weights.Constants(graph).bias(node)
    before, after = (torch.conv2d(IMAGES, *w, 2, 1) for w in ((weight, bias), rounded))
    torch.testing.assert_close(after.mean((0, 2, 3)), before.mean((0, 2, 3)))


def test_a_range_leaves_out_what_its_activation_ignores(plain):
    model = onnx.load_from_string(plain)
    ranges = calibration.observe(model, 100 * IMAGES).ranges
    inputs = {node.op_type: ranges.get(node.input[0]) for node in model.graph.node}
    assert -8 <= inputs["Sigmoid"][0] < 0 < 50 < inputs["Sigmoid"][1]
    assert -3 <= inputs["HardSwish"][0] < 0


def test_a_run_is_exported_compared_and_evaluated(finished_search, tiny_search, tmp_path, capsys):
    run, file = shutil.copytree(finished_search, tmp_path / "run"), tmp_path / "int8.onnx"
    config = read_json(run / "config.json")
    config["settings"]["data"] = "<Python object>"
    write_json(run / "config.json", config)
    command = ["export", str(run), "--onnx", str(file), "--int8"]
    assert main(command) == 2
    assert "Dataset in Python. Give the images with --data" in capsys.readouterr().err
    assert main([*command, "--data", tiny_search["data"]]) == 0
    printed = capsys.readouterr()
    assert "not exactly the run's" not in printed.err
    rows = {line.split()[0]: line.split()[1:] for line in printed.out.splitlines()[::-1]}
    scored = evaluate_model(file, tiny_search["data"], split="test")
    accuracies = read_json(run / "result.json")["test_accuracy"], scored["accuracy"]
    assert rows["Accuracy"][:2] == [f"{accuracy:.2%}" for accuracy in accuracies]
    assert f"{file.stat().st_size / 1000:.1f}" in rows["File"]
    assert float(rows["Latency"][0]) > 0
    assert main(["predict", str(file), tiny_search["data"]]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 90


def test_onnx_files_of_release_0_1_open_and_those_of_others_do_not(plain):
    proto = onnx.load_from_string(plain)
    shape = {"channels": 3, "height": 8, "width": 8, "centre_crop": None, "value_range": None}
    old = {"format_version": 1, "classes": ["a", "b", "c"], "preprocessing": shape}

    def opened(metadata):
        onnx.helper.set_model_props(proto, {k: json.dumps(v) for k, v in metadata.items()})
        return onnx_predictor(proto.SerializeToString(), "model.onnx")

    assert opened(old).preprocessing == Preprocessing(3, 8, 8, reader_version=1)
    for metadata, cause in (
        ({}, "does not name its classes"),
        (old | {"classes": ["a"]}, "do not fit"),
        (old | {"format_version": 99}, "Upgrade"),
    ):
        with pytest.raises(InputError, match=cause):
            opened(metadata)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"accuracy": 0.89}, []),
        ({"accuracy": 0.85}, ["less accurate than the float one, by 5.0 points (10 of 200"]),
        ({"latency_ms": 3}, ["slower than the float one on this machine: it takes 1.5 times"]),
        ({"latency_ms": 2, "bytes": 101}, ["no faster", "no smaller"]),
    ],
)
def test_drawbacks_are_said_plainly(change, expected):
    before = {"accuracy": 0.9, "latency_ms": 2, "bytes": 100}
    found = int8.drawbacks(before, before | {"latency_ms": 1, "bytes": 30} | change, 200)
    assert all(text in said for text, said in zip(expected, found, strict=True))
