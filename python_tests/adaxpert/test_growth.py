import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ogl_ext import load_model
from ogl_ext.adaxpert.condition import sample
from ogl_ext.adaxpert.growth import Ledger, continue_from
from ogl_ext.data import load_data
from ogl_ext.errors import InputError


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=2, max_size=4))
def test_an_image_stays_in_its_split(write_classes, tmp_path_factory, additions):
    folder, ledger, homes = tmp_path_factory.mktemp("growing"), Ledger(), {}
    for counts in 3 + np.cumsum(additions, axis=0):
        data = continue_from(load_data(write_classes(folder / "d.npz", counts)), ledger, None)
        assert len(data.train + data.valid + data.test) == sum(counts)
        for name in ("train", "valid", "test"):
            assert all(homes.setdefault(key, name) == name for key in getattr(data, name).keys)
        ledger.including(data).save(folder / "ledger")
        ledger = Ledger.load(folder / "ledger")


def test_old_classes_keep_their_indices(first_call, write_classes, tmp_path):
    model, loaded = load_model(first_call), load_data(write_classes(tmp_path / "d.npz", [9] * 4))
    data = continue_from(loaded, Ledger(), model)
    assert data.classes == ("pear", "quince", "apple", "fig") != loaded.classes
    brightness = data.train.pool.read(data.train.positions).min((1, 2, 3))
    assert (brightness // 60).tolist() == data.train.labels.tolist()
    assert data.mean == tuple(model.mean.flatten().tolist())


def test_a_split_that_has_emptied_is_named(write_classes, tmp_path):
    train = write_classes(tmp_path / "train.npz", (20, 20))
    test = write_classes(tmp_path / "test.npz", (5, 5), side=5)
    ledger = Ledger().including(continue_from(load_data(train, test), Ledger(), None))
    with pytest.raises(InputError, match=r"no test images.*--test-data"):
        continue_from(load_data(train), ledger, None)


def test_a_class_of_copies_stays_in_every_split(tmp_path):
    images = np.zeros((20, 4, 4), np.uint8)
    images[10:] = np.arange(1, 11)[:, None, None]
    np.savez(tmp_path / "d.npz", images=images, labels=np.arange(20) // 10)
    first = continue_from(load_data(tmp_path / "d.npz"), Ledger(), None)
    again = continue_from(load_data(tmp_path / "d.npz"), Ledger().including(first), None)
    assert again.fingerprint == first.fingerprint


def test_samples_of_old_and_grown_data_overlap_and_favour_no_split(write_classes, tmp_path):
    data = load_data(write_classes(tmp_path / "d.npz", [200] * 4))
    grown = data.train + data.valid
    old = grown.subset(slice(None, None, 2))
    chosen = sample(grown, 200).keys
    assert set(chosen) & set(old.keys) <= set(sample(old, 200).keys)
    assert np.isin(chosen, data.valid.keys).mean() == pytest.approx(15 / 80, abs=0.08)


def test_grown_data_is_read_as_the_first_was(tmp_path):
    images, labels = np.random.default_rng(0).normal(size=(40, 6, 6)), np.arange(40) % 2
    np.savez(tmp_path / "old.npz", images=images[:20], labels=labels[:20])
    images[20:] *= 3
    np.savez(tmp_path / "new.npz", images=images, labels=labels)
    old = load_data(tmp_path / "old.npz", image_size=4)
    new = load_data(tmp_path / "new.npz", like=old.preprocessing)
    assert new.preprocessing == old.preprocessing
    assert set(old.train.pool.keys) < set(new.train.pool.keys)
