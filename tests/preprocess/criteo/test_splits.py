"""Held-out rows stay held out, and new days keep the old ids."""

import json
from argparse import Namespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dprep.formats.criteo.catalog import Day
from dprep.formats.criteo.stages import stages_of
from dprep.formats.errors import DamagedError, InputError, OutputError, UsageError
from dprep.loaders.criteo import CriteoBatches, get_dataloader, tensors
from dprep.preprocess import convert_criteo, inspect
from dprep.preprocess.criteo import plan
from tests.criteo_support import HEADER, click_rows, load, text_of
from tests.support import write

ROWS = [[row[0], str(number), *row[2:]] for number, row in enumerate(click_rows(900))]
"""The first integer is the row's number, so that `--dense raw` shows where it went."""
HASHES = np.array([[int(field or "0", 16) for field in row[14:]] for row in ROWS])
BARS = {"train": range(600), "valid": range(600, 700), "test": range(700, 900)}


@pytest.fixture(autouse=True)
def plain_tensors(monkeypatch):
    monkeypatch.setattr(tensors, "has_torchrec", lambda: False)


def saved(folder, days, labelled=True):
    return [
        write(
            folder / name, text_of(row[not labelled :] for row in [HEADER, *ROWS[r.start : r.stop]])
        )
        for name, r in days.items()
    ]


def numbers(batches):
    return [int(n) for batch in batches for n in batch.dense_features[:, 0]]


def stage(folder, name, **options):
    return numbers(CriteoBatches(folder, name, 64, **options))


def expected_ids(fitted, min_count=1, known=None):
    """Of all rows, when the vocabulary comes from those numbered in `fitted`."""
    vocabularies = known or [{} for _ in HASHES.T]
    for ids, column in zip(vocabularies, HASHES.T.tolist(), strict=True):
        seen = [column[number] for number in sorted(fitted)]
        for value in dict.fromkeys(seen):
            if seen.count(value) >= min_count:
                ids.setdefault(value, 2 + len(ids))
    ids = [
        [v.get(value, 1) for v, value in zip(vocabularies, r, strict=True)] for r in HASHES.tolist()
    ]
    return np.array(ids), vocabularies


def assert_ids(folder, names, expected):
    for name in names:
        dense, sparse, _ = load(folder, name)
        np.testing.assert_array_equal(sparse, expected[dense[:, 0].astype(int)])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("test train valid", "test, train, val"),
        ("Train VALIDATION", "train, val"),
        ("?test train", "predict, train"),
        ("day_0 day_1 ?test", "train, val and test, predict"),
        ("day_0 day_1 val", "train, train, val"),
        ("eval train", "val and test, train"),
        ("criteo_test criteo_train", "test, train"),
        ("test-0-of-1 train-0-of-2 train-1-of-2", "test, train, train"),
        ("test_day_0 test_day_1", "train, val and test"),
        ("latest", "train"),
        ("test", "test"),
    ],
)
def test_names_decide_the_stages(names, expected):
    days = [Day(name.lstrip("?"), 1, name[0] != "?", False) for name in names.split()]
    assert ", ".join(stages_of(days)) == expected


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("fit_on", ["all", "train"])
def test_named_files_are_their_stages(tmp_path, shuffle, fit_on):
    saved(tmp_path / "in", {f"{name}.csv": rows for name, rows in BARS.items()})
    options = {"dense": "raw", "shuffle": shuffle, "fit_on": fit_on, "min_count": 2}
    report = convert_criteo(tmp_path / "in", out := tmp_path / "out", **options)
    assert report.stages == {"test": "test", "train": "train", "valid": "val"}
    order = np.random.RandomState(0).permutation(600) if shuffle else range(600)
    expected = {"train": list(order), "val": [*BARS["valid"]], "test": [*BARS["test"]]}
    for name, rows in expected.items():
        assert stage(out, name) == rows
        for dataset in ("criteo_kaggle", "criteo_1tb"):
            args = Namespace(in_memory_binary_criteo_path=out, batch_size=9, dataset_name=dataset)
            assert numbers(get_dataloader(args, "gloo", name)) == rows
    if fit_on == "train":
        assert_ids(out, BARS, expected_ids(BARS["train"], 2)[0])
    assert inspect(out, verify=True).verify.ok


def test_a_missing_stage_is_never_filled_from_training_rows(tmp_path):
    train, _, test = saved(tmp_path, BARS)
    convert_criteo([test, train], tmp_path / "two", dense="raw")
    with pytest.warns(UserWarning, match="val has the rows of test"):
        assert stage(tmp_path / "two", "val") == [*BARS["test"]]
    report = convert_criteo(test, tmp_path / "one", vocab_from=tmp_path / "two", shuffle=True)
    assert report.warnings == ["no input is for training, so --shuffle leaves every row in place"]
    assert stage(tmp_path / "one", "test") == [*BARS["test"]]
    with pytest.raises(InputError, match="none is for training"):
        stage(tmp_path / "one", "train")


