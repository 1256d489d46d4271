"""Every stage against the installed torchrec."""

import gzip
import json
import math
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dprep.formats import storage
from dprep.formats.errors import DamagedError, InputError, UsageError
from dprep.preprocess import convert_criteo, inspect
from dprep.preprocess.criteo import dense, multi_hot, plan
from dprep.preprocess.criteo.hash_table import ABSENT, HashTable
from dprep.preprocess.criteo.shuffle import Buckets
from tests.criteo_support import (
    MULTI_HOT_SIZES,
    TABLE_SIZES,
    Arrays,
    assert_same,
    click_rows,
    data_files,
    load,
    text_of,
    torchrec_contiguous,
    torchrec_raw,
    torchrec_shuffled,
    write_days,
)
from tests.support import shared, write

COUNTS = [1500, 1, 900, 401]
NAMES = [f"day_{n}" for n in range(len(COUNTS))]
TINY = "8KB"
MEMORIES = pytest.mark.parametrize("memory", ["4GB", TINY])


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    return write_days(tmp_path_factory.mktemp("days"), COUNTS)


@pytest.fixture(scope="module")
def contiguous(days, tmp_path_factory):
    return torchrec_contiguous(days, tmp_path_factory.mktemp("torchrec") / "contiguous")


def test_raw_files_are_torchrecs(days, tmp_path):
    report = convert_criteo(days, ours := tmp_path / "ours", ids="raw")
    theirs = torchrec_raw(days, tmp_path / "theirs")
    assert (report.rows, report.rejected, report.table_sizes) == (sum(COUNTS), 0, None)
    for name in NAMES:
        assert_same(load(ours, name), load(theirs, name))
    assert inspect(ours, verify=True).verify.ok
    for name, content in data_files(theirs).items():
        same = 128 if "dense" in name else None
        assert (ours / name).read_bytes()[:same] == content[:same]


@MEMORIES
@pytest.mark.parametrize("min_count", [0, 3])
def test_contiguous_ids_are_torchrecs(days, tmp_path, memory, min_count):
    report = convert_criteo(days, tmp_path / "ours", min_count=min_count, memory=memory)
    theirs = torchrec_contiguous(days, tmp_path / "theirs", min_count)
    for name in NAMES:
        assert_same(ours := load(tmp_path / "ours", name), load(theirs, name))
        assert ours.sparse.dtype == np.int32
    highest = np.vstack([load(theirs, name).sparse for name in NAMES]).max(axis=0)
    assert report.table_sizes == (highest + 1).tolist()


@MEMORIES
@pytest.mark.parametrize("seed", [0, 2**32 - 1])
def test_the_shuffle_is_torchrecs(days, contiguous, tmp_path, memory, seed):
    convert_criteo(days, tmp_path / "ours", shuffle=True, seed=seed, memory=memory)
    theirs = torchrec_shuffled(contiguous, COUNTS, tmp_path / "theirs", seed)
    for name in NAMES:
        assert_same(load(tmp_path / "ours", name), load(theirs, name))


def test_the_tiny_cap_does_spill(days, tmp_path, monkeypatch):
    sizes, reads, read_into = [], [], storage.read_into
    monkeypatch.setattr(
        "dprep.preprocess.criteo.vocabulary.HashTable", lambda n: sizes.append(n) or HashTable(n)
    )
    monkeypatch.setattr(storage, "read_into", lambda *a: reads.append(a[:2]) or read_into(*a))
    multi = {"table_sizes": TABLE_SIZES, "multi_hot_sizes": MULTI_HOT_SIZES}
    convert_criteo(days, tmp_path, shuffle=True, memory=TINY, **multi)
    run_rows = json.loads((tmp_path / ".dprep/receipts/scatter-part-00000.json").read_text())
    assert len(sizes) > 3 * 26
    assert any(start for path, start in reads if "/scratch/table-" in path)
    assert run_rows["result"] < COUNTS[0] // 2


def test_a_lone_labelled_day_is_shuffled_whole_and_keeps_its_large_ids(tmp_path):
    rows = click_rows(20_000)
    test = write(tmp_path / "test.txt", text_of(row[1:] for row in rows[:30]))
    inputs = [test, write(tmp_path / "train.txt", text_of(rows))]
    convert_criteo(inputs, tmp_path / "plain", ids="raw")
    convert_criteo(inputs, tmp_path / "mixed", ids="raw", shuffle=True, seed=7)
    order, plain = (
        np.random.RandomState(7).permutation(len(rows)),
        load(tmp_path / "plain", "train"),
    )
    assert (plain.sparse.astype(np.float32) != plain.sparse).any()
    assert_same(load(tmp_path / "mixed", "train"), Arrays(*(array[order] for array in plain)))
    theirs = torchrec_raw([test], tmp_path / "theirs", "criteo_kaggle")
    assert_same(load(tmp_path / "mixed", "test"), load(theirs, "test"))


