"""Data that release 0.1 reads in a way of its own. As a script, prints what it is read as.

`0.1/readings.json` is that output, with release 0.1 as the `ogl_ext` that is imported.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from ogl_ext.data import load_data, read_inputs

NAMES = ("ant", "bee", "cow")


def noise(index, channels=3, bits=8, side=12):
    raw = hashlib.shake_128(str(index).encode()).digest(2 * side * side * channels)
    values = np.frombuffer(raw, "<u2").reshape(side, side, channels) >> (16 - bits)
    return values.astype("u1" if bits == 8 else "u2").squeeze()


def png(stem, pixels):
    Path(f"{stem}.png").write_bytes(imagecodecs.png_encode(pixels))


def fill(root, write=lambda stem, n: png(stem, noise(n)), start=0, names=NAMES):
    for index in range(start, start + 6 * len(names)):
        folder = root / names[index % len(names)]
        folder.mkdir(parents=True, exist_ok=True)
        write(folder / str(index), index)
    return root


def tiffs(pixels, **options):
    return lambda root: fill(
        root, lambda stem, n: tifffile.imwrite(f"{stem}.tif", pixels(n), **options)
    )


def masks(root):
    fill(root, lambda stem, n: png(f"{stem}_mask", noise(n, 1) // 128 * 255))
    return fill(root)


def folds(root):
    for fold in range(2):
        fill(root / f"fold_{fold}", start=18 * fold)
    return root


def links(root):
    (fill(root) / "ant/more").symlink_to(fill(root.with_name("store"), start=18) / "ant")
    (root / "ant/again").symlink_to(root / "ant/more")
    return root


def disputed(root):
    png(fill(root) / "bee/again", noise(0))
    return root


def avif(root):
    Image.fromarray(noise(99)).save(fill(root) / "ant/web.avif")
    return root


def table(root):
    fill(root / "train")
    fill(root, start=18, names=["test"])
    rows = [f"{index},{NAMES[index % 3]}" for index in range(18, 24)]
    (root / "test.csv").write_text("\n".join(["id,label", *rows]))
    return root


def wider_test_files(root):
    fill(root / "train", lambda stem, n: png(stem, noise(n, 1)))
    fill(root / "test", lambda stem, n: png(stem, noise(n, 1, 12)), start=18)
    return root


def arrays(root, outlier, test_labels):
    images = np.stack([noise(index, 1, 12) for index in range(24)]).astype("f4")
    images[0, 0, 0] = outlier
    train = {"x_train": images[:18], "y_train": np.arange(18) % 3 + 1, "classes": NAMES}
    np.savez(f"{root}.npz", **train, x_test=images[18:], y_test=test_labels * 2)
    return Path(f"{root}.npz")


def normalised(root):
    steps = [transforms.ToTensor(), transforms.Normalize([0.5, 0.25, 0.125], [0.5, 0.25, 1])]
    return ImageFolder(fill(root), transforms.Compose(steps))


SOURCES = {
    "colour tiff": tiffs(lambda n: noise(n, 3, 12), photometric="rgb"),
    "colour png": lambda root: fill(root, lambda stem, n: png(stem, noise(n, 3, 12))),
    "four bands": tiffs(lambda n: noise(n, 4), photometric="rgb", extrasamples=[0]),
    "white is zero": tiffs(lambda n: noise(n, 1, 16), photometric="miniswhite"),
    "alpha": lambda root: fill(root, lambda s, n: png(s, noise(n, 2) | np.uint8([248, 0]))),
    "masks": masks,
    "folds": folds,
    "links": links,
    "disputed": disputed,
    "avif": avif,
    "table": table,
    "wider test files": wider_test_files,
    "no data": lambda root: arrays(root, -99999, [1, 2, 3]),
    "labels from one": lambda root: arrays(root, 0, [1, 2, 2]),
    "normalised": normalised,
    "remapped": lambda root: ImageFolder(fill(root), target_transform=lambda label: 2 - label),
}


def reading(source, **options):
    """What a run would be trained and tested on, and what `predict` would then be given."""
    data = load_data(source, **options)
    splits = data.train + data.valid + data.test
    files = source.root if isinstance(source, ImageFolder) else source
    inputs = read_inputs([files], data.preprocessing)
    images = {image.tobytes() for _, image in inputs if isinstance(image, np.ndarray)}
    return {
        "fingerprint": data.fingerprint,
        "samples": data.samples,
        "pixels": hashlib.sha256(splits.pool.read(splits.positions).tobytes()).hexdigest()[:16],
        "predict": hashlib.sha256(b"".join(sorted(images))).hexdigest()[:16],
    }


if __name__ == "__main__":
    found = {}
    for name, write in SOURCES.items():
        with tempfile.TemporaryDirectory() as folder:
            found[name] = reading(write(Path(folder, "set")))
    print(json.dumps(found, indent=1))
