import shutil
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """What release 0.1 wrote; see tools/write_release_fixtures.py. Tests leave it unchanged."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).with_name("0.1") / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def copy_of(stored, tmp_path):
    return lambda name: shutil.copytree(stored / name, tmp_path / name)
