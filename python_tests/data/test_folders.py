import io
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps

from ogl_ext.data import decoding, load_data, read_inputs
from python_tests.data.samples import (
    assert_alike,
    assert_holds,
    assert_predict_sees_the_same,
    assert_refused,
    everything,
    pictures,
    pixels_of,
    write_folders,
    write_npz,
)

IMAGES, LABELS = pictures()
GRAY = pictures(channels=1)[0]


def palette(picture):
    colours, indices = np.unique(np.asarray(picture.convert("RGB")).reshape(-1, 3), 0, 1, axis=0)
    result = Image.fromarray(indices.reshape(8, 10).astype(np.uint8))
    result.putpalette(colours.tobytes())
    return result


def sixteen_bit(picture):
    return Image.fromarray(np.asarray(picture).astype(np.uint16) * 257)


def turned(picture, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, lossless=True)


COLOUR_FORMS = [
    lambda picture, stem: picture.save(f"{stem}.BMP"),
    lambda picture, stem: picture.save(f"{stem} копия 猫.webp", lossless=True),
    lambda picture, stem: picture.convert("RGBA").save(f"{stem}.PNG"),
    lambda picture, stem: picture.convert("CMYK").save(f"{stem}.tif"),
    lambda picture, stem: palette(picture).save(f"{stem}.png"),
    lambda picture, stem: picture.save(f"{stem}.jpg", format="PNG"),
    lambda picture, stem: turned(picture, f"{stem}.png"),
    lambda picture, stem: turned(picture, f"{stem}.tiff"),
    lambda picture, stem: turned(picture, f"{stem}.webp"),
]
GRAY_FORMS = [
    lambda picture, stem: sixteen_bit(picture).save(f"{stem}.png"),
    lambda picture, stem: sixteen_bit(picture).save(f"{stem}.tif"),
    lambda picture, stem: picture.convert("LA").save(f"{stem}.png"),
    lambda picture, stem: picture.save(f"{stem}.pgm"),
    *COLOUR_FORMS[:5],
]


@pytest.mark.parametrize(("images", "forms"), [(IMAGES, COLOUR_FORMS), (GRAY, GRAY_FORMS)])
def test_a_mix_of_formats_equals_the_clean_array(tmp_path, images, forms):
    def save(picture, stem):
        forms[int(stem.name) % len(forms)](picture, stem)

    data = load_data(write_folders(tmp_path / "set", images, LABELS, save=save))
    clean = load_data(write_npz(tmp_path, images=images, labels=LABELS))
    assert_alike(data, clean)
    assert (data.fingerprint, data.skipped) == (clean.fingerprint, ())


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("least_side", [16, 500])
def test_jpeg_orientation_matches_pillow(tmp_path, orientation, least_side):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(IMAGES[0]).resize((96, 64)).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as picture:
        upright = ImageOps.exif_transpose(picture)
    decoded = decoding.decode(tmp_path / "a.jpg", least_side)
    assert decoded.size == (upright.height, upright.width)
    expected = np.asarray(upright.reduce(4) if least_side == 16 else upright)
    assert np.abs(decoded.pixels.astype(int) - expected).mean() < 12


def test_cmyk_jpeg_keeps_its_colour_and_transparency_is_white(tmp_path):
    Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg")
    Image.new("RGBA", (8, 8), (0, 0, 0, 51)).save(tmp_path / "b.png")
    Image.new("P", (8, 8)).save(tmp_path / "c.gif", transparency=0)
    a, b, c = (decoding.decode(path, 8).pixels[0, 0] for path in sorted(tmp_path.iterdir()))
    np.testing.assert_allclose(a, (200, 30, 90), atol=2)
    assert (set(b), set(c)) == ({204}, {255})


def test_twelve_bit_files_keep_their_contrast(tmp_path):
    twelve = np.rint(GRAY / 255 * 4095).astype(np.uint16)
    assert_holds(everything(load_data(write_folders(tmp_path, twelve, LABELS))), GRAY, LABELS)


def test_gray_files_join_colour_ones_and_rgb_files_stay_rgb(tmp_path):
    write_folders(tmp_path / "rgb", GRAY.repeat(3, axis=3), LABELS)
    assert load_data(tmp_path / "rgb").channels == 3
    write_folders(tmp_path / "mixed", IMAGES, LABELS)
    Image.fromarray(GRAY[0, ..., 0]).save(tmp_path / "mixed/0/0.png")
    expected = np.concatenate([GRAY[:1].repeat(3, axis=3), IMAGES[1:]])
    assert_holds(everything(load_data(tmp_path / "mixed")), expected, LABELS)


def test_litter_is_ignored_and_unreadable_files_are_listed(tmp_path):
    clean = load_data(write_folders(tmp_path, IMAGES, LABELS))
    good = (tmp_path / "0/0.png").read_bytes()
    litter = [".DS_Store", "0/Thumbs.db", "0/._0.png", "__MACOSX/0/0.png", ".cache/0.png"]
    bad = {"0/cut.png": good[:120], "1/empty.jpg": b"", "2/notes.txt": b"text", "loose.png": good}
    for name, content in {**dict.fromkeys([*litter, "1/.git/0.png"], good), **bad}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "0/loop").symlink_to(tmp_path / "0")
    (tmp_path / "0/dangling.png").symlink_to(tmp_path / "gone")
    data = load_data(tmp_path)
    assert_alike(data, clean)
    listed = {entry["file"] for entry in data.skipped if entry["reason"]}
    assert listed == {str(tmp_path / name) for name in [*bad, "0/dangling.png"]}


