import os
import struct
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dprep.formats import storage
from dprep.formats.tokens import megatron, origins
from dprep.formats.tokens.format import ShardLayout
from dprep.formats.tokens.megatron import MegatronStore, MegatronWriter
from dprep.formats.tokens.store import Documents
from tests.support import megatron_formats, megatron_shard

DOCUMENTS = st.lists(st.lists(st.lists(st.integers(0, 127), max_size=6), max_size=3), max_size=12)


class Files(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = str(folder)

    def create(self, name):
        file = storage.StagedFile(f"{self.folder}/{name}", self.folder)
        self.callback(file.commit)
        return file

    def spill(self):
        return self.enter_context(closing(storage.Spill(self.folder)))


def batch_of(documents):
    sequences = [sequence for document in documents for sequence in document]
    return Documents(
        np.array([token for sequence in sequences for token in sequence], np.int64),
        np.array([len(sequence) for sequence in sequences], np.int64),
        np.array([len(document) for document in documents], np.int64),
    )


@given(DOCUMENTS, st.sampled_from([np.uint8, np.uint16, np.int32, np.int64]), st.integers(0, 12))
def test_our_bytes_are_megatrons(tmp_path, documents, dtype, cut):
    with Files(tmp_path) as files:
        writer = MegatronWriter(files, "ours", ShardLayout("megatron", np.dtype(dtype).name))
        writer.append(batch_of(documents[:cut]))
        writer.append(batch_of(documents[cut:]))
        writer.finish()
    megatron_shard(tmp_path / "theirs", documents, dtype)
    for suffix in megatron.SUFFIXES:
        ours, theirs = (tmp_path / f"{name}{suffix}" for name in ("ours", "theirs"))
        assert ours.read_bytes() == theirs.read_bytes()


@given(DOCUMENTS, st.booleans())
def test_we_read_what_megatron_wrote(tmp_path, monkeypatch, documents, multimodal):
    monkeypatch.setattr(megatron, "ENTRIES", 3)
    monkeypatch.setattr("dprep.formats.tokens.store.ENTRIES", 3)
    monkeypatch.setattr("dprep.formats.tokens.store.BLOCK_BYTES", 16)
    store = MegatronStore(str(megatron_shard(tmp_path / "a", documents, np.int32, multimodal)))
    flat = [[token for sequence in document for token in sequence] for document in documents]
    assert [store.read(n, n + 1).tokens.tolist() for n in range(store.documents)] == flat
    assert [n for block in store.document_lengths() for n in block] == list(map(len, flat))
    assert not list(store.check_index())
    for field in ("tokens", "sequence_lengths", "sequence_counts"):
        expected = getattr(batch_of(documents), field)
        assert [n for batch in store.batches() for n in getattr(batch, field)] == list(expected)


def test_offsets_past_32_bits(tmp_path):
    """The writer's index over a sparse `.bin` of 12 GiB, read by Megatron and by us."""
    huge = 2**31 - 1
    with Files(tmp_path) as files:
        writer = MegatronWriter(files, "big", ShardLayout("megatron", "uint16"))
        writer.append(Documents(np.empty(0), np.full(3, huge), np.ones(3, np.int64)))
        writer.append(batch_of([[[7, 8, 9]]]))
        writer.finish()
    with open(tmp_path / "big.bin", "r+b") as data:
        data.seek(3 * huge * 2)
        data.write(np.array([7, 8, 9], np.uint16).tobytes())

    theirs = megatron_formats().IndexedDataset(str(tmp_path / "big"))
    assert theirs.index.sequence_pointers.tolist() == [0, 2 * huge, 4 * huge, 6 * huge]
    assert theirs[3].tolist() == [7, 8, 9]
    ours = MegatronStore(str(tmp_path / "big"))
    assert (ours.tokens, ours.read(3, 4).tokens.tolist()) == (3 * huge + 3, [7, 8, 9])
    assert not list(ours.check_index())

    with open(tmp_path / "big.idx", "r+b") as index:
        index.seek(34 + 4 * 4 + 2 * 8)
        index.write(struct.pack("<q", 4 * huge % 2**32))
    [finding] = MegatronStore(str(tmp_path / "big")).check_index()
    assert "sequence 2" in finding
    assert "wrapped at 32 bits" in finding
    os.remove(tmp_path / "big.bin")


def written_lines(folder, lines):
    with Files(folder) as files:
        writer = origins.OriginsWriter(files.create("lines"))
        writer.append(np.array(lines, np.int64))
        writer.finish()
    return f"{folder}/lines"


@given(st.lists(st.integers(1, 2**40) | st.integers(1, 300)), st.integers(0, 20))
def test_origins_round_trip(tmp_path, monkeypatch, lines, first):
    monkeypatch.setattr(origins, "_BLOCK_DOCUMENTS", 4)
    blocks = origins.read_lines(written_lines(tmp_path, lines), first)
    assert [line for block in blocks for line in block] == lines[first:]


@pytest.mark.parametrize(("steps", "bytes_each"), [([1], 0.002), ([2], 0.002), ([1, 9], 1.002)])
def test_origins_are_compact(tmp_path, steps, bytes_each):
    lines = np.cumsum(np.resize(steps, 100_000))
    assert Path(written_lines(tmp_path, lines)).stat().st_size < bytes_each * len(lines)
