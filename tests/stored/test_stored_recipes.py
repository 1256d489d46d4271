"""A recipe that an earlier dprep built, appended to and continued keeps its keys and its samples.

An archive is never rewritten. For a new format version, add one from an empty folder:
    python -m tests.stored.test_stored_recipes FOLDER tests/stored/recipes/version-N.tar.xz
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from dprep.preprocess import build_blend, inspect
from tests.preprocess.blending.runs import index_of, rows_of
from tests.support import blend_config, jsonl, prose, write


def write_outputs(root):
    sources = {"a": {"path": "a", "tokenize": {"input": "raw", "where": "text > 'a'"}, "epochs": 1}}
    sources["b"] = {"valid": "b", "tokenize": "b.txt"}
    usual = {"tokenize": {"tokenizer": "bytes"}, "holdout": "20%", "sources": sources}
    write(root / "b.txt", "for evaluation only\n")
    write(root / "raw/m.jsonl", jsonl(prose(20, longest=4)))
    phases = [{"until_step": "50%", "global_batch_size": 1}, {"global_batch_size": 2}]
    first = build_blend(blend_config(root, phases=phases, **usual))
    write(root / "raw/a.jsonl", jsonl(prose(20, seed=1, longest=4)))
    usual["continue"] = {"from": first.key, "after_step": 3}
    build_blend(blend_config(root, global_batch_size=4, **usual))


def read_outputs(root):
    found = {}
    for folder in sorted((root / "cache").iterdir()):
        assert inspect(folder, verify=True).verify.ok
        sizes = index_of(folder).catalog.steps.sizes
        found[folder.name] = [rows_of(folder), rows_of(folder, "valid"), sizes]
    return json.loads(json.dumps(found))


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("recipes/*")), ids=lambda p: p.name
)
def test_it_opens_and_is_built_again_alike(tmp_path, archive):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert read_outputs(tmp_path) == expected
    shutil.rmtree(tmp_path / "cache" / index_of(tmp_path / "blend.yaml").catalog.key)
    assert not any(each.built for each in build_blend(tmp_path / "blend.yaml").tokenized)
    assert read_outputs(tmp_path) == expected


if __name__ == "__main__":
    write_outputs(root := Path(sys.argv[1]).resolve())
    write(root / "expected.json", json.dumps(read_outputs(root)))
    with tarfile.open(sys.argv[2], "x:xz") as tar:
        tar.add(root, ".")
