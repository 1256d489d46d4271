"""manifest.json after an editor, a formatter or git has been at it."""

import json
import shutil

import pytest

from dprep.formats.errors import DamagedError
from dprep.formats.manifest import Output
from dprep.preprocess import inspect, inspect_document
from tests.damage_support import Specimens
from tests.manifest_support import with_value
from tests.support import write


@pytest.fixture(scope="module")
def specimens(tmp_path_factory):
    return Specimens(tmp_path_factory.mktemp("manifests"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t"),
        lambda text: json.dumps(dict(reversed(json.loads(text).items()))),
    ],
)
def test_it_reads_the_same_however_it_was_saved(specimens, tmp_path, save):
    path = (folder := specimens.copy("ours", tmp_path)) / "manifest.json"
    before = inspect_document(folder, 3)
    shutil.rmtree(folder / ".dprep")  # as a copy of `*` leaves it behind
    write(path, save(path.read_text()))
    assert before.line
    assert inspect_document(folder, 3) == before


def test_another_programs_is_not_taken_for_ours(tmp_path):
    write(tmp_path / "manifest.json", '{"files": [], "version": 3}')
    assert Output(str(tmp_path)).finished_manifest() is None


def test_a_conflict_is_named(specimens, tmp_path):
    path = (folder := specimens.copy("ours", tmp_path)) / "manifest.json"
    write(path, path.read_text().replace(' "fingerprint"', '<<<<<<< HEAD\n "fingerprint"'))
    with pytest.raises(DamagedError, match="git's marks"):
        inspect(folder)


@pytest.mark.parametrize(
    ("kind", "place", "value"),
    [
        ("blend", "config", {}),
        ("blend", "config.split", "x"),
        ("blend", "dtype", "x"),
        ("blend", "sources", []),
        ("blend", "splits.train.period", -1),
        ("blend", "splits.train.streams.0.epoch_ends", [1]),
        ("speech", "world_size", 0),
        ("speech", "sets", []),
        ("speech", "sets.0.stem", "x"),
        ("speech", "sets.0.parts.0.shard", 1),
        ("speech", "sets.0.parts.0.cuts", 2**40),
    ],
    ids=str,
)
def test_one_that_contradicts_itself_is_refused(specimens, tmp_path, kind, place, value):
    path = (folder := specimens.copy(kind, tmp_path)) / "manifest.json"
    keys = [int(key) if key.isdigit() else key for key in f"contents.{place}".split(".")]
    write(path, json.dumps(with_value(json.loads(path.read_text()), keys, value)))
    with pytest.raises(DamagedError, match=r"manifest\.json is damaged"):
        inspect(folder)
