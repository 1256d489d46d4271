"""Phases, continuing, skipping and excluding, in dprep's own order and for stock Megatron."""

import json
import random
import shutil
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from dprep.formats.errors import DprepError
from dprep.loaders import BlendDataset
from dprep.preprocess import (
    build_blend,
    convert,
    diff_blends,
    inspect,
    plan_blend,
    prepare_cache,
    tokenize,
)
from tests.support import (
    blend_config,
    jsonl,
    megatron_formats,
    megatron_shard,
    megatrons_datasets,
    megatrons_tokenizer,
    numbered_source,
    stamps,
    write,
)

BATCH = 3
MEGATRON = {"megatron": {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 1000}}
KINDS = {"concat": {}, "best-fit": {"packing": "best-fit"}, "megatron": MEGATRON}
NAMES = "b", "c", "a"
"""Source n holds documents 100 * n and up."""


def rows_of(path):
    index = BlendDataset(path).index
    return list(map(tuple, index.read(range(index.catalog.samples))[0].tolist()))


def source_of(row):
    return NAMES[row[0] // 100_000]


def megatrons_rows(report, steps=0, defer=True):
    """What megatron-core trains on, given the printed flags and some more steps."""
    megatron_formats()
    from megatron.core.datasets.utils import get_blend_from_list

    given = {}
    for word in report.megatron_flags:
        if word.startswith("--"):
            values = given[word[2:]] = []
        else:
            values.append(word)
    iters, evals, interval = (
        int(*given[n]) for n in ("train-iters", "eval-iters", "eval-interval")
    )
    iters += steps
    train, *others = megatrons_datasets(
        [iters * BATCH, (iters // interval + 1) * evals * BATCH, evals * BATCH],
        blend=get_blend_from_list(given["data-path"]),
        split=given["split"][0],
        random_seed=int(*given["seed"]),
        sequence_length=int(*given["seq-length"]),
        path_to_cache=given["data-cache-path"][0],
        tokenizer=megatrons_tokenizer(tokenizer_type="NullTokenizer", vocab_size=1000),
        mid_level_dataset_surplus=float(*given.get("mid-level-dataset-surplus", [0.005])),
        defer_npy_index_mmap=defer and "dataloader-defer-npy-index-mmap" in given,
    )
    for data in filter(None, [train, *others]):
        data[len(data) - 1]
    items = (train[sample] for sample in range(iters * BATCH))
    return [(*item["tokens"].tolist(), int(item["labels"][-1])) for item in items]


def random_weights(rng, names):
    return {name: rng.randint(1, 9) for name in rng.sample(names, rng.randint(1, len(names)))}


def assert_shares(rows, phases, start, tolerance):
    for end, weights in phases:
        if end > start:
            counts = Counter(map(source_of, rows[start * BATCH : end * BATCH]))
            assert counts.keys() <= weights.keys()
            for name, weight in weights.items():
                share = Fraction((end - start) * BATCH * weight, sum(weights.values()))
                assert abs(counts[name] - share) < tolerance
            start = end


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_the_promises_hold_along_a_random_chain(tmp_path, monkeypatch, kind, seed):
    small = ["blending.stream_task.BLOCK_ROWS", "blending.order_task.LOOKAHEAD"]
    small += ["blending.diff.BLOCK_ROWS", "indexing.interleave.BLOCK_SAMPLES"]
    for name in small if seed % 3 else ():
        monkeypatch.setattr(f"dprep.preprocess.{name}", 7)
    rng, shard_of = random.Random(seed), {}
    for number, name in enumerate(NAMES):
        lengths, shards = [rng.randint(2, 20) for _ in range(24)], rng.randint(1, 3)
        numbered_source(tmp_path / name, lengths, shards, first=100 * number)
        for document in range(24):  # what keeps an order of its own
            shard_of[100 * number + document] = name, document * shards // 24 * (kind == "megatron")
    fixed = {"global_batch_size": BATCH, "split": rng.choice(["100", "3,1"])} | KINDS[kind]
    old, report, bad, lossless, phases = [], None, set(), True, []
    for link in range(3):
        after = rng.randint(0, len(old) // BATCH)
        steps = after + rng.randint(1, 60)
        if link and rng.random() < 0.3:
            phases = [(steps, phases[-1][1])]
        else:
            ends = sorted({*rng.choices(range(1, steps + 1), k=rng.choice([0, 0, 1, 3])), steps})
            phases = [(end, random_weights(rng, NAMES[: 2 + link])) for end in ends]
        settings = {"steps": steps, "sources": {n: n for _, weights in phases for n in weights}}
        if len(phases) > 1:
            settings["phases"] = [{"until_step": e, "weights": dict(w)} for e, w in phases]
        else:
            settings["sources"] = {n: {"path": n, "weight": w} for n, w in phases[0][1].items()}
        skipped = set()
        if report:
            settings["continue"] = {"from": report.path, "after_step": after}
            future = range(after + 1, len(old) // BATCH + 1)
            skipped = set(rng.sample(future, min(len(future), rng.choice([0, 0, 2]))))
            settings["skip_steps"] = sorted(skipped)
        if rng.random() < 0.3:
            name, documents = rng.choice(list(settings["sources"])), rng.sample(range(24), 3)
            settings["exclude"] = [{"source": name, "documents": documents}]
            bad |= {100 * NAMES.index(name) + document for document in documents}
        plain_megatron = kind == "megatron" and settings.keys() == {"steps", "sources"}
        lossless &= not (skipped or bad or plain_megatron)

        config = blend_config(tmp_path, **fixed, **settings)
        planned, earlier, report = plan_blend(config), report, build_blend(config)
        assert plain_megatron or planned.splits["train"] == report.splits["train"]
        assert inspect(config, verify=True).verify.ok
        new, past = rows_of(config), after * BATCH
        index = BlendDataset(config).index
        assert len(new) == steps * BATCH
        assert index.drawn_before(len(index)) == [stream.drawn for stream in index.streams]

        def is_bad(row, bad=bad):
            return any(
                token // 1000 in bad for token in row[: 1 + np.flatnonzero([1, *row[1:]])[-1]]
            )

        assert new[:past] == old[:past]
        assert not any(map(is_bad, new[past:]))
        assert_shares(new, phases, after, 4 if link or plain_megatron else 1)
        due = [r for n, r in enumerate(old) if n >= past and n // BATCH + 1 not in skipped]
        for shard in set(shard_of.values()):  # each carries on where it was
            was, now = (
                [row for row in rows if shard_of[row[0] // 1000] == shard and not is_bad(row)]
                for rows in (due, new[past:])
            )
            assert was[: len(now)] == now[: len(was)]
        for use in report.splits["train"].sources if lossless else ():
            own = [row for row in new if source_of(row) == use.name]
            assert len(own) == use.samples
            for start in range(0, len(own), use.samples_per_epoch or 1):
                labels = [
                    t for row in own[start : start + use.samples_per_epoch] for t in row[1:] if t
                ]
                assert len(labels) == len(set(labels))
        if earlier:
            same = [a == b for a, b in zip(old, new, strict=False)]
            first = None if old == new else [*same, False].index(False)
            assert diff_blends(earlier.path, config).first_sample == first
        if kind == "megatron":
            before = stamps(tmp_path)
            assert megatrons_rows(report, defer=seed % 2) == new
            assert stamps(tmp_path) == before
        old = new


@pytest.fixture
def config(tmp_path):
    for number, name in enumerate(NAMES):
        numbered_source(tmp_path / name, [10] * 60, shards=2, first=100 * number)

    def make(name="blend.yaml", after=None, origin="old.yaml", weights=None, **settings):
        weights = weights or {"b": 2, "c": 1}
        sources = {
            n: n if "phases" in settings else {"path": n, "weight": w} for n, w in weights.items()
        }
        if after is not None:
            settings["continue"] = {"from": origin, "after_step": after}
        defaults = {"global_batch_size": BATCH, "steps": 30, "sources": sources}
        return blend_config(tmp_path, name, **defaults | settings)

    return make


@pytest.mark.parametrize("kind", KINDS)
def test_skipping_steps_moves_the_later_ones_up(dprep, config, kind):
    old = rows_of(build_blend(config("old.yaml", **KINDS[kind])).path)
    path = config(after=10, skip_steps=["13-15", 20], **KINDS[kind])
    assert "after step 10, skipping its steps 13-15, 20" in dprep("blend", "build", path).out
    assert rows_of(path)[: 26 * BATCH] == old[:36] + old[45:57] + old[60:]
    ran = dprep("blend", "diff", path.with_name("old.yaml"), path)
    assert "skip_steps was not set, and is now 13-15, 20" in ran.out
    assert "first differ at step 13 (sample 36)" in ran.out
    assert dprep("blend", "diff", path, path, "--json").json["first_step"] is None


@pytest.mark.parametrize("kind", ["concat", "best-fit"])
def test_a_source_carries_on_as_in_a_longer_run(config, kind):
    build_blend(config("old.yaml", **KINDS[kind]))
    rows = rows_of(
        build_blend(config(after=20, steps=200, weights={"b": 5, "a": 1}, **KINDS[kind])).path
    )
    own = [row for row in rows if source_of(row) == "b"]
    assert (
        own
        == rows_of(build_blend(config(steps=200, weights={"b": 1}, **KINDS[kind])).path)[: len(own)]
    )


def test_a_continuation_outlives_its_origin_and_a_source_that_it_dropped(config, tmp_path):
    old = build_blend(config("old.yaml"))
    ids = BlendDataset(old.path)[list(range(30))]["dataset_id"]
    path = config(after=10, origin=f"cache/{old.key}", weights={"a": 1, "c": 1})
    rows = rows_of(build_blend(path).path)
    assert BlendDataset(path)[list(range(30))]["dataset_id"].equal(ids)
    shutil.rmtree(old.path)
    path = tmp_path.rename(tmp_path.with_name("moved")) / path.name
    assert rows_of(path) == rows
    shutil.rmtree(path.with_name("b"))
    assert not build_blend(path).built
    report = inspect(path, verify=True)
    assert report.verify.ok
    assert "source b is gone" in report.warnings[-1]
    assert BlendDataset(path).index.read(range(30, 90))[0].tolist() == list(map(list, rows[30:]))
    with pytest.raises(DprepError, match="source b, which is gone"):
        rows_of(path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_diff_of_siblings_finds_their_common_past_without_its_tokens(config, tmp_path, kind):
    build_blend(config("old.yaml", **KINDS[kind]))
    settings = {"after": 20, "steps": 200, "weights": {"b": 1}} | KINDS[kind]
    one, other = (
        build_blend(config(exclude=[{"source": "b", "documents": n}], **settings)).path
        for n in (3, 4)
    )
    first = [a == b for a, b in zip(rows_of(one), rows_of(other), strict=True)].index(False)
    assert diff_blends(one, other).first_sample == first >= 20 * BATCH
    shutil.rmtree(tmp_path / "b")
    assert diff_blends(one, other).first_sample == first


def test_a_blend_without_a_batch_size_can_be_continued(config, tmp_path):
    sources = {"b": {"path": "b", "weight": 1}}
    old = build_blend(blend_config(tmp_path, "old.yaml", samples=90, sources=sources))
    new = build_blend(config(after=10, weights={"c": 1}))
    assert rows_of(new.path)[:30] == rows_of(old.path)[:30]
    assert diff_blends(old.path, new.path).first_step == 11
    assert BlendDataset(new.path).index.catalog.samples_shared_with(old.key) == 30


def test_skip_steps_copied_from_the_continued_config_get_a_warning(config):
    build_blend(config("old.yaml"))
    assert not build_blend(config("next.yaml", after=5, skip_steps="13-15")).warnings
    assert not plan_blend(config(after=8, origin="next.yaml", skip_steps=20)).warnings
    [warning] = plan_blend(config(after=8, origin="next.yaml", skip_steps=["13-15", 20])).warnings
    assert "already skipped steps 13-15, so" in warning


def test_a_damaged_origin_is_not_copied(config):
    for path in Path(build_blend(config("old.yaml")).path).glob("*shuffle_index.npy"):
        path.write_bytes(path.read_bytes()[:-4] + b"\x01\x01\0\0")
    with pytest.raises(DprepError, match=r"shuffle_index\.npy does not have the checksum"):
        build_blend(config(after=3, skip_steps=5))


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("lines"), [chr(32 + n) * 7 for n in range(80)]
    write(folder / "in/one.jsonl", jsonl(texts[:40]))
    write(folder / "in/two.jsonl", b"\n" + jsonl(texts[40:]))
    tokenize(folder / "in", folder / "web", tokenizer="bytes", shard_size=300)
    convert(folder / "web", folder / "shuffled", format="nanotron", shuffle=True)
    return folder


@pytest.mark.parametrize(
    ("entry", "gone"),
    [
        ("in/two.jsonl:4", [42]),
        ("one.jsonl:2-3, 40", [1, 2, 39]),
        ({"file": "two.jsonl", "line": 41}, [79]),
        ({"file": "../in/one.jsonl", "lines": ["5-30"]}, range(4, 30)),
        ({"two.jsonl": 4}, [42]),
        ("two.jsonl", range(40, 80)),
        ("two.jsonl:1", "line 7: exclude: no document .* starts at line 1 of .*two.jsonl"),
        ("three.jsonl:1", "(?s)no document is known to come from three.jsonl.*one.jsonl"),
        ("one.jsonl:1,200", "could group digits"),
    ],
)
@pytest.mark.parametrize("source", ["web", "shuffled"])
def test_excluding_by_file_and_line(tmp_path, lines, source, entry, gone):
    settings = {"samples": 80, "packing": "best-fit", "sources": {"web": str(lines / source)}}
    path = blend_config(tmp_path, **settings, exclude=[entry])
    if isinstance(gone, str):
        with pytest.raises(DprepError, match=gone):
            plan_blend(path)
        return
    assert build_blend(path).splits["train"].sources[0].excluded_documents == len(gone)
    assert {row[0] - 32 for row in rows_of(path)} == set(range(80)) - set(gone)


def test_a_name_that_two_inputs_share_is_refused_and_a_path_is_not(tmp_path):
    for name in "xy":
        write(tmp_path / name / "part.txt", f"{name * 20}\n" * 5)
        tokenize(tmp_path / name, tmp_path / f"tok/{name}", tokenizer="bytes")
    settings = {"samples": 9, "sources": {"x": "tok/x", "y": "tok/y"}}
    with pytest.raises(DprepError, match=r"could be .*x/part\.txt or .*y/part\.txt"):
        plan_blend(blend_config(tmp_path, **settings, exclude="part.txt:2"))
    report = plan_blend(blend_config(tmp_path, **settings, exclude="y/part.txt:2"))
    assert [use.excluded_documents for use in report.splits["train"].sources] == [0, 1]


def test_a_file_named_on_macos_is_found_by_its_typed_name(tmp_path):
    tokenize(
        write(tmp_path / "cafe\u0301 1.txt", "some text\n" * 9), tmp_path / "t", tokenizer="bytes"
    )
    config = blend_config(tmp_path, samples=3, sources={"t": "t"}, exclude="caf\xe9 1.txt:2")
    assert plan_blend(config).splits["train"].sources[0].excluded_documents == 1


def test_megatron_loses_all_the_sequences_of_an_excluded_document(config, tmp_path):
    documents = [[[10 * n + 1] * 5, [10 * n + 2] * 5] for n in range(20)]
    megatron_shard(tmp_path / "d", documents, np.int32)
    megatron_shard(tmp_path / "e", [[[999] * 50]], np.int32)
    exclude = [{"source": "d", "documents": [3, 20]}]
    report = build_blend(config(sources={"d": {"path": ["d", "e"]}}, exclude=exclude, **MEGATRON))
    for defer in True, False:
        seen = {token // 10 for row in megatrons_rows(report, defer=defer) for token in row}
        assert seen == set(range(20)) - {3}


def test_megatrons_miss_is_loud_and_prepare_cache_leaves_the_order_alone(config):
    phases = [{"until_step": 9, "weights": {"b": 1}}, {"weights": {"c": 1}}]
    report = build_blend(config(phases=phases, **MEGATRON))
    assert "silently trains on its own order" in report.warnings[-1]
    assert "--dataloader-type single" in " ".join(report.megatron_flags)
    with pytest.raises(FileNotFoundError):
        megatrons_rows(report, steps=1)
    before = stamps(Path(report.path))
    with pytest.raises(DprepError, match="holds a steered blend's order"):
        prepare_cache(report.megatron_flags, overwrite=True)
    assert stamps(Path(report.path)) == before
    older = plan_blend(config(phases=phases, megatron=MEGATRON["megatron"] | {"version": "0.15"}))
    assert "--dataloader-defer-npy-index-mmap" not in older.megatron_flags


def test_worker_processes_give_the_same_bytes(config, monkeypatch):
    build_blend(config("old.yaml", packing="best-fit"))
    path = config(after=5, steps=99, skip_steps=7, packing="best-fit")
    manifest = Path(build_blend(path, workers=1).path, "manifest.json")
    alone = json.loads(manifest.read_text())["files"]
    monkeypatch.setattr("dprep.preprocess.indexing.tasks.ONE_PROCESS_BYTES", 0)
    build_blend(path, workers=4, overwrite=True)
    assert json.loads(manifest.read_text())["files"] == alone


ONLY_B = {"weights": {"b": 1}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"phases": [ONLY_B, ONLY_B]}, "'until_step' is missing"),
        ({"phases": [ONLY_B | {"until_step": 30}, ONLY_B]}, "before the last ends at step 30"),
        ({"phases": [ONLY_B | {"until_step": 9}]}, "the last phase ends at step 9"),
        ({"phases": [ONLY_B | {"until_step": n} for n in (9, 9, 30)]}, "must rise"),
        ({"phases": [{"weights": {"bb": 1}}]}, "(?s)unknown key 'bb'.*'b', 'c'"),
        ({"phases": [{"weights": {"b": 0}}]}, "every weight is 0"),
        ({"phases": [ONLY_B], "sources": {"b": {"path": "b", "weight": 1}}}, "have weights too"),
        ({"phases": [ONLY_B], "order": "nanoset"}, "no place for `phases`"),
        ({"skip_steps": 4}, "(?s)no blend whose steps these are.*after_step: 3"),
        ({"after": 5, "skip_steps": "5-7"}, "step 5 is in the past"),
        ({"after": 5, "skip_steps": "9-7"}, "a range such as 7-9"),
        ({"after": 5, "skip_steps": 31}, "has 30 whole steps, and no step 31"),
        ({"after": 31, "steps": 40}, "no step 31"),
        ({"after": 30}, "nothing comes after it"),
        ({"after": 5, "seed": 1}, "seed was 1234, and is now 1"),
        ({"after": 5, **MEGATRON}, "megatron is new"),
        ({"after": 5, "origin": "blend.yaml"}, "comes back to"),
        ({"after": 5, "origin": "b"}, "is not a built blend"),
        ({"after": 5, "origin": "a" * 32}, "which is not a built blend"),
        ({"after": 5, "sources": {"b": "a"}}, "source b is not what the continued blend drew"),
        ({"after": 5, "sources": {"d": "b/part1"}}, "has as b, so its samples would repeat"),
        (
            {"after": 30, "steps": 60, "sources": {"b": {"path": "b", "max_epochs": 2}}},
            "2.03 epochs",
        ),
        ({"exclude": [{"source": "b", "documents": 60}]}, "documents 0 to 59, and no 60"),
        ({"exclude": [{"source": "b", "documents": "0-59"}]}, "source b is empty"),
        ({"exclude": "in.jsonl:3"}, "(?s)no document is known.*did not tokenize"),
    ],
)
def test_refusals(config, settings, message):
    build_blend(config("old.yaml"))
    with pytest.raises(DprepError, match=message):
        build_blend(config(**settings))


def test_megatron_trains_on_a_source_that_has_grown(tmp_path):
    numbered_source(tmp_path / "old", [9] * 24, shards=2)
    numbered_source(tmp_path / "new", [9] * 24, first=100)
    settings = {"global_batch_size": BATCH, "split": "3,1"} | MEGATRON
    first = build_blend(blend_config(tmp_path, steps=20, sources={"a": "old"}, **settings))
    settings["continue"] = {"from": first.path, "after_step": 9}
    report = build_blend(
        blend_config(tmp_path, steps=20, sources={"a": ["new", "old"]}, **settings)
    )
    rows = megatrons_rows(report)
    assert rows == rows_of(report.path)
    assert rows[:27] == rows_of(first.path)[:27]
    # The rest of the second epoch has each of the new shard's 20 samples once.
    assert len({row for row in rows[27:] if row[0] >= 100_000}) == 20
