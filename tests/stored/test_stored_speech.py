"""A speech plan with token counts, rejects, a drawn seed and an earlier plan that it continues.

The archive is never rewritten. It was made, from an empty folder, by:
    python -m tests.stored.test_stored_speech FOLDER tests/stored/speech/version-1.tar.xz
"""

import json
import os
import sys
import tarfile
from pathlib import Path

from dprep.formats.speech.built import open_folder
from dprep.preprocess import build_speech, inspect
from tests.speech_support import planned_texts, stated
from tests.support import write

TRAIN = {"manifest_filepath": "a.json", "batch_size": 2, "shuffle": True, "seed": "trng"}
CONFIG = {"train_ds": TRAIN | {"max_tps": 7}, "dprep": {"tokenizer": "bytes"}}


def build(world_size, earlier=None):
    overrides = [f"+dprep.continue={{from:cache/{earlier},after_step:1}}"] if earlier else []
    return build_speech(CONFIG, world_size, overrides, on_error="skip")


def read(report):
    assert inspect(report.path, verify=True).verify.ok
    return [report.key, open_folder(report.path).catalog.order(), planned_texts(report.path)]


def test_it_stays_built_and_gives_the_same_steps(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "speech/version-1.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    reports = [first := build(1), build(2, first.key)]
    assert [*map(read, reports)] == json.loads(Path("expected.json").read_text())
    assert [(report.built, report.rejected) for report in reports] == [(False, 1)] * 2


if __name__ == "__main__":
    archive = Path(sys.argv[2]).resolve()
    os.chdir(sys.argv[1])
    stated(Path.cwd(), [1, 2, 0, 3, 4, 5, 6, 7, 8])
    write(Path("expected.json"), json.dumps([read(first := build(1)), read(build(2, first.key))]))
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".")
