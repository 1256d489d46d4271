"""The loader against torchrec's own, for every rank."""

import pickle
import subprocess
import sys
import warnings
from argparse import Namespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from dprep.formats.errors import DprepError
from dprep.loaders.criteo import CriteoBatches, get_dataloader, tensors
from dprep.preprocess import convert_criteo, inspect
from tests.criteo_support import (
    MULTI_HOT_SIZES,
    PARTS,
    TABLE_SIZES,
    click_rows,
    load,
    text_of,
    torchrec_criteo,
    torchrec_raw,
    write_days,
)
from tests.support import shared, write

pytestmark = pytest.mark.filterwarnings("ignore:.*(make no batch|one batch more|not writable)")

COUNTS = [37, 1, 23, 31]
STAGE_DAYS = {"train": ["day_0", "day_1", "day_2"], "val": ["day_3"], "test": ["day_3"]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("criteo")
    days = write_days(root, COUNTS)
    test = write(root / "test.txt", text_of(row[1:] for row in click_rows(9)))
    convert_criteo([*days, test], root / "contiguous")
    convert_criteo(days, root / "raw", ids="raw")
    convert_criteo(days, root / "multi", table_sizes=TABLE_SIZES, multi_hot_sizes=MULTI_HOT_SIZES)
    torchrec_raw(days, root / "torchrec")
    return root


def their_batches(folder, names, stage, batch_size, rank=0, world_size=1, **options):
    paths = ([str(folder / f"{name}_{part}.npy") for name in names] for part in PARTS)
    pipe = torchrec_criteo().InMemoryBinaryCriteoIterDataPipe
    return pipe(stage, *paths, batch_size, rank, world_size, **options)


def contents(batches):
    def spelt(batch):
        sparse = batch.sparse_features
        arrays = batch.dense_features, batch.labels, sparse.values(), sparse.lengths()
        return (
            type(batch),
            [(array.dtype, array.tolist()) for array in (*arrays, sparse.offsets())],
            [sparse.keys(), sparse.stride(), sparse.length_per_key(), sparse.offset_per_key()],
        )

    return [spelt(batch) for batch in batches]


def arguments(**given):
    paths = {"in_memory_binary_criteo_path": None, "synthetic_multi_hot_criteo_path": None}
    return Namespace(**paths | {"batch_size": 8} | given)


@given(
    ids=st.sampled_from(["contiguous", "raw", "torchrec"]),
    stage=st.sampled_from(list(STAGE_DAYS)),
    batch_size=st.integers(1, 20),
    test_batch_size=st.none() | st.integers(1, 9),
    world_size=st.integers(1, 5),
    flags=st.tuples(*[st.booleans()] * 4),
    seed=st.integers(0, 99),
    num_embeddings=st.none() | st.just(17),
)
def test_get_dataloader_gives_each_rank_torchrecs_batches(
    folders, ids, stage, batch_size, test_batch_size, world_size, flags, seed, num_embeddings
):
    drop_last, *flags = flags
    shared_flags = dict(
        zip(["shuffle_batches", "shuffle_training_set", "mmap_mode"], flags, strict=True)
    )
    args = arguments(
        in_memory_binary_criteo_path=str(folders / ids),
        batch_size=batch_size,
        test_batch_size=test_batch_size,
        drop_last_training_batch=drop_last,
        seed=seed,
        num_embeddings=num_embeddings,
        num_embeddings_per_feature=TABLE_SIZES,
        **shared_flags,
    )
    for rank in range(world_size):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributed, "is_initialized", lambda: True)
            patch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
            patch.setattr(torch.distributed, "get_world_size", lambda: world_size)
            ours = get_dataloader(args, "gloo", stage.upper())
        theirs = their_batches(
            folders / ids,
            STAGE_DAYS[stage],
            stage,
            batch_size if stage == "train" else test_batch_size or batch_size,
            rank,
            world_size,
            drop_last=drop_last and stage == "train",
            shuffle_training_set_random_seed=seed,
            hashes=[num_embeddings] * 26 if num_embeddings else TABLE_SIZES,
            **shared_flags,
        )
        assert len(ours) == len(theirs)
        for _epoch in range(2):
            assert contents(ours) == contents(theirs)


@pytest.mark.parametrize(("batch_size", "world_size"), [(2, 2), (10, 3), (61, 1), (70, 2), (1, 62)])
def test_the_plain_interface_deals_remainders_as_torchrec_does(folders, batch_size, world_size):
    for rank in range(world_size):
        place = "train", batch_size, rank, world_size
        theirs = their_batches(folders / "contiguous", STAGE_DAYS["train"], *place)
        assert contents(CriteoBatches(folders / "contiguous", *place)) == contents(theirs)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [7, 10, 31])
