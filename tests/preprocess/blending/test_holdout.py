"""Evaluation data, which stays apart from training as sources grow."""

import pickle
import random
import shutil
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

from dprep.formats.errors import DprepError
from dprep.loaders import open_blend
from dprep.preprocess import (
    build_blend,
    convert,
    export_blend,
    find_steps,
    inspect,
    plan_blend,
    tokenize,
)
from tests.preprocess.blending.runs import documents_of, index_of, rows_of, uses
from tests.support import blend_config, jsonl, megatron_shard, numbered_source, write

PACKED = {"packing": "best-fit", "epochs": 1}


def tokenized(folder, name, files, **flags):
    """Each text is its file's letter and its line, and fills one sample."""
    paths = [
        write(folder / f"{f}.jsonl", jsonl(f"{f}{n:05}" for n in range(1, 301))) for f in files
    ]
    tokenize(paths, folder / name, tokenizer="bytes", overwrite=True, **flags)
    return name


def texts(path, split):
    return {bytes(row[:6]).decode() for row in rows_of(path, split)}


def test_no_document_changes_sides(tmp_path):
    def sides(**settings):
        report = build_blend(path := blend_config(tmp_path, holdout="10%", **PACKED, **settings))
        assert not report.warnings
        assert inspect(path, deep=True).verify.details == []
        return texts(path, "train"), texts(path, "valid")

    train, valid = sides(sources={"web": tokenized(tmp_path, "one", "m")})
    assert len(train | valid) == len(train) + len(valid) == 300
    assert 15 < len(valid) < 45
    assert {int(text[1:]) // 101 for text in valid} == {0, 1, 2}
    convert(tmp_path / "one", tmp_path / "mixed", format="nanotron", shuffle=True)
    for settings in [
        {"sources": {"web": [tokenized(tmp_path, "before", "a"), "one"]}},
        {"sources": {"other": "before", "renamed": "one"}, "seed": 7},
        {"sources": {"web": tokenized(tmp_path, "more", "amz", shard_size=2000)}},
        {"sources": {"web": "mixed"}},
    ]:
        now = [{text for text in side if text[0] == "m"} for side in sides(**settings)]
        assert now == [train, valid]


def test_the_hash_never_changes(tmp_path):
    """It is part of what a config means."""
    numbered_source(tmp_path / "b", [8] * 250)
    sources = {"a": tokenized(tmp_path, "a", "m"), "b": "b"}
    build_blend(path := blend_config(tmp_path, holdout="2%", sources=sources, **PACKED))
    held = sorted(documents_of(path, "valid"))
    assert [number for _, number in held] == [
        11,
        26,
        89,
        137,
        164,
        234,
        275,
        105,
        165,
        178,
        229,
        249,
    ]


def test_a_larger_holdout_keeps_what_the_smaller_had_and_is_warned_of(tmp_path):
    sources = {"a": {"path": tokenized(tmp_path, "a", "m"), "holdout": ["5%", "5%"]}}
    first = build_blend(blend_config(tmp_path, sources=sources, **PACKED))
    sources["a"]["holdout"] = ["20%", "5%"]
    second = build_blend(blend_config(tmp_path, sources=sources, **PACKED))
    assert texts(first.path, "valid") < texts(second.path, "valid")
    assert texts(first.path, "test") == texts(second.path, "test")
    assert "split by another `holdout`" in second.warnings[0]


def test_the_same_tokens_from_a_renamed_file_are_another_blend(tmp_path):
    path = blend_config(
        tmp_path, holdout="10%", sources={"a": tokenized(tmp_path, "a", "m")}, epochs=1
    )
    first = build_blend(path)
    renamed = shutil.move(tmp_path / "m.jsonl", tmp_path / "n.jsonl")
    tokenize(renamed, tmp_path / "b", tokenizer="bytes")
    second = build_blend(blend_config(tmp_path, holdout="10%", sources={"a": "b"}, epochs=1))
    assert documents_of(first.path, "valid") != documents_of(second.path, "valid")
    assert "have another name" in second.warnings[0]


@pytest.fixture
def evaluated(tmp_path):
    for number, name in enumerate(["web", "code", "code-valid", "wiki"]):
        numbered_source(tmp_path / name, [8] * 40, shards=2, first=100 * number)
    numbered_source(tmp_path / "tiny", [5, 5], first=400)
    sources = {"web": "web", "code": {"path": "code", "valid": "code-valid"}}
    sources |= {"wiki": {"valid": "wiki"}, "tiny": {"path": "tiny"}}
    return lambda **keys: blend_config(tmp_path, **{"sources": sources, "epochs": 1} | keys)


@pytest.mark.parametrize("held", [{"holdout": "20%"}, {"split": "80,20"}])
def test_each_source_has_its_own_validation(evaluated, tmp_path, held):
    report = build_blend(path := evaluated(**held))
    assert [w for w in report.warnings if "source tiny is left out of the valid split" in w]
    assert {row[0] // 100_000 for row in rows_of(path)} == {0, 1, 4}
    assert uses(report)["code"].tokens_available == 320
    assert index_of(path, "valid").catalog.sources_in("valid") == ["code", "web", "wiki"]
    shutil.move(tmp_path, moved := tmp_path.with_name(tmp_path.name + "-moved"))
    folder = moved / "cache" / report.key
    for name, number in {"web": 0, "code": 2, "wiki": 3}.items():
        own = [row for row in rows_of(folder, "valid") if row[0] // 100_000 == number]
        assert rows_of(folder, "valid", source=name) == own
        assert len(own) == uses(report, "valid")[name].samples > 0
    with pytest.raises(DprepError, match="no samples of source 'tiny'"):
        index_of(folder, "valid", source="tiny")
    assert inspect(folder, deep=True).verify.ok
    assert not find_steps(folder, "code:0", global_batch_size=1).warnings


def test_loaders_and_export_take_one_sources_validation(evaluated, tmp_path):
    build_blend(path := evaluated(holdout="20%"))
    by_source = open_blend(path, "valid").by_source()
    assert list(by_source) == ["code", "web", "wiki"]
    wiki = pickle.loads(pickle.dumps(by_source["wiki"]))
    tokens = [list(row[:-1]) for row in rows_of(path, "valid") if row[0] >= 300_000]
    assert [item["tokens"].tolist() for item in wiki] == tokens
    export_blend(path, tmp_path / "out", split="valid", source="wiki")
    assert pq.read_table(tmp_path / "out/shard-00000.parquet")["input_ids"].to_pylist() == tokens


def test_eval_samples_reach_a_source_that_is_only_for_evaluation(evaluated):
    sources = {
        "web": "web",
        "code": {"path": "code", "valid": "code-valid"},
        "z": {"valid": "wiki"},
    }
    report = plan_blend(evaluated(sources=sources, eval_samples=10))
    assert [use.samples for use in report.splits["valid"].sources] == [5, 0, 5]


@pytest.mark.parametrize("order", [{}, {"order": "nanoset"}])
def test_a_source_too_small_for_validation_is_left_out(evaluated, order):
    settings = {"split": "80,20", "epochs": None, "samples": 20} | order
    report = build_blend(evaluated(sources={"tiny": "tiny", "web": "web"}, **settings))
    assert "source tiny is left out of the valid split" in " ".join(report.warnings)
    assert {name for name, _ in documents_of(report.path, "valid")} == {"web"}
    assert list(build_blend(evaluated(sources={"tiny": "tiny"}, **settings)).splits) == ["train"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"holdout": "1%", "split": "9,1"}, "found split and holdout"),
        ({"holdout": 5}, "expected valid's share"),
        ({"holdout": "0,5%"}, "expected a number"),
        ({"holdout": "1%", "order": "nanoset", "epochs": None, "samples": 1}, "own rules"),
        ({"sources": {"a": {"valid": "wiki"}}}, "every source is only for evaluation"),
        ({"sources": {"a": "web", "b": {"valid": "wiki", "weight": 1}}}, "only for evaluation"),
        ({"sources": {"a": {"path": "web", "valid": "wiki", "holdout": 0.1}}}, "holdout and valid"),
        ({"sources": {"a": "web", "b": {"valid": "web/part1"}}}, "source a trains on it"),
        ({"sources": {"a": "web", "b": {"path": "web", "holdout": 0.1}}}, "could reach training"),
    ],
)
def test_refusals(evaluated, settings, message):
    with pytest.raises(DprepError, match=message):
        plan_blend(evaluated(**settings))