@pytest.fixture(scope="module")
def kaggle(tmp_path_factory):
    day = tmp_path_factory.mktemp("kaggle") / "day_0"
    shutil.copy(shared("criteo/kaggle_train.txt"), day)
    return torchrec_contiguous([day], day.parent / "theirs")


@pytest.mark.parametrize("name", ["kaggle_train.txt", "easydeep_sample.csv"])
def test_real_rows_are_torchrecs(kaggle, tmp_path, name):
    report = convert_criteo(shared(f"criteo/{name}"), tmp_path)
    assert report.dense_minimum == -2
    assert_same(load(tmp_path, name[:-4]), load(kaggle, "day_0"))


def test_real_days_are_torchrecs_through_every_stage_while_spilling(tmp_path):
    kaggle = shared("criteo/kaggle_train.txt").read_text().splitlines()
    floats = shared("criteo/deepctr_criteo_sample.csv").read_text().splitlines()[1:]
    # torchrec scales each file by its own minimum, so they all get a row with the lowest one.
    lowest = next(line for line in kaggle if "\t-2\t" in line)
    clean = [kaggle[:1000], [line.replace(".0,", ",").replace(",", "\t") for line in floats]]
    clean = [[*lines, lowest] for lines in (*clean, kaggle[-500:])]
    wild = [
        shared("criteo/pytorchfm_train.txt").read_text() + "\n" + lowest,
        shared("criteo/deepctr_criteo_sample.csv").read_text() + lowest.replace("\t", ","),
        "\n".join(clean[2]),
    ]
    days = [write(tmp_path / f"clean/day_{n}", "\n".join(day)) for n, day in enumerate(clean)]
    numbered = torchrec_contiguous(days, tmp_path / "numbered", 2)
    theirs = torchrec_shuffled(numbered, list(map(len, clean)), tmp_path / "theirs")
    inputs = [write(tmp_path / f"wild/day_{n}", day) for n, day in enumerate(wild)]
    report = convert_criteo(inputs, tmp_path / "ours", min_count=2, shuffle=True, memory=TINY)
    assert report.padded == 498
    for day in days:
        assert_same(load(tmp_path / "ours", day.name), load(theirs, day.name))


def one_row(*integers):
    return text_of([["0", *map(str, integers), *[""] * (39 - len(integers))]])


@pytest.mark.parametrize(
    ("options", "days", "expected"),
    [
        ({}, [[0, 5], [7, 1]], [[3, 8], [10, 4]]),
        ({}, [[0, 5], [-3, 1]], [[5, 10], [2, 6]]),
        ({}, [[2**31 - 1, -(2**31)]], [[2**32 + 1, 2]]),
        ({"dense": "log1p"}, [[0, 5], [-3, 1]], [[1, 6], [1, 2]]),
    ],
)
def test_all_days_share_one_dense_scale(tmp_path, options, days, expected):
    inputs = [write(tmp_path / f"day_{n}", one_row(*day)) for n, day in enumerate(days)]
    convert_criteo(inputs, tmp_path / "out", ids="raw", **options)
    found = np.vstack([load(tmp_path / "out", day.name).dense[:, :2] for day in inputs])
    np.testing.assert_array_max_ulp(found, np.log(expected).astype(np.float32), 1)


def test_raw_values_and_fuxictrs_buckets(tmp_path):
    """A bucket's edge is never so near an integer that another CPU's logarithm could move it."""
    edges = np.exp(np.sqrt(np.arange(2, 462)))
    values = [-3, 0, 1, 2, 2**31 - 1, *np.floor(edges).astype(int), *np.ceil(edges).astype(int)]
    day = write(tmp_path / "day", "".join(one_row(value, "") for value in values))
    squares = [math.log(x) ** 2 if x > 2 else x for x in values]
    assert min(abs(s - round(s)) for s, x in zip(squares, values, strict=True) if x > 2) > 1e-12
    for name, expected in ("raw", np.float32(values)), ("log-square", map(math.floor, squares)):
        convert_criteo(day, tmp_path / name, dense=name)
        assert load(tmp_path / name, "day").dense[:, :2].tolist() == [[x, 0] for x in expected]


def test_the_logarithm_has_fixed_bits_within_one_ulp_of_numpys():
    values = np.concatenate([np.arange(1, 1 << 21), np.geomspace(1 << 21, 2**32 + 1, 1 << 20)])
    ours = values.astype(np.float32)
    dense.log_in_place(ours)
    np.testing.assert_array_max_ulp(ours, np.log(values.astype(np.float32)), 1)
    assert ours[[0, 6]].view(np.uint32).tolist() == [0, 0x3FF91396]  # rounding gives ...95


