import base64
import io
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest

from ogl_ext.data import Preprocessing
from ogl_ext.deploy import evaluate_model
from ogl_ext.errors import InputError
from ogl_ext.report import pictures, write_report
from ogl_ext.report.charts import Point, Series, chart, ticks
from ogl_ext.report.classes import interval
from ogl_ext.runs import read_json, write_json
from ogl_ext.spaces import get_space


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]

    def after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]


@pytest.fixture
def run(finished_search, tmp_path):
    return shutil.copytree(finished_search, tmp_path / "run")


def report_with(run, **changes):
    write_json(run / "result.json", read_json(run / "result.json") | changes)
    return Page(write_report(run, get_space("darts")).read_text("utf-8"))


def test_a_search_leaves_one_offline_page_with_every_section(finished_search):
    page = Page((finished_search / "report.html").read_text("utf-8"))
    result = read_json(finished_search / "result.json")
    assert page.after("Test accuracy", 1) == [f"{result['test_accuracy']:.2%}"]
    sections = {"Normal cell", "Reduction cell", "Classes", "Retraining", "Candidates", "Supernet"}
    assert sections <= set(page.texts)
    assert len(page.all("figure")) == 6
    candidates = read_json(finished_search / "candidates.json")["candidates"]
    assert sum(text.endswith(" parameters") for text in page.texts) == len(candidates)
    assert not page.all("script")
    addresses = [one[name] for _, one in page.elements for name in {"src", "href"} & one.keys()]
    assert addresses == [one["src"] for one in page.all("img") if one["src"].startswith("data:")]


def pixels_of(address):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))


def test_the_mistakes_are_shown_as_pictures(finished_search, tiny_search):
    page = Page((finished_search / "report.html").read_text("utf-8"))
    mistakes = evaluate_model(finished_search)["mistakes"]
    images = np.load(tiny_search["data"])["images"]
    assert len(page.all("img")) == len(mistakes) > 0
    for picture, mistake in zip(page.all("img"), mistakes, strict=True):
        assert (pixels_of(picture["src"]) == images[int(mistake["file"].split()[1])]).all()
    first = mistakes[0]
    assert page.after("Labelled ", 4) == [
        *(first["class"], "Taken for ", first["predicted"], f" {first['confidence']:.1%}")
    ]