def test_oversized_files_are_skipped_undecoded(tmp_path, monkeypatch):
    write_folders(tmp_path, IMAGES, LABELS)
    (tmp_path / "0/huge.pgm").write_bytes(b"P5 9000 9000 255 ")
    (tmp_path / "0/vast.pgm").write_bytes(b"P5 90000 90000 255 ")
    (tmp_path / "1/long.png").write_bytes(bytes(2**20 + 1))
    monkeypatch.setattr(decoding, "MAX_IMAGE_FILE_BYTES", 2**20)
    reasons = [entry["reason"] for entry in load_data(tmp_path).skipped]
    assert reasons == ["over the limit of 80 megapixels"] * 2 + ["over the limit of 1 MiB"]


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val", "test"),
        ("TRAIN", "Validation", "Test"),
        ("training_set", "val2017", "testset"),
        ("unpacked/seg_train/seg_train", "unpacked/valid", "unpacked/seg_test/seg_test"),
    ],
)
def test_split_folders_are_kept(tmp_path, folders):
    names = ["café", "two words", "猫"]
    decomposed = [unicodedata.normalize("NFD", name) for name in names]
    for seed, folder in enumerate(folders):
        write_folders(tmp_path / folder, *pictures(seed=seed), decomposed if seed else names)
    data = load_data(tmp_path)
    assert data.classes == tuple(names)
    for seed, split in enumerate((data.train, data.valid, data.test)):
        assert_holds(split, *pictures(seed=seed))


def test_train_can_be_a_class(tmp_path):
    names = ("car", "test tube", "train")
    assert load_data(write_folders(tmp_path, IMAGES, LABELS, names)).classes == names


def test_an_unlabelled_test_folder_gives_way_to_a_hold_out(tmp_path):
    write_folders(tmp_path / "train", IMAGES, LABELS)
    write_folders(tmp_path, *pictures(seed=1), ["test"] * 3)
    data = load_data(tmp_path)
    assert_alike(data, load_data(tmp_path / "train"))
    assert [entry["file"] for entry in data.skipped] == [str(tmp_path / "test")]


def test_large_photos_of_mixed_sizes_get_a_stated_working_size(tmp_path):
    def save(picture, stem):
        picture.resize((400, 300) if int(stem.name) > 3 else (90, 120)).save(f"{stem}.jpg")

    data = load_data(write_folders(tmp_path, IMAGES, LABELS, save=save))
    assert (data.height, data.width) == (96, 128)
    assert "120×90 to 300×400 (height×width) are resized to 96×128" in data.notes[0]
    assert pixels_of(load_data(tmp_path, image_size=12).test).shape == (3, 12, 12, 3)


@pytest.mark.parametrize("options", [{}, {"image_size": 6}, {"resized_crops": True}])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(9)])
def test_prediction_inputs_equal_evaluation_inputs(tmp_path, options, scale):
    images = GRAY * scale
    folder = write_folders(tmp_path / "set", images, LABELS)
    for source in (folder, write_npz(tmp_path, images=images, labels=LABELS)):
        data = load_data(source, **options)
        inputs = [image.tobytes() for _, image in read_inputs([source], data.preprocessing)]
        assert sorted(inputs) == sorted(image.tobytes() for image in pixels_of(everything(data)))


def test_a_models_preprocessing_tells_how_to_decode_a_large_jpeg_alike(tmp_path):
    def save(picture, stem):
        picture.resize((700, 600)).save(f"{stem}.jpg")

    data = load_data(write_folders(tmp_path, IMAGES, LABELS, save=save))
    stored, images = data.preprocessing.to_json(), []
    for index, label in enumerate(LABELS):
        with Image.open(tmp_path / f"{label}/{index}.jpg") as image:
            image.draft(None, (stored["least_side"],) * 2)
            size = stored["width"], stored["height"]
            images.append(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))
    assert_holds(everything(data), np.stack(images), LABELS)
    assert_predict_sees_the_same(data, tmp_path)


def float_tiff(value):
    file = io.BytesIO()
    Image.new("F", (8, 8), value).save(file, "TIFF")
    return file.getvalue()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "no class folders"),
        (["a.png"], "no class folders"),
        (["cat/a.png"], "only one class, 'cat'"),
        (["cat/a.png", "dog/a.png", "owl/a.HEIC"], "owl: this class has no readable image"),
        (["cat/a.txt", "dog/a.txt"], "hold no images"),
        (["cat/a.png", "dog/a.png"], "'cat' has 1, 'dog' has 1"),
        (["cat/a.png", "dog/nan.tif"], "nan.tif.*NaN"),
        (["train/a.png", "test/a.png"], "split folders hold no class folders"),
        (["train/old/a.png", "car/a.png", "bus/a.png"], "split or a class"),
        (["train/a/a.png", "val/a/a.png", "valid/a/a.png"], "both 'val' and 'valid'"),
        (["val/a/a.png", "test/a/a.png"], "none for training"),
        (["train/a/a.png", "train/b/a.png", "test/c/a.png"], "'c' has no training images"),
    ],
)
def test_bad_layouts_are_refused_with_the_cause(tmp_path, files, cause):
    for index, name in enumerate(files):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(float_tiff(np.nan) if "nan" in name else b"x")
        if name.endswith("png"):
            Image.new("L", (8, 8), index).save(tmp_path / name)
    assert_refused(cause, tmp_path)