def test_a_cpu_without_fused_multiply_add_gives_the_same_bits(tmp_path):
    program = """
import sys, numpy
from dprep.preprocess.criteo.dense import log_in_place
log_in_place(values := numpy.arange(1, 100_000, dtype="f4"))
sys.stdout.buffer.write(values)
"""
    plain_cpu = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    theirs = subprocess.check_output([sys.executable, "-c", program], env=plain_cpu)
    dense.log_in_place(ours := np.arange(1, 100_000, dtype=np.float32))
    assert ours.tobytes() == theirs


@MEMORIES
def test_a_saved_vocabulary_and_scale_apply_to_new_files(days, tmp_path, memory):
    first = convert_criteo(days[0], old := tmp_path / "old")
    rows = click_rows(700, seed=9, lowest=-5)
    new = write(tmp_path / "new", text_of(rows))
    report = convert_criteo(new, tmp_path / "out", vocab_from=old, memory=memory)
    raw = load(torchrec_raw([days[0], new], tmp_path / "raw"), "day_0").sparse
    pairs = zip(raw.T, load(old, "day_0").sparse.T, strict=True)
    known = [dict(zip(hashes, ids, strict=True)) for hashes, ids in pairs]
    expected = [list(map(dict.get, known, r, [1] * 26)) for r in load(tmp_path / "raw", "new")[1]]
    ours = load(tmp_path / "out", "new")
    assert ours.sparse.tolist() == expected
    assert (report.unseen, report.clamped) == (np.sum(ours.sparse == 1), 1)
    assert (report.table_sizes, report.dense_minimum) == (first.table_sizes, -1)
    assert ours.dense[0, 1] == np.float32(np.log(2))
    assert data_files(tmp_path / "out/vocabulary") == data_files(old / "vocabulary")


def test_a_vocabulary_that_kept_nothing_makes_every_id_rare(days, tmp_path):
    convert_criteo(days[1], tmp_path / "old", min_count=2)
    report = convert_criteo(days[3], tmp_path / "new", vocab_from=tmp_path / "old")
    assert report.table_sizes == [2] * 26
    assert (load(tmp_path / "new", "day_3").sparse == 1).all()


def test_a_saved_vocabulary_is_not_misused(days, tmp_path):
    convert_criteo(days[1], old := tmp_path / "old")
    with pytest.raises(UsageError, match="--dense log1p contradicts"):
        convert_criteo(days[1], tmp_path / "new", vocab_from=old, dense="log1p")
    with pytest.raises(UsageError, match="names the output itself"):
        convert_criteo(days[1], old, vocab_from=old, overwrite=True)
    np.save(old / "vocabulary/cat_0.npy", np.array([5], np.uint32))
    with pytest.raises(DamagedError, match=r"cat_0\.npy does not have the checksum"):
        convert_criteo(days[1], tmp_path / "new", vocab_from=old)


def whole_tables(distribution):
    """Each table in one draw, the way that dlrm holds them."""
    state = np.random.RandomState(0)
    for size, width in zip(TABLE_SIZES, MULTI_HOT_SIZES, strict=True):
        if distribution == "uniform":
            draws = state.randint(0, size, (size, width - 1))
        else:
            draws = state.pareto(0.25, (size, width - 1))
            draws = np.where(draws >= 2**31, -(2**31), draws).astype(np.int64) % size
        yield np.hstack([np.arange(size)[:, None], draws]).astype(np.int32)


@MEMORIES
@pytest.mark.parametrize(("distribution", "ids"), [("uniform", "contiguous"), ("pareto", "raw")])
def test_multi_hot_ids_are_dlrms(days, tmp_path, monkeypatch, memory, distribution, ids):
    monkeypatch.setattr(multi_hot, "BLOCK_VALUES", 1000)
    monkeypatch.setattr(multi_hot, "BLOCK_ROWS", 700)
    convert_criteo(
        days[2:],
        tmp_path,
        ids=ids,
        shuffle=True,
        table_sizes=TABLE_SIZES,
        multi_hot_sizes=MULTI_HOT_SIZES,
        multi_hot_distribution=distribution,
        memory=memory,
    )
    tables = list(whole_tables(distribution))
    assert distribution == "pareto" or tables[0][:2].tolist() == [[0, 684, 559], [1, 629, 192]]
    for name in NAMES[2:]:
        path, sparse = tmp_path / f"{name}_sparse_multi_hot.npz", load(tmp_path, name).sparse
        with np.load(path) as members, zipfile.ZipFile(path) as archive:
            assert {info.compress_type for info in archive.infolist()} == {zipfile.ZIP_STORED}
            for feature, table in enumerate(tables):
                expected = table[sparse[:, feature] % len(table)]
                np.testing.assert_array_equal(members[str(feature)], expected, strict=True)


