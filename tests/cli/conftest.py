import pytest

from tests.cli.helpers import utterances, write_hdf


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hdf():
    return write_hdf("train.hdf", utterances())
