"""What the jobs say alike."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dprep.formats import storage
from dprep.formats.errors import InputError
from dprep.preprocess import build_blend, convert, plan_blend, tokenize
from dprep.preprocess.runner import job, machine
from tests.support import blend_config, jsonl, megatron_shard, numbered_source, prose, write


@pytest.mark.parametrize("flags", [["--dry-run"], ["--quiet"]])
def test_a_small_disk_is_a_warning(tmp_path, monkeypatch, dprep, flags):
    tokenize(text := write(tmp_path / "in", jsonl(prose(9))), tmp_path / "a", tokenizer="bytes")
    monkeypatch.setattr(storage, "free_bytes", lambda folder: 100)
    for command in (["tokenize", text, "--tokenizer=bytes"], ["convert", tmp_path / "a"]):
        ran = dprep(*command, "-o", tmp_path / command[0], "--json", *flags)
        assert ran.err.count("warning: the output may not fit") == len(ran.json["warnings"]) == 1


def test_a_built_blend_needs_no_more_disk(tmp_path, monkeypatch, dprep):
    numbered_source(tmp_path / "a", [20] * 9)
    config = blend_config(tmp_path, samples=99, sources={"a": {"path": "a"}})
    monkeypatch.setattr(storage, "free_bytes", lambda folder: 100)
    assert ["may not fit" in dprep("blend", "build", config).err for _ in "12"] == [True, False]


def test_shards_copied_into_a_dprep_folder_are_not_left_out_in_silence(tmp_path):
    tokenize(write(tmp_path / "in", jsonl(prose(9))), folder := tmp_path / "a", tokenizer="bytes")
    config = blend_config(tmp_path, samples=9, sources={"a": {"path": "a"}})
    assert not build_blend(config).warnings
    stray = megatron_shard(folder / "more", [[[1, 2]]], np.uint16)
    for report in (build_blend(config), plan_blend(config), convert(folder, tmp_path / "b")):
        assert report.warnings == [f"left out, as not in their folder's manifest: {stray}"]


def test_when_every_record_is_rejected_the_first_is_named(tmp_path):
    table = pa.table({"text": pa.array([None], pa.string()), "input_ids": [[-1]]})
    pq.write_table(table, path := tmp_path / "in.parquet")
    first = r"every record was rejected. The first:\n.*in.parquet, row 1: "
    with pytest.raises(InputError, match=first):
        tokenize(path, tmp_path / "a", tokenizer="bytes", on_error="skip")
    with pytest.raises(InputError, match=f"{first}the id -1"):
        convert(path, tmp_path / "b", tensors=["input_ids"], on_error="skip")


@pytest.mark.parametrize("limited", [".", "slurm/job_7"])
def test_limits_are_those_of_the_container_or_slurm_job(tmp_path, monkeypatch, limited):
    write(tmp_path / "slurm/job_7/step_0/memory.max", "max\n")
    write(tmp_path / "slurm/job_7/step_0/cpu.max", "max 100000\n")
    write(tmp_path / limited / "memory.max", "1000000\n")
    write(tmp_path / limited / "cpu.max", "250000 100000\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUP", write(tmp_path / "own", "0::/slurm/job_7/step_0\n"))
    assert (job.RunOptions().cores(), job.RunOptions().memory_allowed()) == (3, 1_000_000)
