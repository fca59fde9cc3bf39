import io
import pickle
import zipfile

import numpy as np
import pytest

from ogl_ext.data import load_data
from ogl_ext.errors import InputError
from python_tests.data.samples import (
    assert_alike,
    assert_holds,
    assert_refused,
    everything,
    pictures,
    pixels_of,
    write_npz,
)

IMAGES, LABELS = pictures()


@pytest.fixture
def clean(tmp_path):
    return load_data(write_npz(tmp_path, "clean.npz", images=IMAGES, labels=LABELS))


def test_a_clean_file_is_read_exactly(clean):
    assert_holds(everything(clean), IMAGES, LABELS)
    assert (clean.channels, clean.height, clean.width) == (3, 8, 10)
    assert (clean.classes, clean.samples, clean.skipped) == (("0", "1", "2"), 18, ())


@pytest.mark.parametrize(
    "images",
    [
        IMAGES.transpose(0, 3, 1, 2),
        np.asfortranarray(IMAGES),
        IMAGES.astype(np.int64),
        IMAGES.astype(">i2"),
        IMAGES.astype(np.uint16) * 257,
        IMAGES.astype(np.uint16) * 16,
        IMAGES.astype(np.float32),
        IMAGES / 255,
        (IMAGES / 255).astype(np.float16),
        IMAGES / 255 * 1.0001 - 0.00005,
        IMAGES / 127.5 - 1,
        (IMAGES - 120.0) / 60,
        IMAGES / 100.0,
        IMAGES * 1e-6,
        (IMAGES.astype(np.int16) - 128).astype(np.int8),
        np.concatenate([IMAGES, np.full((18, 8, 10, 1), 255, np.uint8)], axis=3),
    ],
    ids=lambda images: f"{images.dtype}-{images.shape}-{images.max():.3g}",
)
def test_pixel_forms_give_the_same_pictures(tmp_path, clean, images):
    data = load_data(write_npz(tmp_path, images=images, labels=LABELS))
    if images.dtype == np.uint16 and images.max() < 4096:  # 12 bits: white is 4095, not 4080
        assert data.preprocessing.value_range == (0, 4095)
        assert pixels_of(everything(data)).max() == 254
    else:
        assert_alike(data, clean)
        assert data.fingerprint == clean.fingerprint


def test_gray_images_may_lack_channels_or_be_flat(tmp_path):
    images, labels = pictures(height=8, width=8, channels=1)
    for form in (images, images[..., 0], images.reshape(18, 1, 8, 8), images.reshape(18, 64)):
        data = load_data(write_npz(tmp_path, images=form, labels=labels))
        assert_holds(everything(data), images, labels)


def test_many_bands_are_kept(tmp_path):
    images, labels = pictures(height=16, width=16, channels=13)
    data = load_data(write_npz(tmp_path, images=images, labels=labels))
    assert_holds(everything(data), images, labels)
    assert load_data(tmp_path / "data.npz", image_size=6).channels == 13


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (LABELS[:, None], "0 1 2"),
        (LABELS[None], "0 1 2"),
        (LABELS.astype(np.float32), "0 1 2"),
        (np.eye(3)[LABELS], "0 1 2"),
        (np.eye(5, dtype=bool)[LABELS], "0 1 2"),
        (np.array([-1, 2, 10])[LABELS], "-1 2 10"),
        (np.array(["1", "2", "10"])[LABELS], "1 2 10"),
        (np.array(["cat", "dog", "猫"])[LABELS], "cat dog 猫"),
        (np.array([b"cat", b"dog", "é".encode()])[LABELS], "cat dog é"),
        (np.array(["cat", "dog ", "猫"], dtype=object)[LABELS], "cat dog 猫"),
        (LABELS.astype(object), "0 1 2"),
    ],
)
def test_label_forms_give_the_same_classes(tmp_path, clean, labels, classes):
    data = load_data(write_npz(tmp_path, images=IMAGES, labels=labels))
    assert_alike(data, clean)
    assert data.classes == tuple(classes.split())


