import json

import onnx
import pytest
import torch
from torch import nn

from ogl_ext.cli import main
from ogl_ext.data import Preprocessing
from ogl_ext.deploy import export, runtime
from ogl_ext.deploy.model_file import Classifier
from ogl_ext.errors import InputError

CLASSES = ("猫", 'a "b"')


def use_network(monkeypatch, *layers):
    """Stands in for a run's model; the tutorial's test exports a real one."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(60, 2), *layers)
    model = Classifier(network, CLASSES, Preprocessing(3, 4, 5)).eval()
    monkeypatch.setattr(export, "load_model", lambda *arguments, **options: model)


def test_the_file_describes_itself_and_not_this_machine(tmp_path, monkeypatch):
    use_network(monkeypatch)
    assert export.export_onnx("run", tmp_path / "new/model.onnx") < 1e-4
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.onnx"]
    assert b".py" not in (tmp_path / "new/model.onnx").read_bytes()
    proto = onnx.load(tmp_path / "new/model.onnx")
    onnx.checker.check_model(proto)
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert metadata["classes"] == list(CLASSES)
    assert Preprocessing.from_json(metadata["preprocessing"]) == Preprocessing(3, 4, 5)
    axes = proto.graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param or axis.dim_value for axis in axes] == ["batch", 3, 4, 5]


class DiffersOnceExported(nn.Module):
    def forward(self, logits):
        return logits + 1e-3 * torch.compiler.is_exporting()


class Branches(nn.Module):
    def forward(self, logits):
        return logits if logits.sum() > 0 else -logits


@pytest.mark.parametrize(
    ("layer", "cause"), [(DiffersOnceExported, "differ.*by 0.001"), (Branches, "cannot export")]
)
def test_a_wrong_export_writes_nothing(tmp_path, monkeypatch, layer, cause):
    use_network(monkeypatch, layer())
    with pytest.raises(InputError, match=cause):
        export.export_onnx("run", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_other_files_are_never_replaced(finished_search, capsys):
    for target in (finished_search / "model.safetensors", finished_search):
        assert main(["export", str(finished_search), "--onnx", str(target)]) == 2
        assert "not an .onnx file" in capsys.readouterr().err


def test_missing_packages_are_named(finished_search, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "find_spec", lambda name: name != "onnxscript")
    with pytest.raises(InputError, match=r"pip install onnxscript$"):
        export.export_onnx(finished_search, tmp_path / "model.onnx")
