"""Any input gives a result or a clear error."""

import contextlib
import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from ogl_ext.data.decoding import UnreadableImageError, decode
from python_tests.data.samples import (
    assert_usable_or_refused,
    pictures,
    seeded,
    write_idx_pair,
    write_npz,
)

IMAGES, LABELS = pictures(9, 4, 4, 1)
# Headers come first, so half of the edits go there.
EDITS = st.lists(
    st.tuples(
        st.integers(0, 150) | st.integers(0, 10**5), st.integers(0, 2), st.binary(max_size=2)
    ),
    min_size=1,
    max_size=3,
)


def edited(content, edits):
    content = bytearray(content)
    for position, removed, inserted in edits:
        position %= len(content)
        content[position : position + removed] = inserted
    return bytes(content)


@seeded
@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.floating_dtypes() | arrays.integer_dtypes(),
        arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6).map(lambda s: (9, *s))
        | st.just((9, 4, 5)),
    )
)
def test_any_image_array(tmp_path, images):
    assert_usable_or_refused(write_npz(tmp_path, images=images, labels=LABELS))


@seeded
@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes(),
        st.sampled_from([(), (0,), (2,), (3,), (3, 1), (3, 3), (3, 2, 2)]),
    ),
    st.booleans(),
)
def test_any_labels_or_names(tmp_path, array, as_names):
    labels = array.repeat(3, axis=0) if array.ndim else array
    content = {"labels": LABELS, "classes": array} if as_names else {"labels": labels}
    assert_usable_or_refused(write_npz(tmp_path, images=IMAGES, **content))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@seeded
@given(EDITS)
def test_any_damage_to_an_npz(tmp_path, save, edits):
    file = io.BytesIO()
    save(file, images=IMAGES, labels=LABELS)
    (tmp_path / "data.npz").write_bytes(edited(file.getvalue(), edits))
    assert_usable_or_refused(tmp_path / "data.npz")


@pytest.mark.parametrize("suffix", ["", ".gz"])
@seeded
@given(EDITS, st.sampled_from(["images-idx3", "labels-idx1"]))
def test_any_damage_to_an_idx_file(tmp_path, suffix, edits, role):
    write_idx_pair(tmp_path, "train", IMAGES, LABELS, suffix)
    path = tmp_path / f"train-{role}-ubyte{suffix}"
    path.write_bytes(edited(path.read_bytes(), edits))
    assert_usable_or_refused(tmp_path)


@seeded
@given(EDITS)
def test_any_damage_to_a_cifar_batch(tmp_path, edits):
    batch = {"labels": LABELS.tolist(), "data": pictures(9, 32, 32)[0].reshape(9, -1)}
    (tmp_path / "data_batch_1").write_bytes(edited(pickle.dumps(batch, 3), edits))
    assert_usable_or_refused(tmp_path)


@pytest.mark.filterwarnings("ignore")
@seeded
@given(EDITS, st.sampled_from(["PNG", "JPEG", "BMP", "WEBP", "TIFF", "GIF", "AVIF"]))
def test_any_damage_to_an_image(tmp_path, edits, image_format):
    file = io.BytesIO()
    Image.fromarray(pictures(1)[0][0]).save(file, image_format)
    (tmp_path / "image").write_bytes(edited(file.getvalue(), edits))
    with contextlib.suppress(UnreadableImageError):
        assert decode(tmp_path / "image", 8).pixels.ndim == 3


@seeded
@given(
    st.lists(
        st.lists(
            st.sampled_from(["train", "Val", "test", "a", "b", ".c", "fold1", "fold2", "masks"]),
            max_size=3,
        )
    )
)
def test_any_tree_of_folders(tmp_path_factory, tree):
    root = tmp_path_factory.mktemp("tree")
    for index, names in enumerate(tree[:6]):
        root.joinpath(*names).mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(pictures(3, 4, 4, seed=index)[0]):
            Image.fromarray(image).save(root.joinpath(*names, f"{number}.bmp"))
    assert_usable_or_refused(root)
