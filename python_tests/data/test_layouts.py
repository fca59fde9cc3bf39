"""Links, folds, levels of folders and masks."""

import json

import numpy as np
import pytest
from PIL import Image

from ogl_ext import run_adapt, run_retrain
from ogl_ext.data import load_data, read_inputs
from python_tests.data.samples import (
    assert_holds,
    assert_refused,
    everything,
    pictures,
    remarks,
    write_folders,
)

IMAGES, LABELS = pictures(18, 16, 16)
NAMES = ("ant", "bee", "cow")
MASKS = (pictures(18, 16, 16, 1, seed=5)[0] > 127).astype(np.uint8) * 255


def assert_clean(data):
    assert_holds(everything(data), IMAGES, LABELS)
    assert (data.classes, data.samples) == (NAMES, 18)


def write_groups(root, groups):
    for start, group in zip((0, 9), groups, strict=True):
        write_folders(root / group, IMAGES[start : start + 9], LABELS[:9], NAMES)
    return root


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("ant/up", ".."),
        ("ant/further", "../.."),
        ("ant/bees", "../bee"),
        ("cow/ants", "../ant"),
        ("ant/one.png", "../bee/1.png"),
        ("ant/again.png", "0.png"),
        ("ant/self", "self"),
        ("all", "."),
        ("alias", "cow"),
    ],
)
def test_each_file_is_read_once_under_its_own_class(tmp_path, link, target):
    root = write_folders(tmp_path / "set", IMAGES, LABELS, NAMES)
    write_folders(tmp_path / "neighbour", *pictures(seed=1))
    (root / link).symlink_to(target)
    assert_clean(load_data(root))


def test_links_to_files_kept_elsewhere_are_followed(tmp_path):
    store = write_folders(tmp_path / "store", IMAGES, LABELS, NAMES)
    for name in ("bee", "cow"):
        (tmp_path / "set" / name).mkdir(parents=True)
    (tmp_path / "set/ant").symlink_to(store / "ant")
    (tmp_path / "set/bee/more").symlink_to(store / "bee")
    (store / "bee/up").symlink_to(store)
    for file in (store / "cow").iterdir():
        (tmp_path / "set/cow" / file.name).symlink_to(file)
    assert_clean(load_data(tmp_path / "set"))


def test_a_web_of_links_takes_linear_time(tmp_path):
    write_folders(tmp_path, IMAGES, LABELS, NAMES)
    folders = [tmp_path / "ant" / f"d{number}" for number in range(20)]
    for folder in folders:
        folder.mkdir()
        for other in folders:
            (folder / other.name).symlink_to(other)
    data = load_data(tmp_path)
    assert_clean(data)
    assert len(list(read_inputs([tmp_path], data.preprocessing))) == 18


@pytest.mark.parametrize("folds", [("fold_0", "fold_1"), ("Fold1", "Fold 2"), ("cv-a", "cv-b")])
def test_folds_are_not_classes(tmp_path, folds):
    data = load_data(write_groups(tmp_path, folds))
    assert_clean(data)
    assert "are folds" in remarks(data)
    assert load_data(tmp_path, class_level=1).classes == tuple(sorted(folds))
    test = pictures(6, 16, 16, seed=1)
    write_folders(tmp_path / "test", *test, NAMES)
    assert_holds(load_data(tmp_path).test, *test)


def test_folds_with_splits_or_without_classes_are_refused(tmp_path):
    write_groups(tmp_path / "a", ("fold1/train", "fold1/val"))
    assert_refused("Give one fold", write_groups(tmp_path / "a", ("fold2/val", "fold2/train")))
    write_folders(tmp_path / "b", IMAGES, LABELS, ("fold0", "fold1", "fold2"))
    assert_refused(r"named as folds.*--class-level 1", tmp_path / "b")


