"""`--format npy`, against OLMo-core's own datasets and shards as dolma writes them."""

import gzip
import json
import os
import socket
from pathlib import Path

import numpy as np
import pytest

from dprep.formats import storage
from dprep.formats.errors import DamagedError
from dprep.formats.tokens.collection import shards_in
from dprep.formats.tokens.registry import format_of, open_store
from dprep.loaders import BlendDataset
from dprep.preprocess import build_blend, convert, inspect, inspect_document, tokenize
from tests.damage_support import framed, patch
from tests.support import EOS, blend_config, jsonl, prose, write
from tests.token_support import dolma_shard, fengshen_shard

ROWS = [[1, 2, 0], [3, 4, 5, 6, 7, 0], [8, 9, 0]]


@pytest.fixture
def olmo(monkeypatch):
    def refuse(*arguments):
        pytest.fail(f"OLMo-core used the network: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("OLMO_DISABLE_PER_RANK_TRITON_CACHE", "1")
    import olmo_core.data

    return olmo_core.data


def olmo_dataset(olmo, kind, folder, dtype, **options):
    tokenizer = olmo.TokenizerConfig(vocab_size=1000, eos_token_id=EOS, pad_token_id=999)
    options |= {"tokenizer": tokenizer, "dtype": dtype, "work_dir": f"{folder}-work"}
    dataset = kind.glob(f"{folder}/*.npy", **options).build()
    dataset.prepare()
    return [dataset[number] for number in range(len(dataset))]


def converted(folder, rows=ROWS, **options):
    """The prefix of dprep's own shard of these rows, without its manifest."""
    theirs = dolma_shard(folder / "theirs/part-0-00000", rows)
    convert(theirs, folder / "made", format="npy", workers=1, **options)
    for suffix in (".npy", ".csv.gz", ".ends"):
        write(folder / f"ours/x{suffix}", (folder / f"made/shard-00000{suffix}").read_bytes())
    return folder / "ours/x"


@pytest.fixture
def csv_reads(monkeypatch):
    """The csv files that were read from their start."""
    paths, read_blocks = [], storage.read_blocks

    def spy(path, *arguments):
        paths.extend([Path(path).name] * path.endswith(".csv.gz"))
        return read_blocks(path, *arguments)

    monkeypatch.setattr(storage, "read_blocks", spy)
    return paths


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_olmo_core_reads_the_tokens(tmp_path, olmo, dtype):
    corpus, out = write(tmp_path / "in.jsonl", jsonl(texts := prose(40))), tmp_path / "out"
    tokenize(corpus, out, tokenizer="bytes", format="npy", dtype=dtype, workers=1)
    ids = [token for text in texts for token in (*text.encode(), EOS)]
    items = olmo_dataset(olmo, olmo.NumpyFSLDatasetConfig, out, dtype, sequence_length=16)
    assert [t for item in items for t in item["input_ids"].tolist()] == ids[: len(ids) // 16 * 16]
    assert np.memmap(out / "shard-00000.npy", dtype, "r").tolist() == ids  # as nanoGPT does


def test_olmo_core_reads_conversations_by_the_csv_with_their_masks(tmp_path, olmo):
    records = [{"input_ids": ids, "loss_mask": [t % 2 for t in ids]} for ids in framed(12)]
    for record in records:  # EOS ends a turn, so only the csv can tell where a document ends
        record["input_ids"][1] = record["input_ids"][-1] = EOS
    for number, record in enumerate(records):
        write(tmp_path / f"in/{number // 4}/{number}.jsonl", json.dumps(record))
    out = tmp_path / "out"
    assert convert(tmp_path / "in", out, format="npy", shard_size=600, workers=1).shards > 1
    items = olmo_dataset(
        *(olmo, olmo.NumpyPackedFSLDatasetConfig, out, "uint32"),
        sequence_length=32,
        label_mask_paths=[f"{out}/*.loss"],
        use_array_if_local=False,
    )
    packed = [
        list(zip(i["input_ids"].tolist(), i["label_mask"].tolist(), strict=True)) for i in items
    ]
    assert sum(t != 999 for item in packed for t, _ in item) == sum(map(len, framed(12)))
    for record in records:
        whole = list(zip(record["input_ids"], record["loss_mask"], strict=True))
        assert any(item[at : at + len(whole)] == whole for item in packed for at in range(32))


def test_olmo_cores_own_csv_is_read(tmp_path, olmo):
    np.concatenate(ROWS).astype("<u2").tofile(data := tmp_path / "x.npy")
    olmo.utils.write_document_indices(data, dtype=np.uint16, eos_token_id=0)
    assert [inspect_document(data, number).ids for number in range(3)] == ROWS


def test_the_csv_has_no_time_or_name_and_the_tokens_are_published_last(tmp_path, monkeypatch):
    published, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda a, b: (published.append(Path(b).name), replace(a, b)))
    csv = converted(tmp_path).with_suffix(".csv.gz").read_bytes()
    assert (csv[3:8], gzip.decompress(csv)) == (bytes(5), b"0,3\n3,9\n9,12\n")
    order = [name.partition(".")[2] for name in published if name.startswith("shard-")]
    assert order.index("npy") > max(order.index("ends"), order.index("csv.gz"))


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_dolmas_shards_are_found_by_any_name(tmp_path, dtype):
    prefix = dolma_shard(tmp_path / "part-0-00000", ROWS, dtype)
    for place in (tmp_path, prefix, f"{prefix}.npy", f"{prefix}.csv.gz", tmp_path / "*.npy"):
        report = inspect(place, verify=True)
        assert (report.kind, report.dtype, report.documents) == ("npy", dtype, 3)
        assert report.verify.ok
    assert inspect_document(tmp_path, 1).ids == ROWS[1]


def test_a_csv_of_many_blocks_is_read_and_written(tmp_path):
    rows = [[number % 1000] * (number % 3) for number in range(70_000)]
    ours = converted(tmp_path, rows)
    for prefix in (ours, tmp_path / "theirs/part-0-00000"):
        store = open_store(str(prefix))
        assert np.concatenate(list(store.document_lengths())).tolist() == list(map(len, rows))
        assert not list(store.index_findings())


def test_only_dolmas_csv_is_read_and_only_once(tmp_path, csv_reads):
    converted(tmp_path, rows := framed())
    config = blend_config(tmp_path, samples=20, sources={"a": "ours", "b": "theirs"})
    dataset = BlendDataset(build_blend(config, workers=1).path)
    assert {len(dataset[number]["tokens"]) for number in range(20)} == {8}
    for place in ("ours", "theirs"):
        assert inspect_document(tmp_path / place, 7).ids == rows[7]
    assert csv_reads == ["part-0-00000.csv.gz"]


def test_a_csv_that_was_replaced_counts_over_the_ends(tmp_path):
    prefix = converted(tmp_path)
    for rows in (ROWS[1:] + ROWS[:1], ROWS[:1] + ROWS[:0:-1]):
        dolma_shard(prefix, rows)
        assert [inspect_document(prefix, number).ids for number in range(3)] == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"0,3\n4,9\n9,12\n", "document 1 must start at token 3, not 4"),
        (b"0,3\n3,2\n2,12\n", "document 1 runs from token 3 to 2"),
        (b"0,3\n3,9\n", "its size is 24 bytes, but its index describes 18 or 36"),
        (b"start,end\n0,12\n", "expected START,END at line 1, found 'start,end'"),
        (b"0,3\n\n3,12\n", "at line 2, found ''"),
        (b"0,3\n3,-12", "at line 2, found '3,-12'"),
    ],
)
def test_a_wrong_csv_is_a_finding(tmp_path, text, message):
    write(dolma_shard(tmp_path / "x", ROWS).with_suffix(".csv.gz"), gzip.compress(text))
    assert message in inspect(tmp_path, verify=True).verify.findings[0]
    with pytest.raises(DamagedError, match=message):
        inspect_document(tmp_path, 0)


