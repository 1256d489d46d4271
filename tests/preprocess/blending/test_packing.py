"""Best-fit packing, and loss masks in every kind of blend."""

import json
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dprep.formats.errors import DprepError
from dprep.loaders import BlendDataset
from dprep.preprocess import build_blend, convert, diff_blends, inspect, plan_blend
from dprep.preprocess.blending.best_fit import pack
from tests.support import blend_config, megatron_shard, numbered_source, write
from tests.token_support import datatrove_shard, dolma_shard, fengshen_shard

MEGATRON = {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 1000}


@given(st.integers(1, 70).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(1, n)))))
def test_the_bins_are_those_of_plain_best_fit_decreasing(case):
    capacity, lengths = case
    loads = []
    for length in sorted(lengths, reverse=True):
        if fitting := [load for load in loads if load + length <= capacity]:
            loads[loads.index(max(fitting))] += length
        else:
            loads.append(length)
    order, sizes = pack(np.array(lengths, np.int64), capacity)
    assert sorted(order) == list(range(len(lengths)))
    bins = np.split(np.array(lengths)[order], sizes.cumsum())[:-1]
    assert sorted(map(sum, bins)) == sorted(loads)


@pytest.mark.parametrize("seed", range(16))
def test_every_token_is_packed_once_an_epoch(tmp_path, monkeypatch, seed):
    rng, long = random.Random(seed), ["split", "drop"][seed % 2]
    monkeypatch.setattr(
        "dprep.preprocess.blending.epochs.CHUNK_DOCUMENTS", rng.choice([7, 20, 1000])
    )
    length = rng.randint(2, 24)
    lengths = [1, *(rng.randint(0, rng.choice([5, 60])) for _ in range(59))]
    numbered_source(tmp_path / "a", lengths, rng.randint(1, 3), first=1)
    settings = {"packing": "best-fit", "long_documents": long, "sources": {"a": "a"}}
    settings["sequence_length"] = length
    [use] = plan_blend(blend_config(tmp_path, samples=1, **settings)).splits["train"].sources
    build_blend(config := blend_config(tmp_path, samples=2 * use.samples_per_epoch, **settings))
    assert inspect(config, verify=True).verify.ok

    data = BlendDataset(config, create_attention_mask=True, mmap=seed < 12)
    batch = data[list(range(len(data)))]
    kept = [n if long == "split" or n <= length else 0 for n in lengths]
    expected = Counter(1000 * d + at for d, n in enumerate(kept, 1) for at in range(n))
    expected[0] = use.packing.padding_tokens
    for epoch in batch["tokens"].chunk(2):
        assert Counter(epoch.flatten().tolist()) == expected
    assert use.padding == expected[0] / (use.samples_per_epoch * length)
    assert use.packing.lost_tokens == sum(lengths) - sum(kept)
    longer = sum(n > length for n in lengths)
    counts = use.packing.split_documents, use.packing.dropped_documents
    assert counts == ((longer, 0) if long == "split" else (0, longer))

    tokens, labels = batch["tokens"], batch["labels"]
    assert batch["loss_mask"].equal(((labels == tokens + 1) & (tokens > 0)).float())
    same_document = tokens[:, :, None] // 1000 == tokens[:, None, :] // 1000
    assert batch["attention_mask"][:, 0].equal(~same_document.tril())
    for sample, item in enumerate(data.__getitems__(range(len(data)))):
        spans, edges = data.index.spans(sample), item["cu_seqlens"].tolist()
        assert all(o % length == 0 and n == min(length, lengths[d] - o) for _, d, o, n in spans)
        assert edges[: len(spans) + 1] == [0, *np.cumsum([span.length for span in spans])]
        assert set(edges[len(spans) + 1 :]) == {length}
        assert item["position_ids"].tolist() == [
            p for a, b in pairwise(edges) for p in range(b - a)
        ]
    assert all(torch.equal(value, batch[key][-1]) for key, value in data[-1].items())


def test_a_plan_reports_padding_splits_and_lost_tokens(dprep, tmp_path):
    numbered_source(tmp_path / "a", [5, 3, 20, 6])
    config = blend_config(tmp_path, samples=9, packing="best-fit", sources={"a": "a"})
    assert dprep("blend", "plan", config).out.split()[-6:] == [
        "train",
        "a",
        "15.000%",
        "1",
        "0",
        "0",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"long_documents": "error"}, "document 1 of source a has 20 tokens"),
        ({"long_documents": "drop", "sequence_length": 4}, "no document of 1 to 4 tokens"),
        ({"long_documents": "cut"}, "expected split or drop or error"),
        ({"long_documents": "drop", "packing": "concat"}, "needs `packing: best-fit`"),
        ({"megatron": MEGATRON}, "cannot express best-fit"),
        ({"order": "nanoset"}, "no place for `best-fit`"),
    ],
)
def test_refusals(tmp_path, settings, message):
    numbered_source(tmp_path / "a", [8, 20])
    defaults = {"samples": 9, "packing": "best-fit", "sources": {"a": "a"}}
    with pytest.raises(DprepError, match=message):
        plan_blend(blend_config(tmp_path, **defaults | settings))


