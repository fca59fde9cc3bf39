import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ogl_ext.data import load_data
from ogl_ext.errors import InputError
from python_tests.data.samples import (
    assert_holds,
    assert_refused,
    everything,
    pictures,
    remarks,
    seeded,
    write_folders,
)

IMAGES, LABELS = pictures()
OTHERS = pictures(seed=1)[0]
NAMES = ("ant", "bee, queen", "céleri")


def write_images(folder, images=IMAGES, name="{}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / name.format(index), "PNG")


def write_table(path, header, row, encoding="utf-8", newline="\n"):
    """`row` has the fields i, n (the label), name, and a, b and c (one-hot)."""
    rows = [
        row.format(i=i, n=n, name=NAMES[n], **{key: int(n == k) for k, key in enumerate("abc")})
        for i, n in enumerate(LABELS)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([header, *rows, ""]).replace("\n", newline).encode(encoding))
    return path


def assert_clean(data, classes=NAMES):
    assert_holds(everything(data), IMAGES, LABELS)
    assert (data.classes, data.samples) == (classes, 18)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filename,label", '{i}.png,"{name}"'),
        ("id,breed", '{i},"{name}"'),
        ("Label;Image", "{name};images/{i}.png"),
        ("path\tcategory", "C:\\old\\Images\\{i}.PNG\t{name}"),
        ("image_id|class", "{i}.jpg|{name}"),
        (",id,label,class_name", '1{i},{i}.0,{n},"{name}"'),
        ("Datei;Art", "./images/{i}.png;{name}"),
        ("", '{i}.png,"{name}"'),
        ("Insects of 2024\nVersion;1\n\nfile;label;;", "{i}.png; {name} ;;\n;;;"),
        ("Images\n\nDatei;Art", "{i};{name}"),
        ("Name;Anna\nPhoto;Survey;2024\nid;kind", "{i};{name}"),
        ("sep=;\nImage labels;;\n;;\nid;species;weight", "{i};{name};0,{i}5"),
        ('id,ant,"bee, queen",céleri', "{i},{a},{b},{c}"),
        ('id,label_ant,"label_bee, queen",label_céleri', "{i},{a}.0,{b}.0,{c}.0"),
        ("file,caption,label,fold", '{i}.png,"number {i}","{name}",{a}'),
        ("file,label,x", '{i}.png,"{name}",1.5\n{i}.png,"{name}",2.5'),
    ],
)
def test_forms_of_a_table_give_the_same_data(tmp_path, header, row):
    write_images(tmp_path / "images")
    table = write_table(tmp_path / "labels.csv", header, row)
    for source in (tmp_path, table):
        data = load_data(source)
        assert_clean(data)
        assert (remarks(data), data.skipped) == ("", ())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, encoding):
    write_images(tmp_path, name="{:04}.png")
    write_table(tmp_path / "a.csv", "Survey;\n;\nID;Label", "{i};{name}\n;", encoding, "\r\n")
    assert_clean(load_data(tmp_path))


@pytest.mark.parametrize(
    ("header", "row"),
    [("id", "{i}"), ("id,label", "{i},"), ("id,age", "{i},4{a}"), ("id,label", "{i},0")],
)
def test_kaggles_unlabelled_test_files_are_passed_over(tmp_path, header, row):
    write_images(tmp_path / "train/train")
    write_images(tmp_path / "test", OTHERS)
    write_table(tmp_path / "train.csv", "id,label", '{i},"{name}"')
    write_table(tmp_path / "test.csv", header, row)
    write_table(tmp_path / "sampleSubmission.csv", "id,label", "{i},{a}")
    (tmp_path / "names.csv").write_text("id,class_name\n0,ant\n1,bee\n2,cow\n")
    data = load_data(tmp_path)
    assert_clean(data)
    assert len(data.skipped) == 3


def test_a_missing_file_never_takes_its_namesake_in_another_split(tmp_path):
    write_images(tmp_path / "train", IMAGES[:17])
    write_images(tmp_path / "test", OTHERS)
    for row in ("{i},{n}", "train/{i}.png,{n}"):
        data = load_data(write_table(tmp_path / "labels.csv", "id,label", row))
        assert_holds(everything(data), IMAGES[:17], LABELS[:17])
        assert "1 of 18, such as" in remarks(data)
        assert "line 19" in data.skipped[0]["file"]


