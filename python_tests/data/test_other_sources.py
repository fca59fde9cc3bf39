import pickle
import socket
import urllib.error

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset, TensorDataset

from ogl_ext.data import load_data
from ogl_ext.data.readers import named
from ogl_ext.data.readers.plain_pickle import load_plain
from python_tests.data.samples import (
    assert_holds,
    assert_refused,
    everything,
    pictures,
    write_idx,
    write_idx_pair,
)

GRAY, GRAY_TEST = pictures(channels=1), pictures(channels=1, seed=1)
CIFAR, CIFAR_TEST = pictures(18, 32, 32), pictures(6, 32, 32, seed=1)


def write_mnist(folder, suffix=""):
    write_idx_pair(folder, "train", *GRAY, suffix)
    write_idx_pair(folder, "t10k", *GRAY_TEST, suffix)


@pytest.mark.parametrize(("inner", "suffix"), [("", ""), ("", ".gz"), ("raw", ".gz")])
def test_idx_folders(tmp_path, inner, suffix):
    write_mnist(tmp_path / inner, suffix)
    data = load_data(tmp_path)
    assert_holds(data.train + data.valid, *GRAY)
    assert_holds(data.test, *GRAY_TEST)
    assert not data.flip


def test_idx_with_other_names_and_types(tmp_path):
    write_idx(tmp_path / "emnist-digits-train-images.idx3-ubyte", (GRAY[0] / 255).astype(">f4"))
    write_idx(tmp_path / "emnist-digits-train-labels.idx1-ubyte", GRAY[1].astype(">i4"))
    assert_holds(everything(load_data(tmp_path)), *GRAY)
    write_idx_pair(tmp_path, "emnist-letters-train", *GRAY)
    assert_refused("more than one IDX data set", tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content[:-1], "length does not match"),
        (lambda content: b"<html>" + content, "starts with other bytes"),
        (lambda content: content[:4] + b"\xff" * 12, "limit for one array"),
        (None, "images file is missing"),
    ],
)
def test_bad_idx_files_are_refused(tmp_path, change, cause):
    write_mnist(tmp_path)
    path = tmp_path / "train-images-idx3-ubyte"
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert_refused(cause, tmp_path)


def planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


@pytest.mark.parametrize(
    ("folder", "files", "prefix"),
    [
        ("cifar-10-batches-py", ("data_batch_1", "test_batch", "batches.meta"), b""),
        ("cifar-100-python", ("train", "test", "meta"), b"fine_"),
    ],
)
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_python_folders(tmp_path, folder, files, prefix, protocol):
    (tmp_path / folder).mkdir()
    contents = [
        {b"data": planes(x), prefix + b"labels": y.tolist()} for x, y in (CIFAR, CIFAR_TEST)
    ]
    contents.append({prefix + b"label_names": [b"ship", b"cat", b"frog"]})
    for name, content in zip(files, contents, strict=True):
        (tmp_path / folder / name).write_bytes(pickle.dumps(content, protocol))
    for path in (tmp_path, tmp_path / folder):
        data = load_data(path)
        assert_holds(data.train + data.valid, *CIFAR)
        assert_holds(data.test, *CIFAR_TEST)
        assert (data.classes, data.flip) == (("ship", "cat", "frog"), True)


def test_python_2_pickles_as_in_the_original_archives():
    content = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\xfe\x07tbs."
    )
    assert load_plain(content, "batch")["data"].tolist() == [[254, 7]]


@pytest.mark.parametrize(
    ("files", "coarse"),
    [
        (("data_batch_1.bin", "test_batch.bin", "batches.meta.txt"), 0),
        (("train.bin", "test.bin", "fine_label_names.txt"), 1),
    ],
)
def test_cifar_binary_folders(tmp_path, files, coarse):
    for name, (images, labels) in zip(files, (CIFAR, CIFAR_TEST), strict=False):
        records = np.column_stack([labels * 0] * coarse + [labels, planes(images)])
        (tmp_path / name).write_bytes(records.astype(np.uint8).tobytes())
    (tmp_path / files[2]).write_bytes(b"ship\r\ncat\r\nfrog\r\n\r\n")
    data = load_data(tmp_path)
    assert_holds(data.test, *CIFAR_TEST)
    assert data.classes == ("ship", "cat", "frog")
    (tmp_path / files[0]).write_bytes(bytes(5000))
    assert_refused("not a whole CIFAR batch", tmp_path)


def test_a_cifar_batch_cannot_run_code(tmp_path):
    witness = tmp_path / "ran"
    (tmp_path / "data_batch_1").write_bytes(b"cos\nmkdir\n(V" + bytes(witness) + b"\ntR.")
    assert_refused(r"refers to os\.mkdir", tmp_path)
    assert not witness.exists()


def test_digits_are_offline_and_never_mirrored():
    data = load_data("digits")
    assert (data.samples, data.channels, data.height, len(data.classes)) == (1797, 1, 8, 10)
    assert not data.augmentation().flip


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Replaces torchvision's downloaders with a function of the download folder."""
    monkeypatch.setenv("OGL_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(named, "_DEBIAN_FASHION_MNIST", tmp_path / "absent")

    def install(function):
        for name, _, _ in named._DOWNLOADS.values():
            monkeypatch.setattr(f"torchvision.datasets.{name}", lambda root, download: function())

    return install


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar10", "cifar100"])
def test_a_failed_download_says_how_to_supply_the_files(tmp_path, downloads, name):
    def fail():
        raise urllib.error.URLError("no route")

    downloads(fail)
    assert_refused(f"download failed.*no route.*{tmp_path}.*--data PATH", name)
    assert socket.getdefaulttimeout() is None


@pytest.mark.parametrize(
    ("name", "folder", "flip", "first"),
    [("mnist", "MNIST", False, "0"), ("fashion-mnist", "FashionMNIST", True, "T-shirt/top")],
)
def test_named_sets_are_downloaded_once(tmp_path, downloads, name, folder, flip, first):
    downloads(lambda: write_mnist(tmp_path / folder / "raw"))
    data = load_data(name)
    assert (data.flip, data.classes[0]) == (flip, first)
    downloads(lambda: pytest.fail("downloaded again"))
    assert load_data(name).fingerprint == data.fingerprint


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(*CIFAR, strict=True))


TENSORS = TensorDataset(torch.tensor(CIFAR[0]).permute(0, 3, 1, 2) / 255, torch.tensor(CIFAR[1]))


@pytest.mark.parametrize(
    "dataset",
    [
        TENSORS,
        Stream(),
        [(Image.fromarray(image), "abc"[label]) for image, label in zip(*CIFAR, strict=True)],
        [{"image": image, "label": np.eye(3)[label]} for image, label in zip(*CIFAR, strict=True)],
    ],
    ids=["tensors", "iterable", "pillow", "dicts"],
)
def test_torch_datasets(dataset):
    assert_holds(everything(load_data(dataset)), *CIFAR)


def test_a_datasets_class_names_survive_a_subset(monkeypatch):
    monkeypatch.setattr(TENSORS, "classes", ["z", "y", "x"], raising=False)
    assert load_data(Subset(TENSORS, range(12))).classes == ("z", "y", "x")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("cifar-10", "no such file or folder.*cifar10"),
        ("", "no such file or folder"),
        (__file__, "not a readable .npz"),
        ([], "empty"),
        ([CIFAR[0][0]], r"Return \(image, label\) pairs"),
        (7, "not data"),
    ],
)
def test_what_is_not_data_is_refused(source, cause):
    assert_refused(cause, source)
