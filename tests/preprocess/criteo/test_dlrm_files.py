"""The original trainer's files, against digests of what its own code made from the same rows."""

import hashlib
import shlex
import shutil

import numpy as np
import pytest

from dprep.formats.errors import InputError
from dprep.loaders.criteo import CriteoBatches
from dprep.preprocess import convert_criteo, inspect
from dprep.preprocess.criteo import dlrm_order, plan
from tests.criteo_support import click_rows, text_of, write_days
from tests.support import write

pytestmark = pytest.mark.slow

WHOLE, DAY = "kaggleAdDisplayChallenge_processed.npz", "train_day_2_reordered.npz"
FLAGS = {
    "plain": {},
    "sampled": {"max_ind_range": 50, "sub_sample": 0.5, "seed": 123},
    "shuffled": {"shuffle": True, "seed": 123},
    "both": {"max_ind_range": 1000, "sub_sample": 0.25, "shuffle": True, "seed": 7},
}
# From facebookresearch/dlrm under NumPy 1.26.4: `numpy.random.seed`, then `data_utils.loadDataset`
# with and without `memory_map`, and `data_loader_terabyte.numpy_to_binary`. It randomizes "total"
# for a shuffle, and otherwise "none".
DIGESTS = {
    ("kaggle", "dlrm", "plain"): "cddc58baea6c2afc",
    ("kaggle", "dlrm", "sampled"): "040d3f258630571a",
    ("kaggle", "dlrm", "shuffled"): "ba21d9271b318c50",
    ("kaggle", "dlrm", "both"): "7fa65b9492908575",
    ("terabyte", "dlrm", "plain"): "8a8c6f799e62b44b",
    ("terabyte", "dlrm-bin", "plain"): "4ba0484d8a5c638b",
    ("terabyte", "dlrm", "both"): "6fbeff2029203a97",
    ("terabyte", "dlrm-bin", "both"): "3bac8edf46f40ac8",
}


def write_inputs(folder):
    kaggle = write(folder / "train.txt", text_of(click_rows(401, lowest=-3)))
    return {"kaggle": [kaggle], "terabyte": write_days(folder, [15 + n % 7 for n in range(24)])}


def digest(paths):
    """Of the names, types, shapes and values."""
    found = hashlib.sha256()
    for path in sorted(paths, key=lambda path: path.name):
        arrays = np.load(path) if path.suffix == ".npz" else {"": np.fromfile(path, np.uint8)}
        for key, array in arrays.items():
            found.update(f"{path.name} {key} {array.dtype} {array.shape}".encode())
            found.update(array.tobytes())
    return found.hexdigest()[:16]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def kaggle(inputs, tmp_path_factory):
    convert_criteo(inputs["kaggle"], folder := tmp_path_factory.mktemp("kaggle"), format="dlrm")
    return folder


@pytest.mark.parametrize(("data", "format", "flags"), DIGESTS)
def test_the_arrays_are_the_original_codes(inputs, tmp_path, monkeypatch, data, format, flags):
    monkeypatch.setattr(plan, "PART_BYTES", 40_000)  # so that Kaggle's parts and days overlap
    monkeypatch.setattr(dlrm_order, "_BLOCK", 11)
    memory = "8KB" if flags == "both" else "4GB"
    report = convert_criteo(inputs[data], tmp_path, format=format, memory=memory, **FLAGS[flags])
    assert (
        digest([*tmp_path.glob("*.npz"), *tmp_path.glob("*.bin")]) == DIGESTS[data, format, flags]
    )
    [counts] = tmp_path.glob("*_fea_count.npz")
    assert report.table_sizes == np.load(counts)["counts"].tolist()
    seen = inspect(tmp_path, verify=True)
    assert (seen.verify.ok, seen.format, seen.rows) == (True, format, report.rows)
    assert (seen.table_sizes, seen.trainer_flags) == (report.table_sizes, report.trainer_flags)


@pytest.mark.parametrize(
    ("data", "flags", "expected"),
    [
        ("kaggle", "--format dlrm", f"kaggle train.txt {WHOLE}"),
        ("kaggle", "--format dlrm --memory-map", f"kaggle train.txt {WHOLE} --memory-map"),
        (
            "terabyte",
            "--format dlrm-bin --max-ind-range 1k",
            "terabyte day terabyte_processed.npz "
            "--memory-map --mlperf-logging --mlperf-bin-loader --max-ind-range=1000",
        ),
    ],
)
def test_the_summary_ends_with_the_trainers_flags(inputs, tmp_path, dprep, data, flags, expected):
    out, (name, raw, processed, *rest) = tmp_path / "my data", expected.split()
    printed = dprep("criteo", "convert", *inputs[data], "-o", out, *flags.split()).out
    assert shlex.split(printed.splitlines()[-1]) == [
        "--data-generation=dataset",
        f"--data-set={name}",
        f"--raw-data-file={out / raw}",
        f"--processed-data-file={out / processed}",
        *rest,
    ]
    assert (out / processed).exists() == (not rest)