@pytest.mark.parametrize(
    ("labels", "names", "classes"),
    [
        (LABELS, "z y x", "z y x"),
        (LABELS + 1, "z y x", "z y x"),
        (LABELS * 2, "a b c d e", "a c e"),
        (np.array(list("zyx"))[LABELS], "z y x", "z y x"),
    ],
)
def test_stored_names_keep_their_order(tmp_path, clean, labels, names, classes):
    data = load_data(write_npz(tmp_path, images=IMAGES, labels=labels, classes=names.split()))
    assert_alike(data, clean)
    assert data.classes == tuple(classes.split())


@pytest.mark.parametrize("keys", ["x y", "X Y", "data target", "arr_0 arr_1", "X_train y_train"])
def test_usual_key_names(tmp_path, clean, keys):
    arrays = dict(zip(keys.split(), (IMAGES, LABELS), strict=True))
    assert_alike(load_data(write_npz(tmp_path, **arrays)), clean)


@pytest.mark.parametrize("style", ["x_{0} y_{0}", "{0}_images {0}_labels", "{0}X {0}Y"])
def test_the_files_own_splits_are_kept(tmp_path, style):
    parts = {name: pictures(seed=seed) for seed, name in enumerate(("train", "val", "test"))}
    arrays = {}
    for name, part in parts.items():
        arrays.update(zip(style.format(name).split(), part, strict=True))
    data = load_data(write_npz(tmp_path, **arrays))
    for split, part in zip((data.train, data.valid, data.test), parts.values(), strict=True):
        assert_holds(split, *part)


def test_test_images_take_the_training_scale(tmp_path):
    test, labels = pictures(seed=1)
    test //= 2
    train = {"x_train": IMAGES * 3.0 - 400, "y_train": LABELS}
    data = load_data(write_npz(tmp_path, **train, x_test=test * 3.0 - 400, y_test=labels))
    assert_holds(data.test, test, labels)
    assert any("-400 to 365" in note for note in data.notes)


def test_unlabelled_test_images_are_listed_as_skipped(tmp_path, clean):
    data = load_data(write_npz(tmp_path, x_train=IMAGES, y_train=LABELS, x_test=IMAGES))
    assert_alike(data, clean)
    assert [entry["reason"] for entry in data.skipped] == ["it has no labels"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"labels": LABELS * 0}, "only one class"),
        ({"labels": np.r_[LABELS[:-2], 7, 7]}, "class '7' has 2.*at least 3"),
        ({"labels": LABELS[:-1]}, r"18 images, but the labels have shape \(17,\)"),
        ({"labels": LABELS + 0.5}, "label 0 is 0.5"),
        ({"labels": np.where(LABELS, LABELS, np.nan)}, "label 0 is nan"),
        ({"labels": np.ones((18, 3))}, "not one-hot"),
        ({"labels": np.array(["a", "", "b"])[LABELS]}, "label 1 is empty"),
        ({"classes": ["a", "b"]}, "2 class names"),
        ({"classes": ["a", "b", "a"]}, "same name"),
        ({"images": np.where(IMAGES == 7, np.nan, IMAGES)}, "NaN"),
        ({"images": IMAGES * 1j}, "complex"),
        ({"images": IMAGES[:0]}, "empty"),
        ({"images": IMAGES[:, :3]}, "cannot tell height, width and channels"),
        ({"images": IMAGES[:, 0]}, "least side is 4"),
        ({"x": IMAGES}, "both 'images' and 'x'"),
        ({"val_images": IMAGES}, "cannot pair"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, changes, cause):
    path = write_npz(tmp_path, **{"images": IMAGES, "labels": LABELS, **changes})
    with pytest.raises(InputError, match=cause) as refusal:
        load_data(path)
    assert str(path) in str(refusal.value)


def test_an_oversized_array_is_refused_from_its_header(tmp_path):
    header = io.BytesIO()
    shape = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 999, 999)}
    np.lib.format.write_array_header_1_0(header, shape)
    path = write_npz(tmp_path, labels=LABELS)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("images.npy", header.getvalue())
    assert_refused("limit for one array is 8 GiB", path)


def test_pickled_objects_are_never_run(tmp_path):
    witness = tmp_path / "ran"

    class Trap:
        def __reduce__(self):
            return witness.touch, ()

    path = write_npz(tmp_path, images=IMAGES, labels=np.array([Trap()] * 18))
    assert_refused("more than plain data", path)
    assert not witness.exists()
    pickle.loads(pickle.dumps(Trap()))  # noqa: S301 (shows that the trap works)
    assert witness.exists()