def masked_source(folder, format, trained=lambda token: token % 3 != 0):
    documents = [list(range(20 * n, 20 * n + 3 + n % 9)) for n in range(1, 40)]
    masks = [[int(trained(token)) for token in ids] for ids in documents]
    folder.mkdir()
    if format == "megatron":
        megatron_shard(folder / "x", [[ids] for ids in documents], np.uint16)
        write(folder / "x.loss", bytes(flag for mask in masks for flag in mask))
    elif format == "nanotron":
        datatrove_shard(
            folder / "x.ds", documents, masks=[np.array(m, np.uint8).tolist() for m in masks]
        )
    elif format == "npy":
        dolma_shard(folder / "x", documents)
        write(folder / "x.loss", bytes(flag for mask in masks for flag in mask))
    else:
        fengshen_shard(folder / "x", input_ids=documents, loss_mask=masks)


@pytest.mark.parametrize("format", ["megatron", "nanotron", "fengshen", "npy"])
@pytest.mark.parametrize("kind", [{}, {"packing": "best-fit"}, {"order": "nanoset"}])
def test_loss_masks_reach_the_items(tmp_path, format, kind):
    masked_source(tmp_path / "chat", format)
    numbered_source(tmp_path / "web", [7] * 20, first=1)
    build_blend(
        config := blend_config(tmp_path, samples=99, sources={"chat": "chat", "web": "web"}, **kind)
    )
    batch = (data := BlendDataset(config))[list(range(99))]
    labels = batch["labels"]
    expected = (labels % 3 != 0) | (labels >= 1000)
    if "packing" in kind:
        expected &= labels == batch["tokens"] + 1
    assert batch["loss_mask"].equal(expected.float())
    assert data[5]["loss_mask"].equal(expected[5].float())
    assert set(batch["dataset_id"].tolist()) == {0, 1}


@pytest.mark.parametrize(("long_documents", "warnings"), [("split", 1), ("drop", 0)])
def test_splitting_masked_documents_gets_a_warning(tmp_path, long_documents, warnings):
    masked_source(tmp_path / "chat", "megatron")
    numbered_source(tmp_path / "web", [3, 20], first=900)
    settings = {"packing": "best-fit", "long_documents": long_documents, "samples": 99}
    path = blend_config(tmp_path, **settings, sources={"chat": "chat", "web": "web"})
    found = [warning for warning in plan_blend(path).warnings if "lose its prompt" in warning]
    assert [warning.split()[1] for warning in found] == ["chat"] * warnings


def test_a_diff_sees_masks_and_not_formats(tmp_path):
    masked_source(tmp_path / "a", "megatron")
    masked_source(tmp_path / "b", "fengshen")
    masked_source(tmp_path / "c", "megatron", trained=lambda token: token % 3 == 0)
    a, b, c = (
        build_blend(blend_config(tmp_path, samples=99, sources={"x": n})).path for n in "abc"
    )
    assert (diff_blends(a, b).first_sample, diff_blends(a, c).first_sample) == (None, 0)


@pytest.mark.parametrize("steered", [{}, {"phases": [{"weights": {"a": 1}}]}])
@pytest.mark.parametrize("format", ["megatron", "nanotron", "fengshen", "npy"])
def test_megatron_is_refused_masks_and_other_formats(tmp_path, format, steered):
    masked_source(tmp_path / "a", format)
    for path in tmp_path.glob("a/*loss*") if format != "megatron" else ():
        path.unlink()
    settings = {"steps": 2, "global_batch_size": 2, "sources": {"a": "a"}, "megatron": MEGATRON}
    with pytest.raises(DprepError, match="loss mask" if format == "megatron" else "cannot read"):
        plan_blend(blend_config(tmp_path, **settings, **steered))


@pytest.mark.parametrize("packing", ["none", "best-fit"])
@pytest.mark.parametrize("seed", range(4))
def test_truncating_counts_what_is_lost_and_drops_what_has_no_loss(tmp_path, packing, seed):
    rng, length = random.Random(seed), 6
    masks = [[int(rng.random() < 0.3) for _ in range(rng.randint(1, 12))] for _ in range(40)]
    rows = [{"input_ids": [n + 1] * len(m), "loss_mask": m} for n, m in enumerate(masks)]
    source = write(tmp_path / "in.jsonl", "\n".join(map(json.dumps, rows)))
    convert(source, tmp_path / "whole")
    convert(tmp_path / "whole", tmp_path / "a", shard_size=400, workers=1)
    settings = {"packing": packing, "long_documents": "truncate", "sources": {"a": "a"}}
    config = blend_config(tmp_path, sequence_length=length, epochs=1, **settings)
    report = build_blend(config)

    kept = {n: m for n, m in enumerate(masks) if len(m) <= length or any(m[1:length])}
    counts = report.splits["train"].sources[0].packing
    assert counts.lost_trained_tokens == sum(sum(mask[length:]) for mask in masks)
    assert counts.dropped_documents == len(masks) - len(kept) > 0
    assert counts.truncated_documents == sum(len(mask) > length for mask in kept.values())
    assert f"loses {counts.lost_trained_tokens} trained tokens" in report.warnings[0]
    batch = (data := BlendDataset(config))[list(range(len(data)))]
    assert Counter(batch["tokens"][batch["tokens"] > 0].tolist()) == {
        n + 1: min(length, len(mask)) for n, mask in kept.items()
    }
    assert batch["loss_mask"].sum() == sum(sum(mask[1:length]) for mask in kept.values())
    assert (len(data) == len(kept)) == (packing == "none")
    assert inspect(report.path, verify=True).verify.ok