def test_shuffled_shares_that_end_apart_get_a_warning(folders, batch_size, drop_last):
    flags = {"shuffle_training_set": True, "drop_last": drop_last}
    with warnings.catch_warnings(record=True, action="always") as seen:
        ranks = [CriteoBatches(folders / "raw", "train", batch_size, n, 2, **flags) for n in (0, 1)]
    uneven = (batch_size, drop_last) in [(10, False), (31, True)]
    assert len(ranks[0]) - len(ranks[1]) == uneven
    assert sum("one batch more" in str(each.message) for each in seen) == 2 * uneven


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_first_pass_resumes_at_any_batch(folders, shuffled):
    def batches(start):
        flags = {"shuffle_batches": shuffled, "shuffle_training_set": shuffled}
        return CriteoBatches(folders / "raw", "train", 7, 1, 2, start_batch=start, **flags)

    whole = batches(0)
    first, second = contents(whole), contents(whole)
    for start in range(len(first) + 1):
        resumed = batches(start)
        assert (contents(resumed), contents(resumed)) == (first[start:], second)


@pytest.mark.parametrize("shuffled", [False, True])
def test_multi_hot_batches_hold_the_archives_rows_feature_by_feature(folders, shuffled):
    folder, flags = folders / "multi", {"shuffle_training_set": shuffled, "seed": 3}
    args = arguments(synthetic_multi_hot_criteo_path=str(folder), **flags)
    archives = [np.load(folder / f"{day}_sparse_multi_hot.npz") for day in STAGE_DAYS["train"]]
    order = np.argsort(np.random.RandomState(3).permutation(61)) if shuffled else np.arange(61)
    batches = list(get_dataloader(args, "gloo", "train"))
    for feature, width in enumerate(MULTI_HOT_SIZES):
        ours = [batch.sparse_features[f"cat_{feature}"].to_dense() for batch in batches]
        expected = np.vstack([archive[str(feature)] for archive in archives])[order]
        assert expected.shape == (61, width)
        np.testing.assert_array_equal(np.vstack([*map(np.vstack, ours)]), expected, strict=True)
    assert batches[0].sparse_features.offsets().dtype == torch.int64
    for ours, one_hot in zip(batches, CriteoBatches(folder, "train", 8, **flags), strict=True):
        assert torch.equal(ours.dense_features, one_hot.dense_features)
        assert torch.equal(ours.labels, one_hot.labels)


def test_ids_are_folded_into_the_tables_that_the_conversion_was_given(folders):
    theirs = their_batches(folders / "multi", ["day_3"], "val", 8, hashes=TABLE_SIZES)
    assert contents(CriteoBatches(folders / "multi", "val", 8)) == contents(theirs)


def test_kaggle_is_trained_on_whole_and_evaluated_on_its_second_half(tmp_path):
    lines = shared("criteo/kaggle_train.txt").read_text().splitlines(keepends=True)[:1001]
    write(tmp_path / "in/train.txt", "".join(lines))
    write(tmp_path / "in/test.txt", "".join(line[2:] for line in lines[:50]))
    convert_criteo(tmp_path / "in", out := tmp_path / "out")
    args = arguments(in_memory_binary_criteo_path=out, dataset_name="criteo_kaggle", batch_size=64)
    theirs = contents(their_batches(out, ["train"], "train", 64))
    assert contents(get_dataloader(args, "gloo", "train")) == theirs
    theirs = contents(their_batches(out, ["train"], "test", 64))
    for stage in ("val", "test"):
        with pytest.warns(UserWarning, match="overlap the training rows"):
            loaders = get_dataloader(args, "gloo", stage), CriteoBatches(out, stage, 64)
        assert [*map(contents, loaders)] == [theirs, theirs]


@pytest.mark.parametrize(
    "sizes", [{}, {"num_embeddings": 9}, {"num_embeddings_per_feature": TABLE_SIZES}]
)
def test_random_batches_are_torchrecs(sizes):
    keys = torchrec_criteo().DEFAULT_CAT_NAMES
    from torchrec.datasets.random import RandomRecDataset

    args = arguments(test_batch_size=5, seed=4, limit_val_batches=12, **sizes)
    theirs = RandomRecDataset(
        keys,
        5,
        sizes.get("num_embeddings"),
        sizes.get("num_embeddings_per_feature"),
        ids_per_feature=1,
        num_dense=13,
        manual_seed=4,
        num_batches=12,
    )
    ours = get_dataloader(args, "gloo", "val")
    assert (len(ours), contents(ours)) == (12, contents(theirs))


@pytest.mark.parametrize("dataset", ["criteo_1tb", "criteo_1t", None])
def test_terabyte_is_known_by_each_of_dlrms_names_for_it(folders, dataset):
    args = arguments(in_memory_binary_criteo_path=folders / "raw", dataset_name=dataset)
    theirs = their_batches(folders / "raw", ["day_3"], "val", 8)
    assert contents(get_dataloader(args, "gloo", "val")) == contents(theirs)


def test_memory_is_pinned_for_nccl_unless_the_arguments_say():
    cases = [({}, "nccl"), ({}, "gloo"), ({"pin_memory": False}, "nccl")]
    pinned = [get_dataloader(arguments(**a), backend, "train").pin_memory for a, backend in cases]
    assert pinned == [True, False, False]


