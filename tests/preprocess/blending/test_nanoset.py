"""Nanoset's order, against vectors recorded from nanotron, and what every order's index gives."""

from pathlib import Path

import numpy as np
import pytest

from dprep.formats.errors import ConfigError
from dprep.loaders import BlendDataset
from dprep.preprocess import build_blend, inspect, plan_blend
from tests.support import (
    blend_config,
    megatron_formats,
    nanotron_2024,
    numbered_source,
    recorded_nanoset_config,
)
from tests.token_support import datatrove_shard, dolma_shard, fengshen_shard

ORDERS = nanotron_2024()["orders"]
MEGATRON = {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 1000}
EVERY_ORDER = pytest.mark.parametrize("order", [{}, {"order": "nanoset"}, {"megatron": MEGATRON}])


@pytest.mark.parametrize("name", ORDERS)
def test_the_samples_and_their_order_are_nanosets(tmp_path, name):
    recorded = ORDERS[name]
    report = build_blend(config := recorded_nanoset_config(tmp_path, recorded))
    index = BlendDataset(config).index
    windows, streams = index.read(range(len(index)))
    assert streams == recorded["dataset_index"]
    assert windows.tolist() == [list(range(t, t + 5)) for t in recorded["first_tokens"]]
    numbers = np.load(Path(report.path, "train-dataset_sample_index.npy"))
    assert np.resize(numbers, len(index)).tolist() == recorded["dataset_sample_index"]
    assert [use.samples for use in report.splits["train"].sources] == np.bincount(streams).tolist()
    assert inspect(config, verify=True).verify.ok


@pytest.mark.parametrize("format", ["nanotron", "fengshen", "npy"])
def test_the_other_formats_give_the_same(tmp_path, format):
    config = recorded_nanoset_config(tmp_path, recorded := ORDERS["no weights"])
    for index in list(tmp_path.glob("*/*.idx")):
        shard = megatron_formats().IndexedDataset(str(index.with_suffix("")))
        documents = [shard[number].tolist() for number in range(len(shard))]
        index.unlink(), index.with_suffix(".bin").unlink()
        if format == "nanotron":
            datatrove_shard(index.with_suffix(".ds"), documents)
        elif format == "npy":
            dolma_shard(index.with_suffix(""), documents)
        else:
            fengshen_shard(index.with_suffix(""), input_ids=documents)
    index = BlendDataset(build_blend(config).path).index
    assert index.read(range(len(index)))[0][:, 0].tolist() == recorded["first_tokens"]


def test_a_plan_warns_of_samples_that_are_never_reached(dprep, tmp_path):
    ran = dprep("blend", "plan", recorded_nanoset_config(tmp_path, ORDERS["two sources"]))
    [warning] = ran.err.splitlines()
    assert "never reaches 3 of the 8 train samples of source b" in warning
    assert not plan_blend(
        blend_config(tmp_path, samples=9, order="nanoset", sources={"b": "b"})
    ).warnings


def test_what_changes_nanosets_order_changes_the_key(tmp_path):
    whole, decimal = (
        recorded_nanoset_config(tmp_path / name, ORDERS[f"{name} weights"])
        for name in ("whole", "decimal")
    )
    keys = {plan_blend(whole).key, plan_blend(decimal).key}
    for path in tmp_path.glob("whole/a/part?.*"):
        path.rename(path.with_name(path.name.replace("part", "part0")))
    assert len({*keys, plan_blend(whole).key}) == 3


@pytest.fixture
def config(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 30, (2, 200)).tolist()
    numbered_source(tmp_path / "a", lengths[0], shards=3)
    numbered_source(tmp_path / "b", lengths[1], first=200)
    sources = {"a": {"path": "a", "weight": 2}, "b": {"path": "b", "weight": 1}}
    return lambda **settings: blend_config(
        tmp_path, **{"global_batch_size": 4, "steps": 200, "sources": sources} | settings
    )


def test_windows_stay_inside_their_split(config):
    build_blend(path := config(order="nanoset", split="3,1"))
    train, valid = (BlendDataset(path, split) for split in ("train", "valid"))
    assert (train.index.read(range(len(train)))[0] // 1000 % 200).max() == 149
    assert (valid.index.read(range(len(valid)))[0] // 1000 % 200).min() == 150


@EVERY_ORDER
@pytest.mark.parametrize("mmap", [True, False])
def test_positions_restart_at_each_window_and_each_document(config, order, mmap):
    build_blend(path := config(**order))
    index = BlendDataset(path, mmap=mmap).index
    tokens, streams, positions = index.read_with_positions(samples := range(len(index)))
    assert (tokens.tolist(), streams) == (index.read(samples)[0].tolist(), index.read(samples)[1])
    assert (positions == np.minimum(tokens % 1000, np.arange(9))).all()
    for sample, row in enumerate(tokens.tolist()):
        spans = index.spans(sample)
        assert row == [1000 * (200 * s + d) + o + at for s, d, o, n in spans for at in range(n)]


@EVERY_ORDER
@pytest.mark.parametrize("stride", [7, 100, 1 << 16])
def test_drawn_before(config, monkeypatch, order, stride):
    for module in "formats.blend.samples", "preprocess.indexing.arrays":
        monkeypatch.setattr(f"dprep.{module}.tally_stride", lambda streams: stride)
    build_blend(path := config(**order))
    index = BlendDataset(path).index
    streams = index.read(range(len(index)))[1]
    for end in range(len(index) + 1):
        assert index.drawn_before(end) == [
            streams[:end].count(s) for s in range(len(index.streams))
        ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"megatron": MEGATRON}, "cannot express Nanoset"),
        ({"order": "nanotron"}, "expected nanoset"),
        ({"sequence_length": 2000}, "source a is empty: none of its shards"),
    ],
)
def test_refusals(config, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan_blend(config(**{"order": "nanoset"} | settings))