def test_what_the_trainer_cannot_use_is_left_out_or_refused(inputs, kaggle, tmp_path):
    unlabelled = write(tmp_path / "test.txt", text_of(row[1:] for row in click_rows(9, seed=5)))
    report = convert_criteo([unlabelled, *inputs["kaggle"]], tmp_path / "a", format="dlrm")
    assert report.warnings == [f"left out, as dlrm_s_pytorch.py needs labels: {unlabelled}"]
    assert digest((tmp_path / "a").glob("*.npz")) == digest(kaggle.glob("*.npz"))
    report = convert_criteo(inputs["terabyte"][:3], tmp_path / "b", format="dlrm", dry_run=True)
    assert "24 days, not 3" in report.warnings[0]
    labelled = write(tmp_path / "valid.txt", text_of(click_rows(9)))
    with pytest.raises(InputError, match="valid is held out by its name"):
        convert_criteo([labelled, *inputs["kaggle"]], tmp_path / "b", format="dlrm")
    with pytest.raises(InputError, match="day_5 would get none of the 5"):
        convert_criteo(write_days(tmp_path, [5]), tmp_path / "b", format="dlrm")
    with pytest.raises(InputError, match="not torchrec's arrays"):
        CriteoBatches(kaggle, "train", 8)


def resave(path, save=np.savez, **changes):
    arrays = dict(np.load(path))
    save(path, **arrays | {key: change(arrays[key]) for key, change in changes.items()})


def poke(value):
    def change(array):
        array[(7, 0)[: array.ndim]] = value
        return array

    return change


@pytest.fixture
def theirs(kaggle, tmp_path):
    """As the original code saves them: compressed, and the whole file's ids column by column."""
    for path in kaggle.glob("*.npz"):
        order = {"X_cat": np.asfortranarray} if path.name == WHOLE else {}
        resave(shutil.copy(path, tmp_path), np.savez_compressed, **order)
    return tmp_path


def test_inspect_describes_ours_and_theirs_alike(kaggle, theirs, monkeypatch):
    monkeypatch.setattr("dprep.preprocess.inspecting.criteo.describe.BLOCK_ROWS", 30)
    arrays = np.load(kaggle / WHOLE)
    for path in (kaggle, theirs, kaggle / WHOLE, theirs / WHOLE):
        report = inspect(path, verify=True)
        assert (report.verify.ok, report.rows, report.click_rate) == (True, 401, arrays["y"].mean())
        assert [c.max for c in report.dense_columns] == arrays["X_int"].max(axis=0).tolist()
        assert [c.max + 1 for c in report.sparse_columns] == arrays["counts"].tolist()
        assert [c.distinct for c in report.sparse_columns] == arrays["counts"].tolist()


@pytest.mark.parametrize(
    ("name", "changes", "finding"),
    [
        (DAY, {"X_cat": poke(4)}, "ids outside their column's range: 1"),
        (DAY, {"X_cat": poke(0.5)}, "ids outside their column's range: 1"),
        (WHOLE, {"X_cat": poke(np.nan)}, "The first is nan, at [7, 0]"),
        (WHOLE, {"X_int": poke(-1)}, "integers below 0"),
        (DAY, {"y": poke(0.5)}, "labels other than 0 and 1"),
        (DAY, {"X_int": lambda a: a[1:]}, "expected X_int of shape (57, 13)"),
        (DAY, {"y": lambda a: a.astype(object)}, "never loads"),
        (WHOLE, {"counts": poke(10**6)}, "its counts are not those of"),
        ("train_day_count.npz", {"total_per_file": np.flip}, "makes the trainer expect"),
    ],
)
def test_verify_names_the_damage(theirs, name, changes, finding):
    resave(theirs / name, np.savez_compressed, **changes)
    findings = inspect(theirs, verify=True).verify.findings
    assert any(name in each and finding in each for each in findings), findings


@pytest.mark.parametrize("format", ["dlrm", "dlrm-bin"])
def test_verify_notices_any_file_that_is_flipped_cut_or_lost(inputs, tmp_path, format):
    convert_criteo(inputs["terabyte"][:2], tmp_path, format=format)
    for path in [*tmp_path.glob("*.npz"), *tmp_path.glob("*.bin")]:
        data = path.read_bytes()
        middle = len(data) // 2
        for damaged in (data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :], data[:-3]):
            path.write_bytes(damaged)
            assert path.name in "".join(inspect(tmp_path, verify=True).verify.findings)
        path.unlink()
        assert path.name in "".join(inspect(tmp_path, verify=True).verify.findings)
        path.write_bytes(data)