def test_without_torchrec_batches_are_plain_tensors(folders, monkeypatch):
    monkeypatch.setattr(tensors, "has_torchrec", lambda: False)
    [batch] = CriteoBatches(folders / "raw", "val", 16)
    dense, sparse, labels = (array[:16] for array in load(folders / "raw", "day_3"))
    assert [t.tolist() for t in batch] == [dense.tolist(), sparse.tolist(), labels[:, 0].tolist()]
    [batch] = CriteoBatches(folders / "multi", "val", 16, multi_hot=True)
    archive = np.load(folders / "multi/day_3_sparse_multi_hot.npz")
    assert batch.sparse_features.tolist() == np.hstack([*archive.values()])[:16].tolist()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_go_on_to_whole_new_passes(folders, monkeypatch):
    monkeypatch.setattr(tensors, "has_torchrec", lambda: False)

    def passes(workers):
        batches = CriteoBatches(folders / "raw", "train", 8, start_batch=5, shuffle_batches=True)
        loader = DataLoader(batches, batch_size=None, num_workers=workers)
        return [[batch.sparse_features.tolist() for batch in loader] for _ in range(3)]

    assert passes(2) == passes(0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("flag", ["shuffle_training_set", "shuffle_batches"])
def test_each_epoch_has_its_own_order_in_any_worker(folders, monkeypatch, flag):
    monkeypatch.setattr(tensors, "has_torchrec", lambda: False)

    def epochs(numbers, rank=0, start_batch=0, **workers):
        place = folders / "raw", "train", 4, rank, 2
        batches = CriteoBatches(*place, start_batch=start_batch, **{flag: True})
        loader = DataLoader(batches, batch_size=None, **workers)
        for number in numbers:
            if number is not None:
                batches.set_epoch(number)
            yield [row for batch in loader for row in batch.sparse_features.tolist()]

    zero, one, two, again = orders = [*epochs([0, 1, 2, 1])]
    assert zero != one != two != zero
    assert ([again], [zero]) == ([*epochs([1])], [*epochs([None])])
    assert again == one
    assert [*epochs([2, 1], start_batch=3)] == [two[12:], one]
    assert [*epochs([0, 1, 2, 1], num_workers=2, persistent_workers=True)] == orders
    assert [*epochs([2, 1], num_workers=1)] == [two, one]
    rows = np.vstack([load(folders / "raw", day).sparse for day in STAGE_DAYS["train"]])
    assert sorted(two + next(epochs([2], rank=1))) == sorted(rows.tolist())


def test_the_loader_tells_its_table_sizes(folders):
    def sizes(name, **options):
        return CriteoBatches(folders / name, "train", 8, **options).table_sizes

    assert sizes("contiguous") == inspect(folders / "contiguous").table_sizes
    assert sizes("multi") == sizes("multi", multi_hot=True) == TABLE_SIZES
    assert (sizes("raw"), sizes("torchrec"), sizes("raw", table_sizes=7)) == (None, None, [7] * 26)


def test_predict_is_the_unlabelled_days(folders):
    args = arguments(in_memory_binary_criteo_path=folders / "contiguous")
    theirs = their_batches(folders / "contiguous", ["test"], "train", 8)
    assert contents(get_dataloader(args, "gloo", "predict")) == contents(theirs)


def test_workers_share_the_batches_and_are_not_sent_the_files(folders, monkeypatch):
    monkeypatch.setattr(tensors, "has_torchrec", lambda: False)
    batches = CriteoBatches(folders / "raw", "train", 8)
    size = len(pickle.dumps(batches))
    expected = [batch.sparse_features.tolist() for batch in batches]
    assert len(pickle.dumps(batches)) == size
    loader = DataLoader(batches, batch_size=None, num_workers=2)
    assert [batch.sparse_features.tolist() for batch in loader] == expected


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        ("raw", {"stage": "valid"}, "expected one of train, val, test"),
        ("raw", {"rank": 1}, "rank=1"),
        ("raw", {"batch_size": 0}, "batch_size=0"),
        ("raw", {"start_batch": 9}, "expected 0 to 8"),
        ("raw", {"table_sizes": [5]}, "expected 26 table sizes"),
        ("raw", {"multi_hot": True}, "--multi-hot-sizes"),
        ("raw", {"days": ["train"]}, "has no day 'train'"),
        ("contiguous", {"days": ["test"]}, "unlabelled days belong to no stage"),
        ("raw", {"stage": "predict"}, "predict is those that have none"),
        ("nowhere", {}, "dprep criteo convert"),
    ],
)
def test_a_mistake_is_named(folders, folder, options, message):
    with pytest.raises(DprepError, match=message):
        CriteoBatches(folders / folder, **{"stage": "train", "batch_size": 8} | options)


def test_loading_needs_neither_numba_nor_torchrec(folders):
    program = """
import sys
sys.modules["torchrec"] = sys.modules["numba"] = None
from dprep.loaders.criteo import CriteoBatches
print(*next(iter(CriteoBatches(sys.argv[1], "train", 8))).sparse_features.shape)
"""
    command = [sys.executable, "-c", program, folders / "raw"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "8 26\n"
