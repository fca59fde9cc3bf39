"""Scientific and phone formats, outliers and transparency."""

import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from ogl_ext.data import decoding, load_data
from python_tests.data.samples import (
    assert_holds,
    assert_predict_sees_the_same,
    assert_refused,
    everything,
    pictures,
    pixels_of,
    remarks,
    seeded,
    write_folders,
    write_npz,
)

BANDS, LABELS = pictures(18, 16, 16, 6)
RGB, GRAY = BANDS[..., :3], BANDS[..., :1]


def twelve(images):
    return np.rint(images / 255 * 4095).astype(np.uint16)


def write_files(root, images, write):
    for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        write(root / str(label) / str(index), image)
    return root


def tiff(**options):
    return lambda stem, image: tifffile.imwrite(f"{stem}.tif", image.squeeze(), **options)


def planes(**options):
    return lambda stem, image: tiff(**options)(stem, np.moveaxis(image, 2, 0))


def png(stem, image):
    stem.with_suffix(".png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(image)))


OPAQUE = np.full_like(GRAY, 65535, np.uint16)
FORMS = {
    "12-bit RGB": (RGB, twelve(RGB), tiff(photometric="rgb", compression="lzw", byteorder=">")),
    "12-bit PNG": (RGB, twelve(RGB), png),
    "opaque PNG": (RGB, np.concatenate([twelve(RGB), OPAQUE], 3), png),
    "opaque TIFF": (RGB, np.concatenate([twelve(RGB), OPAQUE], 3), tiff()),
    "float planes": (RGB, RGB / 255, planes(photometric="rgb", planarconfig="separate")),
    "extra band": (BANDS[..., :4], BANDS[..., :4], tiff(photometric="rgb", extrasamples=[0])),
    "band as alpha": (BANDS[..., :4], twelve(BANDS[..., :4]), tiff()),
    "two bands": (BANDS[..., :2], BANDS[..., :2], tiff(planarconfig="contig")),
    "samples": (BANDS, twelve(BANDS), tiff(photometric="minisblack", planarconfig="contig")),
    "planes": (BANDS, BANDS, planes(photometric="minisblack", planarconfig="separate")),
    "ImageJ": (BANDS, twelve(BANDS), planes(imagej=True, metadata={"axes": "CYX"})),
    "pages": (BANDS, BANDS, planes()),
    "rows as pages": (BANDS, BANDS, tiff()),
    "white is zero": (GRAY, 255 - GRAY, tiff(photometric="miniswhite")),
    "12-bit white is zero": (GRAY, 4095 - twelve(GRAY), tiff(photometric="miniswhite")),
    "float white is zero": (GRAY, 1 - GRAY / 255, tiff(photometric="miniswhite")),
    "bilevel": (GRAY // 128 * 255, GRAY < 128, tiff(photometric="miniswhite")),
    "signed": (GRAY, GRAY.astype(np.int16) * 8 - 1000, tiff()),
    "thermal": (GRAY, GRAY.astype(np.uint16) * 4 + 29000, tiff()),
}


@pytest.mark.parametrize(("expected", "stored", "write"), FORMS.values(), ids=FORMS)
def test_scientific_files_are_read_whole(tmp_path, expected, stored, write):
    data = load_data(write_files(tmp_path, stored, write))
    assert_holds(everything(data), expected, LABELS)
    assert_predict_sees_the_same(data, tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_pillow(tmp_path, orientation):
    image = Image.fromarray(RGB[0, :9])
    image.getexif()[274] = orientation
    tifffile.imwrite(tmp_path / "a.tif", RGB[0, :9], extratags=[(274, "H", 1, orientation)])
    found = decoding.decode(tmp_path / "a.tif", 8)
    np.testing.assert_array_equal(found.pixels, ImageOps.exif_transpose(image))
    assert found.size == found.pixels.shape[:2]


def test_what_a_tiff_leaves_open_is_noted(tmp_path):
    stack = planes(imagej=True, metadata={"axes": "ZYX"})
    data = load_data(write_files(tmp_path / "a", BANDS, stack))
    assert_holds(everything(data), GRAY, LABELS)
    assert "Only 2-D images" in remarks(data)
    data = load_data(write_files(tmp_path / "b", BANDS[..., :4], tiff()))
    assert (data.channels, "infrared" in remarks(data)) == (3, True)
    uneven = RGB * np.float32([1, 1, 0.001]) + 0.5
    assert "of channel 3" in remarks(load_data(write_npz(tmp_path, x=uneven, y=LABELS)))


def test_files_with_other_bands_are_named(tmp_path):
    write_files(tmp_path, BANDS, planes())
    tiff()(tmp_path / "0/odd", RGB[0])
    assert_refused(r"has 6 channels, but .*odd\.tif has 3", tmp_path)


def heic(picture, stem):
    pillow_heif.from_pillow(picture).save(f"{stem}.HEIC", quality=-1, chroma=444)


@pytest.mark.parametrize("save", [heic, lambda picture, stem: picture.save(f"{stem}.avif")])
def test_phone_and_web_formats(tmp_path, save):
    colours = RGB[:9, :1, :1].repeat(16, axis=1).repeat(24, axis=2)
    data = load_data(write_folders(tmp_path, colours, LABELS[:9], save=save))
    found = pixels_of(everything(data)).astype(int)
    assert np.abs(found[:, None] - colours).max(axis=(2, 3, 4)).min(axis=0).max() <= 4


def test_heic_without_its_extra_names_the_extra(tmp_path, monkeypatch):
    write_folders(tmp_path, RGB[:3], LABELS[:3], save=heic)
    decoding._register_heif.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert_refused(r"ogl_ext\[heic\]", tmp_path)


@seeded
@given(
    st.sampled_from([(0, 1), (0, 40), (280, 310), (-30, 5), (0, 1500), (1e-6, 2e-6)]),
    st.sampled_from([-9999, -32768, 65535, -3.4e38, 1e20]),
    st.integers(1, 18),
    st.integers(1, 200),
)
def test_a_no_data_value_does_not_set_the_scale(tmp_path, span, outlier, images, pixels):
    values = np.random.default_rng(0).uniform(*span, (18, 256)).astype(np.float32)
    values[:images, :pixels] = outlier
    data = load_data(write_npz(tmp_path, images=values.reshape(18, 16, 16), labels=LABELS))
    assert len(np.unique(pixels_of(everything(data)))) > 120
    assert f"{outlier:g} are clipped" in remarks(data)
    assert f"have some: {images}." in remarks(data)


def test_hot_pixels_in_files_are_clipped_alike_in_predict(tmp_path):
    hot = twelve(GRAY)
    hot[:, 3, 3, 0], hot[::2, 5, 5, 0] = np.arange(18) + 60000, 40000
    data = load_data(write_files(tmp_path, hot, tiff()))
    assert_holds(everything(data), np.where(hot > 4095, 255, GRAY), LABELS)
    assert_predict_sees_the_same(data, tmp_path)


def test_a_bright_class_and_sparse_spots_are_not_outliers(tmp_path):
    bright = twelve(GRAY) // np.where(LABELS, 40, 1)[:, None, None, None]
    spots = np.where(GRAY > 250, 1, GRAY % 8 / 255)
    for images, white in ((bright, 4095), (spots, 1)):
        data = load_data(write_npz(tmp_path, images=images, labels=LABELS))
        assert data.preprocessing.value_range == (0, white)


def test_declared_nan_is_no_data(tmp_path):
    images = np.where(GRAY < 9, np.nan, GRAY / 255).astype(np.float32)
    data = load_data(write_files(tmp_path, images, tiff(extratags=[(42113, "s", 0, "nan")])))
    assert "missing pixels" in remarks(data)
    assert len(np.unique(pixels_of(data.train))) == 247


def test_test_files_on_another_scale_are_the_same_in_predict(tmp_path):
    write_folders(tmp_path / "train", GRAY, LABELS)
    write_files(tmp_path / "test", twelve(BANDS[..., 1:2]), tiff())
    data = load_data(tmp_path)
    assert_predict_sees_the_same(data, tmp_path)
    assert "different scales" in remarks(data)


@pytest.mark.parametrize(
    ("colours", "scale", "write"),
    [(3, 1, png), (1, 1, png), (3, 257, png), (3, 1, tiff())],
    ids=["RGBA", "LA", "16-bit", "TIFF"],
)
def test_white_shapes_on_nothing_survive(tmp_path, colours, scale, write):
    icons = np.concatenate([np.full_like(BANDS[..., :colours], 255), GRAY], axis=3)
    data = load_data(
        write_files(tmp_path, icons.astype("u2") * scale if scale > 1 else icons, write)
    )
    assert_holds(everything(data), GRAY.repeat(data.channels, axis=3), LABELS)
    assert "transparency" in remarks(data)
    assert_predict_sees_the_same(data, tmp_path)


def test_dark_shapes_stay_on_white_and_an_unset_alpha_is_ignored(tmp_path):
    data = load_data(write_files(tmp_path / "a", np.concatenate([GRAY * 0, GRAY], axis=3), png))
    assert_holds(everything(data), 255 - GRAY, LABELS)
    assert remarks(data) == ""
    data = load_data(write_files(tmp_path / "b", np.concatenate([RGB, GRAY * 0], axis=3), png))
    assert_holds(everything(data), RGB, LABELS)


@pytest.mark.parametrize("shape", [(500,), (1, 500), (500, 3), (8, 8, 8), (1, 8, 8, 8)])
def test_signals_and_volumes_are_told_that_only_2d_images_work(tmp_path, shape):
    images = np.random.default_rng(0).random((18, *shape))
    for source in (write_npz(tmp_path, x=images, y=LABELS), list(zip(images, LABELS, strict=True))):
        assert_refused("Only 2-D images", source)


@pytest.mark.parametrize("name", ["a.wav", "a.nii.gz", "a.dcm"])
def test_folders_of_recordings_are_told_the_same(tmp_path, name):
    for folder in ("ill", "well"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_bytes(b"RIFF")
    assert_refused("Only 2-D images", tmp_path)
