"""What an earlier dprep wrote must still open, and give the same data.

An archive is never rewritten. For a new format version, add one from an empty folder:
    python -m tests.stored.test_stored FOLDER tests/stored/version-N.tar.xz
"""

import json
import sys
import tarfile
from pathlib import Path

import pytest

from dprep import preprocess as jobs
from dprep.loaders import BlendDataset
from dprep.loaders.criteo import CriteoBatches
from tests.criteo_support import write_days
from tests.speech_support import planned_texts, speech_config, stated
from tests.support import blend_config, jsonl, prose, write

SHARDS = "megatron", "nanotron", "fengshen", "shuffled", "masked"
CRITEO = {"shuffle": True, "table_sizes": [9] * 26, "multi_hot_sizes": [2] * 26}


def write_outputs(root):
    corpus = write(root / "corpus.jsonl", jsonl(prose(12, longest=4)))
    for format in SHARDS[:3]:
        jobs.tokenize(corpus, root / format, tokenizer="bytes", format=format)
    jobs.convert(root / "megatron", root / "shuffled", shuffle=True)
    ids = write(root / "ids.jsonl", '{"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}\n' * 9)
    jobs.convert(ids, root / "masked", tokenizer="bytes")

    def build(name, **settings):
        plain = {"global_batch_size": 2, "steps": 6, "sources": {"a": "megatron", "b": "masked"}}
        return jobs.build_blend(blend_config(root, f"{name}.yaml", **plain | settings)).key

    first = build("concat")
    build("packed", packing="best-fit")
    build("nanoset", order="nanoset", sources={"a": "nanotron"})
    build("continued", steps=9, **{"continue": {"from": f"cache/{first}", "after_step": 3}})
    jobs.convert_criteo(write_days(root / "days", [4, 4]), root / "criteo", **CRITEO)
    train = {"manifest_filepath": stated(root, [1, 2, 3, 4]), "batch_size": 2}
    jobs.build_speech(speech_config(root, dprep={"cache_dir": f"{root}/plans"}, train_ds=train), 2)


def read_outputs(root):
    found = {}
    blends, [plan] = sorted((root / "cache").iterdir()), (root / "plans").iterdir()
    for folder in (*(root / name for name in (*SHARDS, "criteo")), *blends, plan):
        assert jobs.inspect(folder, verify=True).verify.ok
    for name in SHARDS:
        shown = [jobs.inspect_document(root / name, number) for number in range(9)]
        found[name] = [[each.ids, each.loss_mask, each.text, each.line] for each in shown]
    for folder in blends:
        batch = (data := BlendDataset(folder))[list(range(len(data)))]
        found[folder.name] = [batch[key].tolist() for key in ("tokens", "labels", "loss_mask")]
    [batch] = CriteoBatches(root / "criteo", "train", 4)
    found["criteo"] = [batch.dense_features.tolist(), batch.labels.tolist()]
    found["speech"] = planned_texts(plan)
    return found


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda p: p.name
)
def test_it_opens_and_gives_the_same_data(tmp_path, archive):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    assert read_outputs(tmp_path) == json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("finished", [True, False])
def test_a_released_job_stays_finished_or_resumes(tmp_path, finished):
    with tarfile.open(Path(__file__).with_name("version-1-algorithm-2.tar.xz")) as tar:
        tar.extractall(tmp_path, filter="data")
    for name in () if finished else ("megatron", "shuffled", "masked", "criteo"):
        (tmp_path / name / "manifest.json").unlink()
    first = jobs.tokenize(tmp_path / "corpus.jsonl", tmp_path / "megatron", tokenizer="bytes")
    others = [
        jobs.convert(tmp_path / "megatron", tmp_path / "shuffled", shuffle=True),
        jobs.convert(tmp_path / "ids.jsonl", tmp_path / "masked", tokenizer="bytes"),
        jobs.convert_criteo(tmp_path / "days", tmp_path / "criteo", **CRITEO),
    ]
    assert (first.tasks_run, {report.built for report in (first, *others)}) == (0, {not finished})
    assert read_outputs(tmp_path) == json.loads((tmp_path / "expected.json").read_text())


if __name__ == "__main__":
    write_outputs(root := Path(sys.argv[1]).resolve())
    write(root / "expected.json", json.dumps(read_outputs(root)))
    with tarfile.open(sys.argv[2], "x:xz") as tar:
        tar.add(root, ".")