def test_a_table_for_each_split_and_a_table_as_test_data(tmp_path):
    write_images(tmp_path / "train_images")
    write_images(tmp_path / "test_images", OTHERS)
    train, test = (write_table(tmp_path / f"{s}.csv", "id,y", "{i},{n}") for s in ("train", "test"))
    for data in (load_data(tmp_path), load_data(train, test), load_data(train, tmp_path)):
        assert_holds(data.train + data.valid, IMAGES, LABELS)
        assert_holds(data.test, OTHERS, LABELS)


def test_a_split_column_is_kept_and_an_unlabelled_split_is_not(tmp_path):
    write_images(tmp_path)
    splits = ["Train"] * 12 + ["val"] * 3 + ["test"] * 3

    def load(labels):
        rows = [f"{i}.png,{labels[i]},{splits[i]}\n" for i in range(18)]
        (tmp_path / "all.csv").write_text("file,label,split\n" + "".join(rows))
        return load_data(tmp_path)

    data = load(LABELS)
    assert_holds(data.valid, IMAGES[12:15], LABELS[12:15])
    assert_holds(data.test, IMAGES[15:], LABELS[15:])
    data = load([*LABELS[:15], "", "", ""])
    assert_holds(everything(data), IMAGES[:15], LABELS[:15])
    splits[4] = "later"
    with pytest.raises(InputError, match=r"line 6 \(4.png\): its split is 'later'"):
        load(LABELS)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_hugging_faces_metadata_in_split_folders(tmp_path, suffix):
    for split, images in (("train", IMAGES), ("test", OTHERS)):
        write_images(tmp_path / "data" / split, images)
        table = write_table(
            tmp_path / "data" / split / f"metadata.{suffix}", "file_name,label", "{i}.png,{n}"
        )
        if suffix == "jsonl":
            rows = [{"file_name": f"{i}.png", "label": int(n)} for i, n in enumerate(LABELS)]
            table.write_text("\r\n".join(map(json.dumps, rows)), "utf-8-sig")
    (tmp_path / "README.md").write_text("A card")
    data = load_data(tmp_path)
    assert_holds(data.train + data.valid, IMAGES, LABELS)
    assert_holds(data.test, OTHERS, LABELS)


def test_tiny_imagenets_layout(tmp_path):
    write_folders(tmp_path / "train", IMAGES, LABELS, [f"n0{n}/images" for n in range(3)])
    write_images(tmp_path / "val/images", OTHERS, "val_{}.JPEG")
    write_images(tmp_path / "test/images", pictures(seed=2)[0], "test_{}.JPEG")
    write_table(tmp_path / "val/val_annotations.txt", "", "val_{i}.JPEG\tn0{n}\t0\t{a}\t9\t{i}")
    (tmp_path / "words.txt").write_text("n00\tant, emmet\nn01\tbee\n")
    data = load_data(tmp_path)
    assert (data.classes, remarks(data)) == (("n00", "n01", "n02"), "")
    assert_holds(data.valid, OTHERS, LABELS)
    assert_holds(data.train + data.test, IMAGES, LABELS)
    assert {one["file"] for one in data.skipped} == {
        str(tmp_path / n) for n in ("test", "words.txt")
    }
    assert_holds(load_data(tmp_path, tmp_path / "val").test, OTHERS, LABELS)


def test_tables_in_a_folder_of_their_own_and_lists_with_spaces(tmp_path):
    write_images(tmp_path / "photos")
    write_images(tmp_path / "masks", OTHERS)
    write_table(tmp_path / "annotations/train.csv", "id,label", "{i},{n}")
    assert_clean(load_data(tmp_path), ("0", "1", "2"))
    table = write_table(tmp_path / "annotations/list.txt", "", "photos/{i}.png {n}")
    assert_clean(load_data(table), ("0", "1", "2"))


