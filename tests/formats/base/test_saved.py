import os

import pytest

from dprep.formats.base import saved


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(saved, "private_folder", lambda: None)


def test_a_folder_that_became_read_only_is_still_read(tmp_path, monkeypatch):
    install = tmp_path / "install"
    saved.load_or_make("old", lambda: b"first", install)
    monkeypatch.setattr(os, "access", lambda path, _: path != install)  # nothing stops root
    assert saved.load_or_make("old", lambda: b"again", install) == b"first"
    assert saved.load_or_make("new", lambda: b"other", install) == b"other"
    assert os.listdir(tmp_path / "home/dprep") == ["new"]


def test_a_damaged_file_is_made_again(tmp_path):
    saved.load_or_make("name", lambda: b"first")
    path = tmp_path / "home/dprep/name"
    path.write_bytes(path.read_bytes().replace(b"first", b"fir5t"))
    assert saved.load_or_make("name", lambda: b"again") == b"again"
    assert saved.load_or_make("name", lambda: b"third") == b"again"


def test_without_a_home_nothing_is_saved_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", str)
    monkeypatch.chdir(tmp_path)
    assert saved.load_or_make("name", lambda: b"made") == b"made"
    assert os.listdir() == []
