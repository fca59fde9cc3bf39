import json

import numpy as np
import pytest
import torch
from PIL import Image

from ogl_ext import load_model
from ogl_ext.cli import main


@pytest.fixture
def predict(finished_search, capsys):
    def call(*arguments):
        status = main(["predict", str(finished_search), "--device", "cpu", *map(str, arguments)])
        printed = capsys.readouterr()
        return status, printed.out.splitlines(), printed.err

    return call


@pytest.fixture
def images(tiny_search):
    return np.load(tiny_search["data"])["images"]


def test_arrays_get_the_models_probabilities(predict, finished_search, tiny_search, images):
    model = load_model(finished_search)
    expected = model(torch.from_numpy(images[:, None]) / 255).softmax(1).tolist()
    status, lines, _ = predict(tiny_search["data"], "--json", "--top", 9)
    assert status == 0
    for line, probabilities in zip(map(json.loads, lines), expected, strict=True):
        found = {entry["class"]: entry["probability"] for entry in line["top"]}
        assert [found[name] for name in model.classes] == pytest.approx(probabilities, abs=1e-5)
        assert found[line["class"]] == line["probability"] == max(found.values())


def test_any_form_of_a_picture_gets_the_same_answer(predict, tmp_path, images):
    picture = Image.fromarray(images[0])
    picture.save(tmp_path / "a.png")
    picture.convert("CMYK").save(tmp_path / "b.TIF")
    Image.fromarray(images[0].astype(np.uint16) * 257).save(tmp_path / "c.png")
    np.savez(tmp_path / "d.npz", x=images[:1] / 255)
    (tmp_path / ".DS_Store").write_bytes(b"litter")
    status, lines, _ = predict(tmp_path)
    files, answers = zip(*(line.split("\t", 1) for line in lines), strict=True)
    assert files == tuple(str(tmp_path / n) for n in ("a.png", "b.TIF", "c.png", "d.npz[x][0]"))
    assert (status, len(set(answers))) == (0, 1)


def test_an_unreadable_file_stops_nothing_but_sets_the_status(predict, tmp_path, images):
    (tmp_path / "bad.png").write_bytes(b"text")
    (tmp_path / "bad.npz").write_bytes(b"text")
    np.savez(tmp_path / "no-batch.npz", images=np.dstack([images[0]] * 3))
    Image.fromarray(images[0]).resize((31, 45)).save(tmp_path / "good\t\x1b[2J\n.png")
    status, lines, errors = predict(tmp_path / "absent.png", tmp_path)
    assert status == 2
    assert [line.split("\t")[0] for line in lines] == [rf"{tmp_path}/good\t\x1b[2J\n.png"]
    assert all(name in errors for name in ("absent.png", "bad.png", "bad.npz", "first axis"))


def test_bad_arguments_are_refused(predict, tmp_path):
    for arguments, cause in (([tmp_path], "holds no files"), (["a.png", "--top", 0], "--top 0")):
        status, _, errors = predict(*arguments)
        assert status == 2
        assert cause in errors
