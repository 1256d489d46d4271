"""Seeded mutations of every file that a binary parser of ours reads.

Whatever the bytes, the answer is a report or a `DprepError`, soon, and in little memory.
"""

import bz2
import faulthandler
import gc
import gzip
import lzma
import os
import random
import struct
import tarfile
import tracemalloc
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from dprep.formats.blend.built import find_blend
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.errors import DprepError
from dprep.formats.speech.archives import tar_members
from dprep.formats.storage import signatures
from dprep.preprocess import inspect, inspect_document
from dprep.preprocess.inspecting.speech.steps import inspect_speech_steps
from tests.damage_support import BLENDS, SHARDS
from tests.support import jsonl, prose, write

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("MUTATIONS", "1"))
MOST_BYTES = 64 << 20
HANG_SECONDS = 120
EXTREMES = 0, 1, -1, 2**27, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)


def mutated(clean, rng):
    data = bytearray(clean)
    # Headers, tails and archives' directories are where the claims are.
    at = rng.choice([rng.randrange(n) for n in (48, 140, len(data))] + [-1 - rng.randrange(100)])
    at %= len(data)
    match rng.randrange(6):
        case 0:
            data[at] ^= 1 << rng.randrange(8)
        case 1:
            del data[at:]
        case 2:
            data[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
        case 3 if b"'shape': (" in data:
            at = data.index(b"'shape': (") + 10
            header, claim = data[at : data.index(b"\n", at)], b"%d" % rng.choice(EXTREMES)
            data[at : at + len(header)] = (claim + header.lstrip(b"0123456789"))[: len(header)]
        case _:
            at -= (at - rng.choice([0, 2])) % 8 if at > 8 else 0  # Megatron's tables start at 34
            value = struct.pack("<q", rng.choice(EXTREMES))[: rng.choice([4, 8, 8])]
            data[at : at + len(value)] = value[: len(data) - at]
    return bytes(data)


def survive(files, looks, count, seed):
    """Returns what the first of `looks` gave for each mutation that changed a file."""
    rng, outcomes = random.Random(seed), []
    for look in looks:  # so that imports are not counted as allocations
        look()
    faulthandler.dump_traceback_later(HANG_SECONDS * ROUNDS, exit=True, file=2)
    tracemalloc.start()
    try:
        for number in range(count * ROUNDS):
            path = files[number % len(files)]
            if (data := mutated(clean := path.read_bytes(), rng)) == clean:
                continue
            path.write_bytes(data)
            for look in looks:
                with suppress(DprepError):
                    outcome = look()
                    outcomes += [(path.name, outcome)] * (look is looks[0])
                assert tracemalloc.get_traced_memory()[1] < MOST_BYTES, (path, number)
            path.write_bytes(clean)
    finally:
        tracemalloc.stop()
        faulthandler.cancel_dump_traceback_later()
    return outcomes


def files_in(folder, pattern="[!.]*"):
    found = (path for path in folder.rglob(pattern) if path.is_file() and path.stat().st_size)
    return sorted(path for path in found if ".dprep" not in path.parts)


@pytest.mark.parametrize("kind", [*SHARDS, "ours"])
def test_shards(specimen, kind):
    folder = specimen(kind)
    files = [path for path in files_in(folder) if path.suffix not in (".bin", ".ds")]
    looks = [
        lambda: inspect(folder, deep=True, memory="1MB"),
        lambda: inspect(folder),
        lambda: inspect_document(folder, 1),
    ]
    outcomes = survive(files, looks, 24, kind)
    assert 2 * sum(not report.verify.ok for _, report in outcomes) > len(outcomes) > 0


@pytest.mark.parametrize("kind", ["megatron-cache", *BLENDS])
def test_orders(specimen, kind):
    folder = specimen(kind)

    def read_samples():
        blend, _ = find_blend(folder)
        index = SampleIndex(blend, blend.current_sources(), "train")
        index.read(range(0, len(index), 7)), index.spans(0), index.drawn_before(len(index))

    looks = [lambda: inspect(folder, verify=True)]
    looks.append(read_samples if kind in BLENDS else lambda: inspect(folder))
    outcomes = survive(files_in(folder, "*train-*"), looks, 10, kind)
    assert outcomes
    assert kind not in BLENDS or not any(report.verify.ok for _, report in outcomes)


def test_criteo_arrays_and_archives(specimen):
    folder = specimen("criteo")
    (folder / "manifest.json").unlink()
    (folder / ".dprep").rename(folder / ".gone")
    for path in files_in(folder, "day_0*"):
        outcomes = survive([path], [lambda path=path: inspect(path, verify=True)], 15, path.name)
        assert any(not report.verify.ok for _, report in outcomes)


def test_speech_plans(specimen):
    folder = specimen("speech")
    looks = [lambda: inspect(folder, verify=True), lambda: inspect_speech_steps(str(folder), 1, 2)]
    files = [path for path in files_in(folder) if path.suffix != ".json"]
    assert not any(report.verify.ok for _, report in survive(files, looks, 40, "speech"))


def test_tars_and_signatures(tmp_path):
    np.save(array := tmp_path / "a.npy", np.array([{}], object))
    with tarfile.open(archive := tmp_path / "a.tar", "w") as tar:
        tar.add(array, "n" * 120)
    assert survive([archive], [lambda: list(tar_members(str(archive)))], 40, "tar")
    for pickle in (array.read_bytes()[128:], b"(dp0\nVtext\np1\nI1\ns.", b"\x80\2]q\0(K\1K\2e."):
        path = write(tmp_path / "file", pickle)
        assert signatures.name_of(str(path)) == signatures.PICKLE
        assert survive([path], [lambda path=path: signatures.name_of(str(path))], 60, "pickle")


def test_an_arrow_offset_that_would_abort_the_process(tmp_path):
    feather.write_feather(pa.table({"text": ["abc"] * 3}), path := tmp_path / "a", "uncompressed")
    offsets = struct.pack("<4i", 0, 3, 6, 9)
    write(path, path.read_bytes().replace(offsets, struct.pack("<4i", 0, 8, 1, 9)))
    assert "corrupt" in inspect(path, verify=True).verify.findings[0]


def test_compressed_and_columnar_corpora(tmp_path, request):
    # An xz decompressor holds 8 MiB, and a lucky collection would hide those left in cycles.
    gc.disable()
    request.addfinalizer(gc.enable)
    text, table = jsonl(prose(5)), pa.table({"text": prose(5)})
    files = [write(tmp_path / m.__name__, m.compress(text)) for m in (gzip, bz2, lzma)]
    pq.write_table(table, parquet := tmp_path / "parquet")
    feather.write_feather(table, arrow := tmp_path / "arrow")
    for path in (*files, parquet, arrow):
        outcomes = survive([path], [lambda path=path: inspect(path, verify=True)], 15, path.name)
        assert any(not report.verify.ok for _, report in outcomes)
