import shutil

import numpy as np
import pytest

from dprep.formats.criteo.folder import open_folder
from dprep.preprocess import convert_criteo, inspect
from dprep.preprocess.inspecting.criteo import describe
from tests.criteo_support import (
    MULTI_HOT_SIZES,
    TABLE_SIZES,
    click_rows,
    load,
    text_of,
    torchrec_raw,
    write_days,
)
from tests.support import write

NAMES = "day_0", "day_1", "test"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("criteo")
    test = write(root / "test.txt", text_of(row[1:] for row in click_rows(20)))
    multi = {"table_sizes": TABLE_SIZES, "multi_hot_sizes": MULTI_HOT_SIZES}
    convert_criteo([*write_days(root, [200, 80]), test], root / "out", min_count=2, **multi)
    return root / "out"


def test_rows_clicks_and_columns_are_those_of_the_arrays(converted, dprep):
    report = dprep("inspect", converted, "--verify", "--json").json
    dense, sparse, labels = map(np.vstack, zip(*(load(converted, n) for n in NAMES), strict=True))
    assert (report["kind"], report["rows"], report["verify"]["ok"]) == ("criteo", 300, True)
    assert report["click_rate"] == labels[:280].mean()
    assert [day["clicks"] for day in report["days"]][1:] == [labels[200:280].sum(), None]
    for key in ("min", "mean", "max", "std"):
        expected = getattr(dense.astype(np.float64), key)(axis=0)
        assert [column[key] for column in report["dense_columns"]] == pytest.approx(expected)
    found = [(c["min"], c["max"], c["distinct"], c["rare_share"]) for c in report["sparse_columns"]]
    assert found == [(c.min(), c.max(), len({*c} - {1}), np.mean(c == 1)) for c in sparse.T]
    assert f"click rate  {labels[:280].mean():.2%}" in dprep("inspect", converted).out


def test_a_large_folder_is_sampled_unless_it_is_verified(converted, monkeypatch):
    monkeypatch.setattr(describe, "SAMPLE_ROWS", 100)
    monkeypatch.setattr(describe, "BLOCK_ROWS", 10)
    sampled, whole = inspect(converted), inspect(converted, verify=True)
    assert (sampled.rows_examined, whole.rows_examined) == (110, 300)
    assert sampled.days == whole.days


def test_torchrecs_own_files_are_inspected(tmp_path):
    report = inspect(torchrec_raw(write_days(tmp_path, [30, 9]), tmp_path / "out"), verify=True)
    assert (report.rows, report.ids, report.verify.ok) == (39, None, True)


def poke(value):
    def damage(path):
        np.load(path, mmap_mode="r+")[7, 0] = value

    return damage


def poke_multi_hot(path):
    layout = open_folder(path.parent).days[1].multi_hot()[1].layout
    np.memmap(path, np.int32, "r+", layout.offset, layout.shape)[7, 1] = TABLE_SIZES[1]


def resave(change):
    return lambda path: np.save(path, change(np.load(path)))


@pytest.mark.parametrize(
    ("name", "damage", "finding"),
    [
        ("day_1_dense.npy", poke(np.nan), "not finite: 1. The first is nan, at [7, 0]"),
        ("day_1_dense.npy", poke(1.5), "its checksum is"),
        ("day_1_sparse.npy", poke(0), "ids outside their column's range: 1"),
        ("day_1_sparse.npy", poke(6), "ids outside their column's range: 1"),
        ("day_1_labels.npy", poke(2), "labels other than 0 and 1"),
        ("test_labels.npy", poke(1), "labels in an unlabelled day"),
        ("day_1_labels.npy", resave(np.ravel), "shape (80, 1), found int32 (80,)"),
        ("day_1_sparse.npy", resave(lambda a: a[1:]), "shape (80, 26), found int32 (79, 26)"),
        ("day_1_sparse.npy", resave(lambda a: a.astype(object)), "expected plain numbers"),
        ("day_1_dense.npy", lambda path: write(path, path.read_bytes()[:-4]), "its size is"),
        ("day_1_dense.npy", lambda path: path.unlink(), "is missing"),
        ("day_1_sparse_multi_hot.npz", poke_multi_hot, "ids outside the table of cat_1"),
        ("day_1_sparse_multi_hot.npz", lambda path: write(path, "PK"), "is not an archive"),
        ("vocabulary/cat_3.npy", resave(lambda a: a[::-1]), "its checksum is"),
    ],
)
def test_verify_names_the_damage(converted, tmp_path, dprep, name, damage, finding):
    folder = shutil.copytree(converted, tmp_path / "copy")
    damage(folder / name)
    ran = dprep("inspect", folder, "--verify")
    assert ran.code == 1
    assert any(name in line and finding in line for line in ran.err.splitlines()), ran.err