def test_the_mlperf_preset_sets_everything_and_flags_override_it(days, tmp_path):
    report = convert_criteo(days, tmp_path, preset="mlperf", dry_run=True)
    assert (report.ids, report.dense) == ("contiguous", "log")
    assert [day.shuffled for day in report.days] == [True, True, True, False]
    assert (sum(report.table_sizes), sum(report.multi_hot.sizes)) == (204_184_588, 214)
    convert_criteo(days[3], tmp_path, preset="mlperf", table_sizes=TABLE_SIZES)
    assert np.load(tmp_path / "day_3_sparse_multi_hot.npz")["20"].shape == (401, 100)


def test_parquet_folders_and_archives_become_days(contiguous, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "PART_BYTES", 100_000)
    names = ["label", *(f"integer_feature_{n}" for n in range(1, 14))]
    names += [f"categorical_feature_{n}" for n in range(1, 27)]
    for day, count in enumerate(COUNTS[:3]):
        columns = zip(*click_rows(count, day), strict=True)
        strings = [pa.array([field or None for field in c], pa.string()) for c in columns]
        table = pa.table([c.cast(pa.int32()) for c in strings[:14]] + strings[14:], names)
        (folder := tmp_path / f"hub/data/day=2015-02-{15 + day}").mkdir(parents=True)
        for part, rows in ((2, table[:1000]), (10, table[1000:])):
            pq.write_table(rows, folder / f"part-{part}.snappy.parquet", row_group_size=300)
    write(tmp_path / "hub/README.md", "# Click logs")
    last = write(tmp_path / "day_3.tsv.gz", gzip.compress(text_of(click_rows(401, 3)).encode()))
    report = convert_criteo([tmp_path / "hub", last], tmp_path / "out")
    assert [(day.name, day.rows) for day in report.days] == list(zip(NAMES, COUNTS, strict=True))
    for name in NAMES:
        assert_same(load(tmp_path / "out", name), load(contiguous, name))


def test_a_shells_order_does_not_make_day_9_the_last(days, tmp_path):
    paths = [shutil.copy(days[1], tmp_path / f"day_{n}") for n in (1, 10, 9)]
    report = convert_criteo(paths, tmp_path / "out", dry_run=True)
    assert [day.name for day in report.days] == ["day_1", "day_9", "day_10"]
    assert "natural order" in report.warnings[0]
    report = convert_criteo(paths[::-1], tmp_path / "out", dry_run=True)
    assert report.warnings == ["the days are taken in the order given, so day_1 is the last"]


def test_inputs_of_one_name_are_refused(days, tmp_path):
    with pytest.raises(InputError, match=r"would both be written as day_1_dense\.npy"):
        convert_criteo([days[1], shutil.copy(days[1], tmp_path / "day_1.txt")], tmp_path / "out")


@settings(max_examples=100)
@given(st.lists(st.lists(st.integers(0, 40) | st.integers(0, 2**32 - 1))), st.integers(1, 30))
def test_the_hash_table_numbers_the_first_hashes_as_a_dict_would(blocks, capacity):
    table, numbers = HashTable(capacity), {}
    for block in blocks:
        for key in block:
            if len(numbers) < capacity:
                numbers.setdefault(key, len(numbers))
        found = table.add(np.array(block, np.uint32))
        assert found.tolist() == [numbers.get(key, ABSENT) for key in block]
    assert table.hashes.tolist() == list(numbers)


def test_the_hash_table_grows_in_the_middle_of_a_block():
    hashes = np.random.default_rng(0).permutation(1 << 18).astype(np.uint32) * 16_001
    table, expected = HashTable(200_000), [*range(200_000), *[ABSENT] * (len(hashes) - 200_000)]
    assert table.add(np.tile(hashes, 2)).tolist() == 2 * expected == 2 * table.find(hashes).tolist()


@given(st.integers(1, 2**32), st.integers(1, 2**40), st.integers(1, 64))
def test_buckets_cover_any_number_of_rows_and_windows_are_whole_buckets(rows, memory, threads):
    buckets = Buckets(rows)
    assert (buckets.count - 1) << buckets.bits < rows <= buckets.count << buckets.bits
    assert buckets.count <= 1 << 16
    window = buckets.rows_at_once(memory, threads)
    assert window > 0 == window % (1 << buckets.bits)