@pytest.mark.parametrize(
    "names",
    [
        *("test/a train/b", "dev.csv train.csv test.csv", "testing training", "test_0 day_0"),
        *("testset.csv trainset.csv", "CriteoTest CriteoTrain", "criteo.test.csv train valid"),
        "test/day=1/a train/day=2/a",
    ],
)
def test_what_sounds_held_out_is_not_trained_on_in_silence(tmp_path, names):
    paths = saved(tmp_path / "eval", dict.fromkeys(names.split(), range(9)))
    [warning] = convert_criteo(paths, tmp_path / "out", dry_run=True).warnings
    assert warning == f"trained on, as only a file named valid or test is held out: {paths[0]}"


@pytest.mark.parametrize("options", [{"split": "8,1,1"}, {"format": "dlrm-bin"}])
def test_it_is_named_under_a_split_and_for_the_original_trainer_too(tmp_path, options):
    paths = saved(tmp_path, dict.fromkeys(["eval", "latest", "train"], range(9)))
    [warning] = convert_criteo(paths, tmp_path / "out", dry_run=True, **options).warnings
    assert warning.endswith(f"is held out: {paths[0]}")


def test_a_choice_of_days_never_trains_on_one_that_is_held_out_by_name(tmp_path):
    days = {"extra": range(20, 30), "criteo_train": range(20), "criteo_test": range(30, 40)}
    convert_criteo(saved(tmp_path, days), out := tmp_path / "out", dense="raw")
    assert stage(out, "train", days=["criteo_test", "extra"]) == [*days["extra"]]
    assert stage(out, "test", days=["criteo_test", "extra"]) == [*days["criteo_test"]]


@pytest.mark.filterwarnings("error")
def test_holding_out_a_day_that_was_converted_for_training_gets_a_warning(tmp_path):
    days = saved(tmp_path, {f"day_{n}": range(20 * n, 20 * n + 20) for n in range(4)})
    convert_criteo(days[:3], old := tmp_path / "old", dense="raw", shuffle=True, fit_on="train")
    assert stage(old, "test") == [*range(50, 60)]
    with pytest.warns(UserWarning, match="day_1 is held out.* shuffled with other days"):
        stage(old, "val", days=["day_0", "day_1"])
    convert_criteo(days[3], fitted := tmp_path / "fitted", extend_vocab=old, fit_on="train")
    with pytest.warns(UserWarning, match="day_3 is held out.* shaped the vocabulary"):
        stage([old, fitted], "test")
    convert_criteo(days[3], fixed := tmp_path / "fixed", vocab_from=old)
    assert stage([old, fixed], "test") == [*range(70, 80)]


def test_what_the_first_release_mixed_is_neither_finished_nor_loaded(tmp_path, monkeypatch):
    paths = sorted(saved(tmp_path, BARS))
    with monkeypatch.context() as patch:
        patch.setattr("dprep.formats.criteo.stages.STAGE_NAMES", {})
        convert_criteo(paths, out := tmp_path / "out", shuffle=True)
    assert json.loads((out / "manifest.json").read_text())["recipe"]["options"]["shuffle"] is True
    with pytest.raises(DamagedError, match="test and train were shuffled together"):
        stage(out, "train")
    assert [finding.rule for finding in inspect(out, verify=True).verify.details] == ["mixed-days"]
    with pytest.raises(OutputError, match=r'--shuffle was true, and is now \["train"\]'):
        convert_criteo(paths, out, shuffle=True)