@pytest.mark.parametrize(("above", "level"), [("", 2), ("unpacked", 3), ("train", 2)])
def test_sites_stay_classes_with_a_note_that_gives_the_level(tmp_path, above, level):
    write_groups(tmp_path / above, ("north", "south"))
    data = load_data(tmp_path)
    assert data.classes == ("north", "south")
    assert all(word in remarks(data) for word in ("'north'", "'ant'", f"--class-level {level}."))
    data = load_data(tmp_path, class_level=level)
    assert_clean(data)
    assert remarks(data) == ""


def test_a_class_level_that_cannot_hold_is_refused(tmp_path):
    write_groups(tmp_path, ("north", "south"))
    for source, level in ((tmp_path, 3), (tmp_path, 0), ("digits", 1)):
        assert_refused("--class-level", source, class_level=level)


def test_runs_keep_their_class_level(tmp_path):
    data = write_groups(tmp_path / "set", ("north", "south"))
    tiny = {"class_level": 2, "channels": 2, "steps": 1, "quiet": True, "device": "cpu"}
    run_retrain("DARTS_V2", data, out=tmp_path / "a", cells=3, **tiny)
    again = run_retrain(tmp_path / "a", out=tmp_path / "b", quiet=True)
    run_adapt(data, out=tmp_path / "c", retrain_channels=2, retrain_steps=1, **tiny)
    adapted = run_adapt(data, out=tmp_path / "c", quiet=True)
    assert again["classes"] == adapted["classes"] == list(NAMES)
    for run in "abc":
        settings = json.loads((tmp_path / run / "config.json").read_text())["settings"]
        assert settings["reader_version"] == 2


def write_pairs(root, image_name, mask_name, masks=MASKS):
    for index, label in enumerate(LABELS):
        for pattern, array in ((image_name, IMAGES), (mask_name, masks)):
            path = root / pattern.format(i=index, c=NAMES[label])
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array[index].squeeze()).save(path)
    return root


@pytest.mark.parametrize("masks", [MASKS, MASKS // 255, MASKS * [1, 0, 0]], ids=["255", "1", "red"])
@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{c}/scan ({i}).png", "{c}/scan ({i})_mask_1.png"),
        ("{c}/img_{i}.png", "{c}/GT-{i}.bmp"),
        ("{c}/{i}.bmp", "{c}/{i}.png"),
        ("{c}/{i}.png", "{c}/{i}_lesion.png"),
        ("{c}/images/{i}.png", "{c}/masks/{i}.png"),
        ("{c}/{i}.png", "masks/{i}.png"),
        ("images/{c}/{i}.png", "SegmentationClass/{c}/{i}.png"),
    ],
)
def test_masks_are_left_out(tmp_path, image, mask, masks):
    data = load_data(write_pairs(tmp_path, image, mask, masks.astype(np.uint8)))
    assert_clean(data)
    assert remarks(data).startswith("Segmentation masks left out: 18")


def test_masks_saved_as_jpeg_are_left_out(tmp_path):
    assert_clean(load_data(write_pairs(tmp_path, "{c}/{i}.png", "{c}/{i}_seg.jpg")))


def test_images_and_masks_alone_are_refused(tmp_path):
    write_pairs(tmp_path, "images/{i}.png", "masks/{i}.png")
    assert_refused("segmentation masks, but no classes", tmp_path)


def test_photographs_of_masks_and_line_drawings_are_kept(tmp_path):
    others = pictures(18, 16, 16, seed=1)[0]
    faces = write_pairs(tmp_path / "a", "no_mask/{i}.png", "mask/{i}_mask.png", others)
    sketches = write_pairs(tmp_path / "b", "photo/{i}.png", "sketch/{i}.png")
    for data in map(load_data, (faces, sketches)):
        assert (data.samples, remarks(data)) == (36, "")
    data = load_data(write_pairs(tmp_path / "c", "{c}/{i}.png", "{c}/{i}_mask.png", others))
    assert data.samples == 36
    assert "named like segmentation masks" in remarks(data)