@pytest.mark.parametrize(
    ("suffix", "damage", "rule"),
    [
        (".ends", lambda path: patch(path, 0, b"\2"), "offsets"),
        (".ends", lambda path: path.write_bytes(path.read_bytes()[8:]), "size"),
        (".csv.gz", lambda path: patch(path, 12, b"\xff\xff"), "unreadable"),
        (".csv.gz", lambda path: os.truncate(path, 20), "unreadable"),
        (".npy", lambda path: os.truncate(path, 24), "size"),  # the size of uint16
    ],
)
def test_verify_holds_the_files_to_each_other(tmp_path, suffix, damage, rule):
    damage(path := converted(tmp_path, dtype="uint32").with_suffix(suffix))
    found = inspect(path.parent, verify=True).verify.details
    assert (rule, str(path)) in [(finding.rule, finding.file) for finding in found]


def test_the_checksums_of_one_shard_cover_all_its_files(tmp_path):
    corpus, out = write(tmp_path / "in.jsonl", jsonl(prose(40))), tmp_path / "out"
    tokenize(corpus, out, tokenizer="bytes", format="npy", shard_size="2kB", workers=1)
    patch(csv := out / "shard-00001.csv.gz", 4, b"\1")  # its time
    [finding] = inspect(out / "shard-00001", verify=True).verify.findings
    assert finding.startswith(f"{csv}: its checksum")
    patch(out / "shard-00000.ends", 0, b"\1")
    with pytest.raises(DamagedError, match="ends: its checksum"):
        convert(out, tmp_path / "converted", workers=1)


def test_half_a_shard_is_not_passed_over(tmp_path):
    converted(tmp_path).with_suffix(".npy").unlink()
    (tmp_path / "theirs/part-0-00000.csv.gz").unlink()
    for folder, lost in (("ours", "x.npy"), ("theirs", "part-0-00000.csv.gz")):
        with pytest.raises(DamagedError, match=f"{lost} is missing"):
            convert(tmp_path / folder, tmp_path / "out", workers=1)


def test_other_files_of_these_suffixes_are_no_shards(tmp_path):
    for stem in ("shard-00000", "day_0_labels", "lone", "f_input_ids", "shard-00001"):
        write(tmp_path / f"{stem}.csv.gz", gzip.compress(b"text,id\nHello there,1\nBye now,2\n"))
    np.save(tmp_path / "shard-00000.npy", np.arange(12, dtype="u2"))
    np.save(tmp_path / "day_0_labels.npy", np.zeros((4, 1), "i4"))
    fengshen_shard(tmp_path / "f", input_ids=ROWS)
    found = [(Path(prefix).name, format_of(prefix).name) for prefix in shards_in(str(tmp_path))]
    assert found == [("f_input_ids", "fengshen")]
    assert inspect(tmp_path / "day_0_labels.npy").kind == "criteo"
    assert inspect(tmp_path / "shard-00001.csv.gz").kind == "corpus"
