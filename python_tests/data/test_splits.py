import numpy as np
import pytest

from ogl_ext.data import Preprocessing, load_data
from ogl_ext.errors import InputError
from python_tests.data.samples import (
    assert_alike,
    assert_holds,
    pictures,
    pixels_of,
    write_folders,
    write_npz,
)

IMAGES = pictures(320)[0]
LABELS = np.repeat([0, 1, 2], [200, 100, 20])


def load(folder, images=IMAGES, labels=LABELS, **options):
    return load_data(write_npz(folder, images=images, labels=labels), **options)


def counts(split):
    return split.labels.bincount().tolist()


def test_hold_outs_are_stratified(tmp_path):
    data = load(tmp_path)
    assert counts(data.test) == [40, 20, 4]
    assert counts(data.valid) == [30, 15, 3]
    assert counts(data.train) == [130, 65, 13]
    assert counts(data.train.subset(slice(32))) == [20, 10, 2]


def test_halves_share_out_each_class(tmp_path):
    train = load(tmp_path).train
    first, second = train.halves()
    assert (counts(first), counts(second)) == ([65, 33, 7], [65, 32, 6])
    assert sorted((first + second).keys) == sorted(train.keys)


def test_subsets_take_indices_and_masks(tmp_path):
    train = load(tmp_path).train
    np.testing.assert_array_equal(pixels_of(train.subset([5, 2])), pixels_of(train)[[5, 2]])
    assert counts(train.subset(train.labels == 1)) == [0, 65]
    assert len(train.subset([])) == 0
    with pytest.raises(ValueError, match="one data set"):
        train + load(tmp_path).test


def test_file_order_changes_nothing(tmp_path):
    order = np.random.default_rng(1).permutation(len(LABELS))
    assert_alike(load(tmp_path, IMAGES[order], LABELS[order]), load(tmp_path))


def test_copies_never_straddle_splits(tmp_path):
    data = load(tmp_path, IMAGES.repeat(3, axis=0), LABELS.repeat(3))
    train, valid, test = (set(split.keys) for split in (data.train, data.valid, data.test))
    assert len(train) + len(valid) + len(test) == len(train | valid | test) == 320


def test_a_picture_under_two_labels_is_left_out_and_its_classes_are_named(tmp_path):
    data = load(tmp_path, np.concatenate([IMAGES, IMAGES[:50]]), np.r_[LABELS, [1] * 50])
    assert_holds(data.train + data.valid + data.test, IMAGES[50:], LABELS[50:])
    assert counts(data.test) == [30, 20, 4]
    assert "several classes ('0', '1'): 50, such as image " in data.notes[0]
    with pytest.raises(InputError, match="filed under several classes"):
        load(tmp_path, np.concatenate([IMAGES, IMAGES[:5]]), np.r_[LABELS, [3] * 5])


def test_a_test_picture_that_training_files_under_another_class_is_not_tested(tmp_path):
    labels = np.r_[2, LABELS[10::10]]
    data = load(tmp_path, test_source=write_npz(tmp_path, "t.npz", x=IMAGES[::10], y=labels))
    assert_holds(data.test, IMAGES[10::10], labels[1:])
    assert "('0', '2'): 1" in data.notes[0]
    wrong = write_npz(tmp_path, "t.npz", x=IMAGES[:3], y=[1, 1, 1])
    with pytest.raises(InputError, match="no test image is left"):
        load(tmp_path, test_source=wrong)


def test_a_class_of_copies_is_split_with_a_warning(tmp_path):
    images = IMAGES.copy()
    images[LABELS == 2] = 9
    data = load(tmp_path, images)
    assert counts(data.train) == [130, 65, 13]
    assert any("'2' holds only copies" in note for note in data.notes)


def test_training_copies_of_test_images_are_left_out(tmp_path):
    test = write_npz(tmp_path, "test.npz", images=IMAGES[::10], labels=LABELS[::10])
    data = load(tmp_path, test_source=test)
    assert_holds(data.test, IMAGES[::10], LABELS[::10])
    assert not set(data.test.keys) & set((data.train + data.valid).keys)
    assert "Images left out of training, as copies of images for testing: 32." in data.notes
    with pytest.raises(InputError, match="copies of images for testing"):
        load(tmp_path, test_source=tmp_path / "data.npz")


def test_the_val_folder_can_serve_as_the_test_set(tmp_path):
    write_folders(tmp_path / "train", *pictures())
    write_folders(tmp_path / "val", *pictures(seed=1))
    data = load_data(tmp_path, tmp_path / "val")
    assert_holds(data.test, *pictures(seed=1))
    assert_holds(data.train + data.valid, *pictures())


def test_test_classes_are_matched_by_name_or_number(tmp_path):
    train = write_npz(tmp_path, images=IMAGES, labels=LABELS, classes=["z", "y", "x"])
    images, labels = pictures(seed=1, classes=2)
    by_name = write_folders(tmp_path / "test", images, labels, "xz")
    assert_holds(load_data(train, by_name).test, images, 2 - 2 * labels)
    by_number = write_npz(tmp_path, "test.npz", images=images, labels=labels + 1)
    data = load_data(train, by_number)
    assert_holds(data.test, images, labels + 1)
    assert "0 is 'z', 1 is 'y'" in data.notes[0]


def test_statistics_come_from_training_images_only(tmp_path):
    white = write_npz(tmp_path, "test.npz", images=IMAGES * 0 + 255, labels=LABELS * 0)
    data = load(tmp_path, test_source=white)
    train = pixels_of(data.train).reshape(-1, 3) / 255
    np.testing.assert_allclose([data.mean, data.std], [train.mean(0), train.std(0)], rtol=1e-9)


@pytest.mark.parametrize("level", [0, 9, 77, 255])
def test_a_constant_channel_is_not_divided_by_zero(tmp_path, level):
    images = IMAGES.copy()
    images[..., 1] = level
    assert load(tmp_path, images).std[1] == 1


def test_the_fingerprint_follows_pixels_labels_and_size(tmp_path):
    touched = IMAGES.copy()
    touched[7, 1, 1, 1] ^= 1
    variants = [{}, {"images": touched}, {"labels": np.roll(LABELS, 1)}, {"image_size": 6}]
    assert len({load(tmp_path, **variant).fingerprint for variant in variants}) == 4


def test_unknown_data_is_mirrored_only_on_request(tmp_path):
    assert not load(tmp_path).augmentation().flip
    assert load(tmp_path, flip=True).augmentation().flip


@pytest.mark.parametrize("size", [0, -8, 3, 5000, (8, 2)])
def test_impossible_sizes_are_refused(tmp_path, size):
    with pytest.raises(InputError, match="--image-size"):
        load(tmp_path, image_size=size)


@pytest.mark.parametrize("value_range", [None, (-3.0, 7.5)])
def test_preprocessing_survives_json(value_range):
    preprocessing = Preprocessing(3, 8, 10, 0.875, value_range, reader_version=2)
    content = preprocessing.to_json()
    assert Preprocessing.from_json(content) == preprocessing
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        Preprocessing.from_json(content | {"format_version": 99})
    del content["format_version"], content["least_side"]
    assert Preprocessing.from_json(content).reader_version == 1


def test_a_centre_crop_keeps_proportions():
    image = np.zeros((40, 80, 1), np.uint8)
    image[8:32, 28:52] = 200
    assert (Preprocessing(1, 20, 20, centre_crop=0.5).fit(image) == 200).all()
    assert Preprocessing(1, 20, 20).fit(image)[0, 0] == 0
