import os
import random
import struct

import numpy as np
import pytest

from dprep.formats.errors import DprepError
from dprep.preprocess import inspect, inspect_document, tokenize
from tests.support import GPT2, jsonl, megatron_formats, megatron_shard, shared, write

DOCUMENTS = [[[1, 2, 3], [4]], [], [[5] * 9], [[6, 7]]]
LENGTHS_AT, OFFSETS_AT, BOUNDARIES_AT = 34, 34 + 4 * 4, 34 + 12 * 4


def patch(path, position, data):
    with open(path, "r+b") as file:
        file.seek(position)
        file.write(data)


@pytest.fixture
def theirs(tmp_path):
    return megatron_shard(tmp_path / "theirs", DOCUMENTS, np.int32)


@pytest.fixture
def ours(tmp_path):
    source = write(tmp_path / "in.jsonl", b"\n" + jsonl(["Hello world", "", "Bye", "now"]))
    tokenize(source, tmp_path / "ours", tokenizer=GPT2, shard_size=40)
    return tmp_path / "ours"


@pytest.mark.parametrize("spelling", ["theirs", "theirs.bin", "theirs.idx", "the*", "."])
def test_counts_and_histogram(theirs, tmp_path, spelling):
    report = inspect(tmp_path / spelling, verify=True)
    assert (report.documents, report.sequences, report.tokens) == (4, 4, 15)
    assert (report.kind, report.dtype, report.verify.ok) == ("megatron", "int32", True)
    assert (report.lengths.min, report.lengths.mean, report.lengths.max) == (0, 3.75, 9)
    bins = [(each.low, each.high, each.documents) for each in report.lengths.histogram]
    assert bins == [(0, 0, 1), (1, 1, 0), (2, 3, 1), (4, 7, 1), (8, 15, 1)]


def test_public_shards():
    indexes = sorted(shared("binidx").glob("*/*.idx"))
    assert len(indexes) == 3
    for index in indexes:
        dataset = megatron_formats().IndexedDataset(str(index)[:-4])
        report = inspect(index, verify=True)
        assert report.verify.ok
        assert (report.sequences, report.tokens) == (len(dataset), dataset.sequence_lengths.sum())
        first = np.concatenate(dataset[0 : int(dataset.document_indices[1])])
        assert inspect_document(index, 0).ids == first.tolist()


def test_a_document_comes_with_its_text_file_and_line(ours, tmp_path):
    moved = ours.rename(tmp_path / "moved")
    document = inspect_document(moved, 2)
    assert (document.text, document.ids) == ("now<|endoftext|>", [2197, 50256])
    assert (document.file, document.line) == (str(tmp_path / "in.jsonl"), 5)
    assert inspect_document(moved / "shard-00001", 0).line == 5
    for missing in (3, -1):
        with pytest.raises(DprepError, match="there are 3"):
            inspect_document(moved, missing)


def test_a_foreign_document_is_decoded_on_request(theirs):
    assert inspect_document(theirs, 3).text is None
    assert inspect_document(theirs, 3, tokenizer=GPT2).text == "'("


@pytest.mark.parametrize(
    ("suffix", "position", "data", "finding"),
    [
        ("idx", 0, b"TNTIDX", "expected the magic"),
        ("idx", 9, b"\2", "expected version 1, found 2"),
        ("idx", 17, b"\x63", "dtype code"),
        ("idx", 17, b"\x08", "byte offset 12, but the lengths before it add up to 6"),
        ("idx", 18, struct.pack("<Q", 2**60), "its size is 122 bytes"),
        ("idx", 122, b"extra", "its size is 127 bytes"),
        ("idx", LENGTHS_AT + 4, struct.pack("<i", -1), "sequence 1 has the negative length -1"),
        ("idx", OFFSETS_AT + 8, struct.pack("<q", 16), "sequence 1 has the byte offset 16"),
        ("idx", BOUNDARIES_AT, struct.pack("<q", 1), "must run from 0 to 4"),
        ("idx", BOUNDARIES_AT + 16, struct.pack("<q", 1), "document 1 runs from sequence 2 to 1"),
        ("bin", 60, b"more", "its size is 64 bytes, but its index describes 60"),
        ("bin", 8, struct.pack("<i", 100), "range of 0 to 99: 1. The first is 100, at token 2"),
        ("bin", 8, struct.pack("<i", -5), "The first is -5"),
    ],
)
def test_verify_names_the_broken_rule(dprep, theirs, suffix, position, data, finding):
    patch(f"{theirs}.{suffix}", position, data)
    result = dprep("inspect", theirs, "--verify", "--vocab-size", 100)
    assert result.code == 1
    assert f"theirs.{suffix}: " in result.err
    assert finding in result.err


@pytest.mark.parametrize("name", ["shard-00001.bin", "shard-00001.origins", "dprep-tokenizer.json"])
def test_one_changed_byte_fails_a_checksum(ours, name):
    patch(ours / name, 0, b"\1")
    [finding] = inspect(ours, verify=True).verify.findings
    assert f"{name}: its checksum is" in finding


def test_a_missing_shard_fails_and_a_stray_one_is_mentioned(ours):
    megatron_shard(ours / "shard-00007", DOCUMENTS, np.uint16)
    assert "shard-00007 is not in the manifest" in inspect(ours).warnings[0]
    os.remove(ours / "shard-00001.bin")
    assert not inspect(ours, verify=True).verify.ok
    with pytest.raises(DprepError, match=r"shard-00001\.bin is missing"):
        inspect(ours)


def test_no_mutation_of_an_index_escapes_as_a_crash_or_passes_verify(theirs):
    rng, index = random.Random(0), theirs.with_suffix(".idx")
    clean = index.read_bytes()
    for _ in range(250):
        mutated = bytearray(clean)
        position = rng.choice([*range(17), *range(18, BOUNDARIES_AT + 8)])
        mutated[position] ^= 1 << rng.randrange(8)
        index.write_bytes(mutated[: rng.choice([None, None, rng.randrange(len(clean))])])
        assert not inspect(theirs, verify=True).verify.ok
        for look in (inspect, lambda path: inspect_document(path, 2)):
            try:
                look(theirs)
            except DprepError as error:
                message = error.message
            else:
                continue
            assert "theirs" in message
