"""Data sets known by name. Downloads go through torchvision, which checks their checksums."""

import os
import socket
from dataclasses import replace
from pathlib import Path

from ogl_ext.data.images import Request, Source
from ogl_ext.data.readers import cifar, idx
from ogl_ext.data.readers.common import array_part
from ogl_ext.errors import InputError

_IDX_FILES = "the four *-ubyte.gz files"
# torchvision's class, the folder that it fills, and what a user would put there.
_DOWNLOADS = {
    "mnist": ("MNIST", "MNIST/raw", _IDX_FILES),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw", _IDX_FILES),
    "cifar10": ("CIFAR10", "cifar-10-batches-py", "the files in cifar-10-python.tar.gz"),
    "cifar100": ("CIFAR100", "cifar-100-python", "the files in cifar-100-python.tar.gz"),
}
NAMES = ("digits", *_DOWNLOADS)
_DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_TIMEOUT_SECONDS = 30


def read(name: str, request: Request) -> Source:
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        part = array_part(name, digits.images / 16, digits.target, None, Request())
        return Source({"train": part})
    folder = _download_root() / _DOWNLOADS[name][1]
    try:
        found = _read_local(name, folder, request)
    except InputError:  # a download that was cut short; fetching again repairs it
        found = None
    if found is None:
        _download(name, folder)
        found = _read_local(name, folder, request)
    if found is None:
        raise InputError(f"{folder}: {name} is incomplete. Delete the folder and try again.")
    if name == "fashion-mnist":
        parts = {
            split: replace(part, classes=tuple(_FASHION_CLASSES[int(n)] for n in part.classes))
            for split, part in found.parts.items()
        }
        return Source(parts, flip=True)
    return found


def _download_root() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("OGL_DATA_DIR") or cache / "ogl_ext")


def _read_local(name: str, folder: Path, request: Request) -> Source | None:
    for place in (folder, _DEBIAN_FASHION_MNIST) if name == "fashion-mnist" else (folder,):
        found = (cifar if name.startswith("cifar") else idx).read(place, request)
        if found and "test" in found.parts and (request.test_only or "train" in found.parts):
            return found
    return None


def _download(name: str, folder: Path) -> None:
    from torchvision import datasets

    class_name, _, files = _DOWNLOADS[name]
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)  # torchvision sets none, and would wait for ever
    try:
        getattr(datasets, class_name)(str(_download_root()), download=True)
    except Exception as error:  # urllib, the archive readers and torchvision each have their own
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"--data {name}: the download failed ({cause}). Fetch {files} on another machine "
            f"and put them in {folder}, or pass their folder as --data PATH (write ./{name} for a "
            "folder of that name). --data digits needs no network."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