def test_numbers_as_one_hot_headings_and_a_table_among_the_images(tmp_path):
    write_images(tmp_path / "data")
    write_table(tmp_path / "data/a.csv", "id,0,1,2", "{i},{a},{b},{c}")
    assert_clean(load_data(tmp_path), ("0", "1", "2"))


def test_class_folders_hold_and_a_table_that_differs_is_named(tmp_path):
    write_folders(tmp_path, IMAGES, LABELS)
    table = write_table(tmp_path / "labels.csv", "file,label", '{i}.png,"{name}"')
    write_table(tmp_path / "LICENSE.txt", "All are licensed", "{n}/{i}.png CC-BY by Anna B.")
    assert remarks(load_data(tmp_path)) == ""
    write_table(table, "file,label", "{i}.png,{a}")
    data = load_data(tmp_path)
    assert_clean(data, ("0", "1", "2"))
    assert f"--data {table}" in remarks(data)
    assert load_data(table).classes == ("0", "1")


@pytest.mark.parametrize(
    ("header", "row", "note"),
    [
        ("id,label,site", "{i},{n},s{a}", "from 'label', and not from 'site'"),
        ("id,tags", "{i},haze road{n}", "may be lists of labels"),
        ("", "{i}.png,{n},north", "has no header"),
    ],
)
def test_a_choice_is_noted_by_name(tmp_path, header, row, note):
    write_images(tmp_path)
    Image.fromarray(OTHERS[0]).save(tmp_path / "extra.png")
    said = remarks(load_data(write_table(tmp_path / "a.csv", header, row)))
    assert note in said
    assert "no label: 1, such as" in said


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("id,colour,shape", "{i},c{n},s{a}", "each of 'colour', 'shape' could hold the labels"),
        ("id,class,category", "{i},c{n},s{a}", "each of 'class', 'category'"),
        ("id,a,b,c", "{i},{a},{b},{b}", r"line 3 \(1\): is marked as 'b', 'c'.*multi-label"),
        ("id,a,b", "{i},{a},{b}", r"line 4 \(2\): has no label"),
        ("id,label", "{i},{n}\n0,", r"line 3 \(0\): has no label"),
        ("id,label", "{i},0.{i}5", r"line 2 \(0\): label is '0.05'"),
        ("id,label", "{i},{n}\n{i},0|1", r"label is '0\|1'.*multi-label"),
        ("id,label", "{i},{name}", r"line 3 \(1\): 3 values under a header of 2"),
        ("id,text", "{i},number {i}", "no column of labels"),
        ("id,label", "x{i},{n}", "no column names an image file"),
        ("left,right,label", "{i}.png,1{i}.png,{n}\n1{i}.png,{i}.png,{n}", "'left' and 'right'"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(tmp_path, header, row, cause):
    write_images(tmp_path / "images")
    table = write_table(tmp_path / "labels.csv", header, row)
    for source in (tmp_path, table):
        assert_refused(cause, source)


def test_two_tables_or_two_files_that_could_be_meant_are_refused(tmp_path):
    write_images(tmp_path / "images")
    table = write_table(tmp_path / "labels.csv", "id,label", "{i},{n}")
    write_table(tmp_path / "labels_old.csv", "id,label", "{i},{a}")
    assert_refused(r"labels\.csv and .*labels_old\.csv", tmp_path)
    write_images(tmp_path / "small", OTHERS)
    assert_refused(r"could mean .*images/0\.png or .*small/0\.png", table)


CELLS = ["0", "1.png", "2", "id", "label", "split", "train", "a", "", '"', "#", "../x", "{}", "\\"]


@seeded
@given(
    st.lists(st.lists(st.sampled_from(CELLS), max_size=4), max_size=6),
    st.sampled_from(",;\t "),
    st.sampled_from(["a.csv", "test.txt", "a.jsonl"]),
)
def test_any_table_is_read_or_refused(tmp_path_factory, rows, delimiter, name):
    root = tmp_path_factory.mktemp("table")
    write_images(root, IMAGES[:3])
    (root / name).write_text("\n".join(map(delimiter.join, rows)))
    for source in (root, root / name):
        with contextlib.suppress(InputError):
            assert np.isfinite(load_data(source).mean).all()
