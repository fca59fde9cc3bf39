"""Models of release 0.1 are scored as their runs scored them."""

import pytest

from ogl_ext.deploy import evaluate_model
from ogl_ext.errors import InputError
from python_tests.release.test_folders import data_of, read


@pytest.mark.parametrize("name", ["default", "paper", "photos", "adapt"])
def test_the_test_images_give_the_stored_result(stored, name):
    run = stored / name / "finished"
    with pytest.raises(InputError, match="no longer at /moved/"):
        evaluate_model(run)
    result = evaluate_model(run, data_of(run, stored), split="test")
    assert result["warnings"] == []
    assert result["confusion"] == read(run / "result.json")["confusion"]


def test_an_old_model_is_scored_on_a_table(stored, copy_of):
    run, photos = stored / "photos/finished", copy_of("data/photos")
    expected = evaluate_model(run, photos)
    rows = [f"{file.relative_to(photos)},{file.parent.name}" for file in photos.glob("*/*.png")]
    (photos / "labels.csv").write_text("\n".join(["file,label", *rows]))
    result = evaluate_model(run, photos / "labels.csv")
    assert (result["samples"], result["confusion"]) == (20, expected["confusion"])
