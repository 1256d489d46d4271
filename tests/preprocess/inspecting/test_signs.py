"""The warnings and --deep, against plain loops over the same documents."""

import random
from collections import Counter

import numpy as np
import pytest

from dprep.preprocess import build_blend, inspect, tokenize
from dprep.preprocess.inspecting.tokens import duplicates, separators, verify
from dprep.preprocess.inspecting.tokens.repeats import repeated_runs
from tests.damage_support import fairseq_shard, findings, framed, megatrons_cache, write_shard
from tests.support import blend_config, jsonl, prose, shared, write


def with_runs(rng):
    tokens, runs = [], []
    for _ in range(12):
        tokens += rng.sample(range(100, 900), rng.choice([0, 1, 50, 300]))
        period, length = rng.choice([1, 2, 7, 32]), rng.choice([255, 256, 257, 700, 2000])
        unit = rng.sample(range(1000 + 40 * len(tokens), 1040 + 40 * len(tokens)), period)
        runs += [[len(tokens), len(tokens) + length, period]] * (length >= 256)
        tokens += (unit * length)[:length]
    return tokens, runs


@pytest.mark.parametrize("seed", range(8))
def test_runs_are_found_exactly_wherever_blocks_end(tmp_path, monkeypatch, seed):
    tokens, runs = with_runs(rng := random.Random(seed))
    assert repeated_runs(np.array(tokens)).tolist() == runs
    monkeypatch.setattr(verify, "SCAN_BYTES", 4 * rng.choice([100, 256, 333, 1000]))
    fairseq_shard(tmp_path / "s", [tokens])
    [finding] = findings(inspect(tmp_path, verify=True), "repeated-runs")
    assert [place.found for place in finding.places] == [
        f"{end - start} tokens from token {start} repeat {tokens[start : start + period]}"
        for start, end, period in runs
    ]


@pytest.mark.parametrize("seed", range(6))
def test_separators_are_checked_exactly_wherever_blocks_end(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    marks = [0, *[1] * 6, 2]
    bodies = (rng.sample(range(5, 900), rng.choice([0, 1, 5, 300])) for _ in range(60))
    documents = [[1] * rng.choice(marks) + body + [2] * rng.choice(marks) for body in bodies]
    monkeypatch.setattr(verify, "SCAN_BYTES", 4 * rng.choice([23, 64, 301]))
    monkeypatch.setattr(separators, "ENTRIES", 7)
    report = inspect(write_shard("megatron", tmp_path, documents), verify=True)
    rules = {
        "empty-documents": lambda ids: ids in ([], [1], [2], [1, 2]),
        "missing-bos": lambda ids: ids and ids[0] != 1,
        "doubled-bos": lambda ids: ids[:2] == [1, 1],
        "missing-eos": lambda ids: ids and ids[-1] != 2,
        "doubled-eos": lambda ids: ids[-2:] == [2, 2],
    }
    for rule, breaks in rules.items():
        expected = [number for number, ids in enumerate(documents) if breaks(ids)]
        assert [p.position for f in findings(report, rule) for p in f.places] == expected[:20]


def test_no_separator_is_invented_for_text_that_ends_in_full_stops(tmp_path):
    documents = [
        list(f"{text}. {text}{'.' * (n % 4 > 0)}".encode()) for n, text in enumerate(prose(40))
    ]
    report = inspect(write_shard("megatron", tmp_path, documents), verify=True)
    assert (report.bos_id, report.eos_id) == (None, None)
    assert "no EOS ends its documents" in report.warnings[0]


def test_a_templates_first_word_is_no_bos_if_the_tokenizer_is_known(tmp_path):
    documents = [[*f"{'Q' * (n > 0)}{text}".encode(), 256] for n, text in enumerate(prose(40))]
    report = inspect(write_shard("megatron", tmp_path, documents), verify=True, tokenizer="bytes")
    assert (report.bos_id, report.eos_id, findings(report, "missing-bos")) == (None, 256, [])


def test_the_separators_of_public_shards():
    found = [
        inspect(shared("binidx") / name, verify=True) for name in ("bigscience_t0", "bert_sentence")
    ]
    assert [(report.eos_id, report.sentence_level) for report in found] == [
        (4999, False),
        (None, True),
    ]
    assert [report.warnings for report in found] == [[], []]


def test_warnings_about_our_shards_name_the_source_line(tmp_path, dprep):
    source = write(tmp_path / "in.jsonl", jsonl(["one", "ha" * 200, "two", "one"]))
    tokenize(source, tmp_path / "out", tokenizer="bytes", workers=1)
    ran = dprep("inspect", tmp_path / "out", "--deep")
    runs, copies = ran.err.splitlines()
    assert (ran.code, f"document 1 ({source}, line 2): 400 tokens" in runs) == (0, True)
    assert f"({source}, line 4) is the same as document 0" in copies


@pytest.mark.parametrize("memory", [1, "1GB"])
def test_duplicates_and_leaks_are_counted_exactly_whether_or_not_they_spill(
    tmp_path, monkeypatch, memory
):
    monkeypatch.setattr(duplicates, "MIN_BATCH", 32)
    monkeypatch.setattr(duplicates, "HASH_TOKENS", 20)
    rng, pool = random.Random(0), framed(400)
    splits = {
        name: rng.choices([*pool, *pool[:1] * 99], k=k)
        for name, k in [("test", 30), ("train", 300), ("val", 40)]
    }
    for (name, documents), kind in zip(
        splits.items(), ["fengshen", "nanotron", "fairseq-lazy"], strict=True
    ):
        write_shard(kind, tmp_path / name, documents)
    report = inspect(tmp_path, deep=True, memory=memory)
    [copies], [leaks] = findings(report, "duplicates"), findings(report, "leakage")
    assert copies.count == sum(len(own) - len(Counter(map(tuple, own))) for own in splits.values())
    leaked = [
        (n, at)
        for n in ("test", "val")
        for at, ids in enumerate(splits[n])
        if ids in splits["train"]
    ]
    assert (leaks.count, leaks.position) == (len(leaked), leaked[0][1])
    original = splits["train"].index(splits["test"][leaks.position])
    assert leaks.expected == f"document {original} of {tmp_path}/train/s.ds"


def test_a_split_that_leaks_is_found_in_blends_and_in_megatrons_cache(tmp_path):
    documents, others = framed(), framed(seed=1)
    others[35] = documents[3]
    write_shard("megatron", tmp_path / "a", documents)
    write_shard("sentences", tmp_path / "b", others)
    settings = {
        "sources": {name: {"path": name} for name in "ab"},
        "samples": 50,
        "split": "80,20,0",
    }
    blend = build_blend(blend_config(tmp_path, **settings), workers=1).path
    for path in (blend, megatrons_cache(tmp_path)):
        assert inspect(path, verify=True).verify.details == []
        [leak] = inspect(path, deep=True).verify.details
        assert (leak.rule, leak.file, leak.position) == ("leakage", f"{tmp_path}/b/s.bin", 35)
    config = blend_config(tmp_path, exclude=[{"source": "a", "documents": 3}], **settings)
    assert inspect(build_blend(config, workers=1).path, deep=True).verify.details == []