@pytest.mark.parametrize(
    ("preprocessing", "shape", "brightest"),
    [
        (Preprocessing(3, 8, 6), (8, 6, 3), 20),
        (Preprocessing(1, 8, 6, value_range=(0, 65535)), (8, 6), 255),
        (Preprocessing(2, 8, 6), (8, 6), 255),
        (Preprocessing(13, 8, 6), (8, 6, 3), 255),
        (Preprocessing(3, 448, 112), (224, 56, 3), 20),
    ],
)
def test_any_input_can_be_seen(preprocessing, shape, brightest):
    dark = np.zeros((preprocessing.height, preprocessing.width, preprocessing.channels), np.uint8)
    dark[: preprocessing.height // 2] = 20
    shown = pixels_of(pictures.embed(dark, preprocessing))
    assert shown.shape == shape
    assert shown[0].min() == pytest.approx(brightest, abs=1)


def test_stored_mistakes_cannot_make_a_request_and_may_be_absent(run):
    stored = read_json(run / "mistakes.json")
    stored["mistakes"][0]["picture"] = "picture.png"
    write_json(run / "mistakes.json", stored)
    with pytest.raises(InputError, match=r"mistakes\.json: a mistake is damaged"):
        report_with(run)
    (run / "mistakes.json").unlink()
    assert "Mistakes" not in report_with(run).texts


def test_classes_are_listed_weakest_first_with_their_commonest_error(run):
    confusion = [[9, 1, 0], [3, 2, 5], [0, 0, 0]]
    counts = [{"images": sum(row), "correct": row[i]} for i, row in enumerate(confusion)]
    page = report_with(run, classes=["a", "b", "c"], confusion=confusion, per_class=counts)
    assert page.after("Most often taken for", 15) == [
        *("b", "10", "20.0%", "6% to 51%", "c", " (5)"),
        *("a", "10", "90.0%", "60% to 98%", "b", " (1)"),
        *("c", "0", "not tested"),
    ]


def test_users_text_stays_text(run):
    names = ["<script>alert(1)</script>", '" onmouseover="alert(1)', "</title><img src=x>&amp;"]
    data = read_json(run / "result.json")["data"] | {"name": "<img src=x>", "notes": names}
    skipped = [{"file": name + "\udce9", "reason": name} for name in names]
    stored = read_json(run / "mistakes.json")
    mistakes = [
        stored["mistakes"][0] | dict.fromkeys(["file", "class", "predicted"], n) for n in names
    ]
    write_json(run / "mistakes.json", stored | {"mistakes": mistakes, "explanation": names[0]})
    page = report_with(run, classes=names, data=data, skipped=skipped)
    assert not page.all("script")
    assert [one["src"] for one in page.all("img")] == [one["picture"] for one in mistakes]
    assert not any("onmouseover" in attributes for _, attributes in page.elements)
    assert set(names) <= set(page.texts)
    assert set(names) <= {attributes.get("title") for attributes in page.all("th")}


def test_a_run_without_retraining_or_candidates_says_so(run):
    (run / "candidates.json").unlink()
    (run / "metrics.jsonl").write_text('{"phase": "search", "epoch": 1, "loss": null}\n')
    page = report_with(run, test_accuracy=None, per_class=None, confusion=None)
    assert page.after("Test accuracy", 1) == ["none"]
    assert page.after("Validation accuracy", 2)[1] == "with the supernet's weights"
    assert not page.all("figure")


def frontier_of(*accuracies):
    figures = {"params": 10, "madds": 20, "latency_ms": None, "test_accuracy": 0.25}
    return [figures | {"path": ".", "valid_accuracy": each} for each in accuracies]


@pytest.mark.parametrize(
    ("accuracies", "pairs"),
    [
        ([0.6], []),
        ([0.6, 0.7, 0.8], []),
        ([0.6, 0.8, 0.8], [("2", "3")]),
        ([0.8, 0.6, 0.7, 0.9], [("1", "2"), ("1", "3")]),
    ],
)
def test_a_frontier_names_the_models_that_a_smaller_one_matches(run, accuracies, pairs):
    text = " ".join(report_with(run, frontier=frontier_of(*accuracies)).texts)
    assert re.findall(r"Model (\d) is smaller than model (\d)", text) == pairs


def test_a_frontier_that_trained_on_the_validation_images_is_not_judged_by_them(run):
    config = read_json(run / "config.json")
    config["settings"]["retrain_on_valid"] = True
    write_json(run / "config.json", config)
    page = report_with(run, frontier=frontier_of(0.8, 0.6))
    assert not {"80.00%", "60.00%"} & set(page.texts)
    assert "25.00%" in page.texts
    assert "The rest of this page is about the largest model." in page.texts


def test_a_thousand_classes_are_all_listed(run):
    names = [f"n{index}" for index in range(1000)]
    counts = [{"images": 4, "correct": 3}] * 1000
    page = report_with(run, classes=names, per_class=counts, confusion=None)
    assert page.texts.count("75.0%") == 1000
    assert "970 more" in page.texts


@pytest.mark.parametrize(("correct", "images"), [(0, 5), (5, 5), (1, 1), (350, 359)])
def test_the_interval_is_wilsons(correct, images):
    expected = binomtest(correct, images).proportion_ci(method="wilson")
    assert interval(correct, images) == pytest.approx(tuple(expected), abs=1e-6)


@given(st.lists(st.floats(0, 2.0**100, width=32), min_size=2, max_size=2).map(sorted))
def test_ticks_enclose_the_values(ends):
    marks = ticks(*ends)
    assert 2 <= len(marks) <= 9
    assert marks[0] <= ends[0] + 1e-8 * marks[-1]
    assert marks[-1] >= ends[1] * (1 - 1e-8)


def test_points_lie_on_their_grid_lines():
    points = [Point(0, 0.2), Point(10, 0.4), Point(30, 0.8)]
    page = Page(chart("", "", [Series("", "first", points, radius=3)]))
    labels = dict(zip(page.texts, page.all("text")[1:], strict=True))
    for point, circle in zip(points, page.all("circle"), strict=True):
        assert (circle["cx"], circle["cy"]) == (
            labels[f"{point.x}"]["x"],
            labels[f"{point.y}"]["y"],
        )
