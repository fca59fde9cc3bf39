"""Runs docs/tutorial.md as written, and checks what it leaves behind."""

import json
import re
import runpy
import shlex
from pathlib import Path

import onnxruntime
import torch

from ogl_ext import load_model
from ogl_ext.cli import main

TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"


def test_from_a_folder_of_images_to_onnx(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    printed = []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text("utf-8"), re.DOTALL):
        if language == "console":  # it needs real photos and a download
            continue
        if language == "python":
            Path("step.py").write_text(code, "utf-8")
            runpy.run_path("step.py")
        else:
            program, *arguments = shlex.split(code.replace("\\\n", " "))
            assert (program, main(arguments)) == ("ogl", 0)
        printed.append(capsys.readouterr().out)
    _, _, predicted, _, served = printed
    assert predicted.split()[:2] == ["new.png", "zero"]
    assert served == "zero\n"

    result = json.loads(Path("runs/first/result.json").read_text("utf-8"))
    assert result["test_accuracy"] > 0.9
    assert result["params"] <= 20_000
    assert Path("runs/first/report.html").is_file()

    model, session = load_model("runs/first"), onnxruntime.InferenceSession("model.onnx")
    for count in (1, 7):
        images = torch.rand(count, 1, 8, 8, generator=torch.Generator().manual_seed(0))
        (logits,) = session.run(["logits"], {"images": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), model(images), atol=1e-4, rtol=0)
