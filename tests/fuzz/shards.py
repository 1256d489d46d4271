"""The indices and sidecars of every token format, and `.npy` headers."""

import gzip
import io
import struct

import numpy as np

from dprep.formats import storage
from dprep.formats.storage import npy
from dprep.formats.storage.random_access import RandomAccess
from dprep.formats.tokens import fairseq, origins, registry
from tests.fuzz.target import saved, target

LENGTHS, ENDS = np.array([3, 0, 5]), np.array([0, 3, 3, 8])
EXTREMES = [struct.pack("<q", n) for n in (-1, 8, 2**31, 2**32, 2**61, 2**63 - 1, -(2**63))]
HEADER_WORDS = "'<i8'", "'|O'", "'>u2'", "()", "[]", "{}", "True", "-1", "0,", "9" * 20, "None"


def longs(*tables):
    return b"".join(np.asarray(table, "<i8").tobytes() for table in tables)


def npy_of(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def read_all(store, *, trains=True):
    """An index without findings must give every token once, whichever way it is read."""
    sound = not list(store.index_findings())
    lengths = [np.diff(batch.offsets()).tolist() for batch in store.batches()]
    assert not sound or sum(map(sum, lengths)) == store.tokens
    if trains and sound and store.dtype.kind != "f":
        lookup = store.lookup(RandomAccess(use_mmap=False))
        extents = map(lookup.extent, range(store.documents))
        assert [end - start for start, end in extents] == [n for run in lengths for n in run]


def megatron_indices():
    tables = LENGTHS.astype("<i4").tobytes() + longs(2 * ENDS[:-1])
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 3) + tables + longs([0, 2, 3])
    return index, index + bytes(3)


@target(megatron_indices, words=EXTREMES, max_size=256)
def megatron(data):
    saved(bytes(16), "m.bin")
    read_all(registry.open_store(saved(data, "m.idx").removesuffix(".idx")))


def fairseq_indices():
    tables = LENGTHS.astype("<i4").tobytes() + longs(2 * ENDS[:-1])
    yield b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, 3) + tables
    yield b"TNTIDX\0\0" + longs([1, 8, 2, 3, 3], range(4), ENDS, LENGTHS)


@target(fairseq_indices, words=EXTREMES, max_size=256)
def fairseq_index(data):
    saved(bytes(16), "f.bin")
    if store := fairseq.open_index(saved(data, "f.idx").removesuffix(".idx")):
        read_all(store, trains=False)


@target(lambda: [b"gpt2|2\n8\n8.00 T@@" + longs(ENDS[1:])], words=EXTREMES, max_size=256)
def nanotron(data):
    metadata, _, index = data.partition(b"@@")
    saved(metadata, "n.ds.metadata"), saved(index, "n.ds.index")
    read_all(registry.open_store(saved(bytes(16), "n.ds")))


def fengshen_indices():
    return [npy_of(np.column_stack([ENDS[:-1], ENDS[1:]]).astype(t)) for t in ("i8", "u8", "i4")]


@target(fengshen_indices, words=[*EXTREMES, *HEADER_WORDS], max_size=256)
def fengshen(data):
    saved(bytes(64), "p_input_ids.bin")
    read_all(registry.open_store(saved(data, "p_input_ids.npy").removesuffix(".npy")))


CSVS = b"0,3\n3,3\n3,8\n", b'0,3,"a,b",in.gz,1\r\n3,8,c,in.gz,2\r\n'


@target(lambda: CSVS, words=[",", "\n", "\r", "-1", "4", "9" * 18, "9" * 20], max_size=256)
def npy_csv(text):
    saved(gzip.compress(text, mtime=0), "o.csv.gz")
    read_all(registry.open_store(saved(bytes(16), "o.npy").removesuffix(".npy")))


@target(lambda: [longs(ENDS[1:])], words=EXTREMES, max_size=256)
def npy_ends(data):
    """The footer always fits, or the file would be ignored."""
    saved(csv := gzip.compress(CSVS[0], mtime=0), "e.csv.gz")
    saved(data + b"DPREPEND" + struct.pack("<II", 1, 2) + csv[-8:], "e.ends")
    read_all(registry.open_store(saved(bytes(16), "e.npy").removesuffix(".npy")))


def headers():
    for descr, shape in (("'<i8'", "(2, 1)"), ("'<f4'", "(4,)"), ("[('a', '<u2', (8,))]", "()")):
        yield f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}"


@target(headers, words=HEADER_WORDS, max_size=400)
def npy_header(text):
    """The input is the header's text, so that its length always fits."""
    path = saved(b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text + bytes(len(text) % 2 * 16))
    array = npy.Array(path, npy.read_layout(path))
    assert array.within(storage.map_bytes(path)).shape == array.layout.shape
    npy.Array.of_integers(path, None).read(0, 2)


def origin_files():
    for steps in ([1, 1, 1], [1, 2, 300], [5, -2, 2**40]):
        file = io.BytesIO()
        writer = origins.OriginsWriter(file)
        writer.append(np.cumsum(steps))
        writer.finish()
        yield file.getvalue()


@target(origin_files, words=EXTREMES, max_size=256)
def origins_file(data):
    lines = np.concatenate([np.empty(0, np.int64), *origins.read_lines(path := saved(data))])
    assert origins.lines_of(path, np.array([0, 2])).tolist() == lines[[0, 2]].tolist()