@pytest.mark.slow
@settings(max_examples=8, deadline=None)
@given(
    rows=st.integers(700, 900),
    shares=st.tuples(st.integers(1, 9), st.integers(0, 2), st.integers(1, 2)),
    seed=st.none() | st.integers(0, 99),
    rate=st.sampled_from([0, 0.5]),
    min_count=st.integers(1, 3),
    memory=st.sampled_from(["8KB", "4GB"]),
)
def test_a_split_cuts_the_rows_and_fits_on_train(
    tmp_path_factory, rows, shares, seed, rate, min_count, memory
):
    root = tmp_path_factory.mktemp("split")
    first, second = saved(root, {"day_0": range(300), "day_1": range(300, rows)})
    inputs = [first, *saved(root, {"test.txt": range(20)}, labelled=False), second]
    options = {"shuffle": seed is not None, "seed": seed, "sub_sample": rate, "memory": memory}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "PART_BYTES", 100_000)
        report = convert_criteo(
            inputs, out := root / "out", split=shares, min_count=min_count, dense="raw", **options
        )
    state = np.random.RandomState(seed or 0)
    draws = state.random_sample(rows + 20) if rate else np.ones(rows)
    kept = np.array([n for n in range(rows) if ROWS[n][0] == "1" or draws[n] >= rate])
    order = kept if seed is None else kept[state.permutation(len(kept))]
    val, test = (len(kept) * share // sum(shares) for share in shares[1:])
    parts = np.split(order, [len(kept) - val - test, len(kept) - test])
    for name, part in zip(("train", "val", "test"), parts, strict=True):
        assert not len(part) or stage(out, name) == part.tolist()
    assert stage(out, "predict") == [*range(20)]
    assert report.dropped == rows - len(kept)
    assert_ids(out, report.stages, expected_ids(parts[0], min_count)[0])


def test_a_split_may_fit_on_all_or_keep_raw_ids_and_never_takes_test_files(tmp_path):
    day = saved(tmp_path, {"day": range(900)})
    convert_criteo(day, tmp_path / "all", split="80%,10%,10%", fit_on="all", dense="raw")
    assert_ids(tmp_path / "all", BARS, expected_ids(range(900))[0])
    options = {"ids": "raw", "dense": "raw", "shuffle": True, "max_ind_range": 77}
    report = convert_criteo(day, tmp_path / "raw", split="8:1:1", **options)
    assert_ids(tmp_path / "raw", BARS, HASHES % 77)
    assert ([day.rows for day in report.days], report.table_sizes) == ([720, 90, 90], [77] * 26)
    with pytest.raises(InputError, match="valid is held out by its name"):
        convert_criteo(saved(tmp_path, BARS), tmp_path / "out", split="8,1,1")
    with pytest.raises(InputError, match="valid would get none of the 900"):
        convert_criteo(day, tmp_path / "out", split="1000,1,1")


@pytest.mark.parametrize(("memory", "min_count"), [("4GB", 1), ("8KB", 1), ("8KB", 2)])
def test_new_days_keep_the_old_ids_and_load_with_the_old(tmp_path, memory, min_count):
    spans = {"1": range(300), "2": range(300, 500), "3": range(500, 800), "4": range(800, 900)}
    paths = saved(tmp_path, {f"day=2015-02-0{day}/part": rows for day, rows in spans.items()})
    folders = [tmp_path / name for name in "abc"]
    report = convert_criteo(paths[:2], folders[0], dense="raw")
    known = expected_ids(range(500))[1]
    for day in (2, 3):
        before, options = report.table_sizes, {"memory": memory, "min_count": min_count}
        report = convert_criteo(
            paths[day], folders[day - 1], extend_vocab=folders[day - 2], **options
        )
        assert_ids(
            folders[day - 1], [f"day_{day}"], expected_ids(spans[str(day + 1)], min_count, known)[0]
        )
        assert report.table_sizes == [2 + len(ids) for ids in known]
        assert report.new_ids == (np.array(report.table_sizes) - before).tolist()
    assert (stage(folders, "train"), stage(folders, "val")) == ([*range(800)], [*range(800, 850)])
    assert CriteoBatches(folders[::-1], "train", 8).table_sizes == report.table_sizes
    assert inspect(folders[2], verify=True).verify.ok


def test_stated_table_sizes_and_the_count_of_days_carry_over(tmp_path):
    days = saved(tmp_path, {"monday": range(9), "tuesday": range(9, 18), "day=3/a": range(18, 27)})
    convert_criteo(days[0], tmp_path / "a", table_sizes=5)
    convert_criteo(days[1], tmp_path / "b", extend_vocab=tmp_path / "a")
    report = convert_criteo(days[2], tmp_path / "c", extend_vocab=tmp_path / "b")
    assert (report.days[0].name, report.table_sizes) == ("day_2", [5] * 26)


def test_folders_whose_ids_or_scales_differ_are_not_loaded_together(tmp_path):
    days = saved(tmp_path, {f"day_{n}": range(100 * n, 100 * n + 100) for n in range(3)})
    convert_criteo(days[0], old := tmp_path / "old", max_ind_range=1000)
    convert_criteo(days[1], left := tmp_path / "left", extend_vocab=old)
    convert_criteo(days[2], right := tmp_path / "right", extend_vocab=old)
    convert_criteo(days[2], fixed := tmp_path / "fixed", vocab_from=left)
    assert len(CriteoBatches([old, left, fixed], "train", 1)) == 200
    assert max(CriteoBatches([old, right], "train", 1).table_sizes) <= 1002
    with pytest.raises(InputError, match="give the same ids to different values"):
        CriteoBatches([old, left, right], "train", 8)
    convert_criteo(days[0], other := tmp_path / "other", max_ind_range=1000, dense="log1p")
    with pytest.raises(InputError, match="dense scales"):
        CriteoBatches([old, other], "train", 8)
    with pytest.warns(UserWarning, match="several folders have a day day_0"):
        CriteoBatches([old, old], "train", 8)
    with pytest.raises(UsageError, match="--max-ind-range 5 contradicts --extend-vocab"):
        convert_criteo(days[1], tmp_path / "out", extend_vocab=old, max_ind_range=5)
