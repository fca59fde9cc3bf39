"""Labels that shift between splits, and what a torch `Dataset` does to names and pixels."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from ogl_ext.data import load_data
from python_tests.data.samples import (
    assert_holds,
    assert_predict_sees_the_same,
    assert_refused,
    everything,
    pictures,
    remarks,
    write_folders,
    write_npz,
)

IMAGES, LABELS = pictures()
OTHERS = pictures(seed=1)[0]
NAMES = ("ant", "bee", "cow")
MEAN, STD = torch.tensor([[0.9, 0.1, 0.5], [0.1, 0.4, 0.2]])


@pytest.fixture
def folder(tmp_path):
    return write_folders(tmp_path / "set", IMAGES, LABELS, NAMES)


def named(images, labels):
    dataset = TensorDataset(torch.tensor(images), torch.tensor(labels))
    dataset.classes = list(NAMES)
    return dataset


@pytest.mark.parametrize("numbers", [(1, 2, 3), (-1, 0, 1), (10, 20, 30)])
@pytest.mark.parametrize("present", [(0, 1), (1, 2), (1,)])
def test_one_numbering_serves_all_splits(tmp_path, numbers, present):
    test = np.resize(present, 18)
    ours, theirs = np.array(numbers)[LABELS], np.array(numbers)[test]
    train = {"x_train": IMAGES, "y_train": ours, "classes": NAMES}
    alone = write_npz(tmp_path, "train.npz", **train)
    for sources in (
        [write_npz(tmp_path, **train, x_test=OTHERS, y_test=theirs)],
        [alone, write_npz(tmp_path, "named.npz", x=OTHERS, y=theirs, classes=NAMES)],
        [alone, write_npz(tmp_path, "bare.npz", x=OTHERS, y=theirs)],
        [named(IMAGES, ours), named(OTHERS, theirs)],
    ):
        data = load_data(*sources)
        assert_holds(data.test, OTHERS, test)
        assert f"{numbers[0]} is 'ant'" in remarks(data)


def test_a_bad_label_names_its_sample(tmp_path):
    shifted = {"x_train": IMAGES, "y_train": LABELS, "x_test": OTHERS, "y_test": LABELS + 1}
    two_hot, gap = np.eye(3)[LABELS], np.array(NAMES, object)[LABELS]
    two_hot[7], gap[5] = 1, None
    pairs = [(image, None if n == 11 else 0) for n, image in enumerate(IMAGES)]
    for source, sample in [
        (write_npz(tmp_path, "a.npz", **shifted, classes=NAMES), "label 2 is 3"),
        (write_npz(tmp_path, "b.npz", **shifted), "image 2 of .*class '3'"),
        (write_npz(tmp_path, "c.npz", x=IMAGES, y=two_hot), r"label 7 is \[1"),
        (write_npz(tmp_path, "d.npz", x=IMAGES, y=gap), "item 5 is None"),
        (named(IMAGES, np.r_[LABELS[:-1], 9]), "label 17 is 9"),
        (pairs, r"list\[11\]: its label is None"),
    ]:
        assert_refused(sample, source)


def test_joined_datasets_are_merged_by_name(folder, tmp_path):
    later = ImageFolder(write_folders(tmp_path / "later", OTHERS, LABELS % 2 + 1, NAMES))
    joined = ImageFolder(folder) + Subset(later, range(18))
    data = load_data(Subset(joined, range(35, -1, -1)))
    assert data.classes == NAMES
    assert_holds(everything(data), np.r_[IMAGES, OTHERS], np.r_[LABELS, LABELS % 2 + 1])
    unnamed = TensorDataset(torch.tensor(pictures(seed=2)[0]), torch.tensor(LABELS))
    assert_refused("label 0 is each of the classes 'ant', 'bee'", joined + unnamed)


class Reversed(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, 2 - label


def test_names_follow_remapped_labels(folder):
    edited = ImageFolder(folder)
    edited.samples = [(path, 2 - label) for path, label in edited.samples]
    for dataset in (ImageFolder(folder, None, lambda n: 2 - n), Reversed(folder), edited):
        data = load_data(dataset)
        assert data.classes == NAMES[::-1]
        assert_holds(everything(data), IMAGES, 2 - LABELS)


def test_merged_classes_lose_their_names_unless_they_are_given_new_ones(folder):
    merged = ImageFolder(folder, target_transform=lambda label: label // 2)
    data = load_data(merged)
    assert (data.classes, "called by their numbers" in remarks(data)) == (("0", "1"), True)
    merged.classes = ["insect", "mammal"]
    assert load_data(merged).classes == ("insect", "mammal")


def by_hand(image):
    return (image - MEAN[:, None, None]) / STD[:, None, None]


@pytest.mark.parametrize(
    "steps",
    [
        [transforms.ToTensor(), transforms.Normalize(MEAN, STD)],
        [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5] * 3, [0.5] * 3)],
        [transforms.ToTensor(), by_hand],
        [transforms.ToTensor(), lambda image: image * 2 - 1],
    ],
    ids=["Normalize", "v2", "by hand", "signed"],
)
def test_normalisation_is_undone_so_that_files_fit_the_model(folder, steps):
    data = load_data(Subset(ImageFolder(folder, transforms.Compose(steps)), range(18)))
    assert_holds(everything(data), IMAGES, LABELS)
    assert_predict_sees_the_same(data, folder)


def test_normalisation_that_cannot_be_undone_is_refused(folder):
    dim = by_hand(torch.tensor(IMAGES // 2).permute(0, 3, 1, 2) / 255)
    each = transforms.Compose([transforms.ToTensor(), lambda x: (x - x.mean()) / x.std()])
    for dataset in (TensorDataset(dim, torch.tensor(LABELS)), ImageFolder(folder, each)):
        assert_refused("already normalised", dataset)


def test_signed_measurements_are_kept_with_a_note():
    images = np.random.default_rng(0).normal(size=(18, 8, 8, 1))
    assert "negative pixel values" in remarks(load_data(named(images, LABELS)))


def test_random_transforms_are_noted(folder):
    assert remarks(load_data(ImageFolder(folder, transforms.ToTensor()))) == ""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        data = load_data(ImageFolder(folder, transforms.RandomHorizontalFlip()))
    assert "random transforms" in remarks(data)
