import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def stripes(tiny_search):
    """The images and labels of the shared search."""
    with np.load(tiny_search["data"]) as arrays:
        return arrays["images"], arrays["labels"]


@pytest.fixture(scope="session")
def write_folders():
    def write(root, images, labels):
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            (root / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / label / f"{index}.png")
        return root

    return write