MEGATRON = {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 1000}
KINDS = [{"holdout": "25%"}, {"split": "3,1"}, {"holdout": "25%", "packing": "best-fit"}]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, {"split": "3,1", "megatron": MEGATRON}])
@pytest.mark.parametrize("seed", range(3))
def test_a_run_continues_on_a_source_that_grows(tmp_path, kind, seed):
    rng, reports, steps = random.Random(seed), [], 0
    (tmp_path / "a").mkdir()

    def seen(path, split="train"):
        rows = rows_of(path, split)[: index_of(path).catalog.samples if split == "train" else None]
        return [token // 1000 for row in rows for token in row[:-1] if token % 1000 == 1]

    for link, shard in enumerate(rng.sample("pqr", 3)):
        documents = [[[1000 * (100 * link + n) + at for at in range(4)]] for n in range(60)]
        megatron_shard(tmp_path / "a" / shard, documents, np.int32)
        settings = {"global_batch_size": 1, "sources": {"a": "a"}} | kind
        if link:
            settings["continue"] = {"from": reports[-1].path, "after_step": steps}
        else:
            settings["phases"] = [{"weights": {"a": 1}}]
        report = build_blend(path := blend_config(tmp_path, steps=steps + 150, **settings))
        assert not [warning for warning in report.warnings if "moved" in warning]
        assert inspect(path, verify=True).verify.ok
        trained = seen(path)
        for earlier in reports:
            assert not set(seen(earlier.path, "valid")) & set(trained)
            assert not set(seen(earlier.path)) & set(seen(path, "valid"))
        if reports:
            assert rows_of(path)[:steps] == rows_of(reports[-1].path)[:steps]
        # No document comes a second time before the new ones have come once.
        first_epoch = Counter(trained[: 2 * (uses(report)["a"].samples_per_epoch - 3)])
        assert max(first_epoch.values()) == 1
        assert sum(document // 100 == link for document in first_epoch) > 25
        reports.append(report)
        steps += rng.randint(0, 9)


def test_a_continuation_keeps_its_holdout_and_its_data(evaluated, tmp_path):
    first = build_blend(evaluated(holdout="20%", global_batch_size=1))
    settings = {"continue": {"from": first.path, "after_step": 1}, "global_batch_size": 1}
    second = build_blend(evaluated(holdout="20%", **settings))
    assert rows_of(second.path, "valid") == rows_of(first.path, "valid")
    with pytest.raises(DprepError, match="other documents would be held out"):
        plan_blend(evaluated(holdout="10%", **settings))
    with pytest.raises(DprepError, match="not what the continued blend drew"):
        plan_blend(evaluated(holdout="20%", sources={"web": "web/part0"}, **settings))
    with pytest.raises(DprepError, match="its samples would repeat"):
        plan_blend(evaluated(holdout="20%", sources={"web": ["web", "code"]}, **settings))


ODD, EVEN = {"where": "n in [1, 3]"}, {"where": "n in [0, 2]"}


@pytest.mark.parametrize(
    ("first", "second", "leaks"),
    [
        ({"holdout": "10%"}, {"tokenize": ODD}, True),
        ({"holdout": "10%", "weight": 1}, {"tokenize": ODD, "weight": 0}, False),
        ({"holdout": "10%"}, {"tokenize": ODD, "holdout": "5%"}, True),
        ({"holdout": "10%"}, {"tokenize": ODD, "holdout": "10%"}, False),
        ({"holdout": "10%", "tokenize": EVEN}, {"tokenize": ODD}, False),
        ({}, {"path": None, "valid": "b", "tokenize": ODD}, True),
        ({"tokenize": EVEN}, {"path": None, "valid": "b", "tokenize": ODD}, False),
    ],
)
def test_sources_made_from_one_file_are_warned_of_just_if_they_leak(tmp_path, first, second, leaks):
    write(
        tmp_path / "m.jsonl", "".join(f'{{"text": "m{n:05}", "n": {n % 4}}}\n' for n in range(300))
    )
    sources = {"a": {"path": "a", "tokenize": {}} | first, "b": {"path": "b"} | second}
    sources = {
        name: {k: v for k, v in own.items() if v is not None} for name, own in sources.items()
    }
    usual = {"input": "m.jsonl", "tokenizer": "bytes", "shard_size": "2kB"}
    report = build_blend(path := blend_config(tmp_path, sources=sources, tokenize=usual, **PACKED))
    both = texts(path, "train") & texts(path, "valid")
    warnings = [warning for warning in report.warnings if "weight of source" not in warning]
    assert bool(both) == leaks == bool(warnings)
    assert all(f"trains on {len(both)} records" in warning for warning in warnings)


def test_short_files_of_one_name_are_warned_of(tmp_path):
    for book in range(40):
        write(tmp_path / f"raw/{book}/text.jsonl", jsonl(f"{book} {n}" * 9 for n in range(3)))
    tokenize(tmp_path / "raw", tmp_path / "a", tokenizer="bytes")
    report = plan_blend(blend_config(tmp_path, holdout="10%", sources={"a": "a"}, epochs=1))
    assert "40 input files named text.jsonl" in report.warnings[0]


def test_a_file_that_comes_back_in_another_format_is_warned_of(tmp_path):
    sources = {"a": tokenized(tmp_path, "a", "m")}
    build_blend(path := blend_config(tmp_path, holdout="10%", sources=sources, epochs=1))
    write(tmp_path / "m.txt", "".join(f"m{n:05}\n" for n in range(1, 301)))
    tokenize(tmp_path / "m.txt", tmp_path / "a", tokenizer="bytes", overwrite=True, shard_size=900)
    assert "m.jsonl may have another name" in build_blend(path).warnings[0]
