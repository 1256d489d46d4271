import json
import os
import shutil
import subprocess
from collections import Counter
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dprep.formats.blend.built import find_blend
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.errors import DprepError
from dprep.preprocess import build_blend, inspect, plan_blend, tokenize
from tests.support import (
    DPREP,
    GPT2,
    blend_config,
    jsonl,
    megatron_shard,
    numbered_source,
    prose,
    stamps,
    visible_files,
    write,
)


def open_split(path, split="train"):
    blend, sources = find_blend(path)
    return SampleIndex(blend, sources or blend.current_sources(), split)


def windows_of(path, split="train"):
    index = open_split(path, split)
    return index.read(range(len(index)))[0].tolist()


SOURCES = st.lists(
    st.tuples(
        st.lists(st.integers(0, 25), min_size=10, max_size=40), st.integers(1, 4), st.integers(1, 9)
    ),
    min_size=1,
    max_size=3,
)


@settings(max_examples=25)
@given(SOURCES, st.integers(2, 12), st.integers(1, 400), st.none() | st.integers(1, 50))
def test_a_blends_promises(tmp_path, drawn, length, samples, eval_samples):
    shutil.rmtree(tmp_path)
    sources, lengths = {}, []
    for number, (sizes, shards, weight) in enumerate(drawn):
        lengths.append([20, *sizes, 20, 20])
        lengths[-1][len(lengths[-1]) * 7 // 10] = 20  # so that no split is empty
        numbered_source(tmp_path / f"s{number}", lengths[-1], shards, first=100 * number)
        sources[f"s{number}"] = {"path": f"s{number}", "weight": weight}
    settings = {"samples": samples, "split": "60,20,20", "eval_samples": eval_samples}
    config = blend_config(tmp_path, sequence_length=length, sources=sources, **settings)
    planned, report = plan_blend(config), build_blend(config)
    assert planned.splits == report.splits
    assert inspect(report.path, verify=True).verify.ok

    for split, low, high in ("train", 0, 6), ("valid", 6, 8), ("test", 8, 10):
        index = open_split(config, split)
        windows, streams = index.read(range(len(index)))
        for sample, window in enumerate(windows.tolist()):
            spans = index.spans(sample)
            tokens = [1000 * (100 * s + d) + o + at for s, d, o, n in spans for at in range(n)]
            assert tokens == window
            assert all(o + n == lengths[s][d] for s, d, o, n in spans[:-1])
            assert all(span.offset == 0 for span in spans[1:])
        asked = samples if split == "train" else eval_samples
        for number, (_, _, weight) in enumerate(drawn):
            own = windows[np.equal(streams, number)]
            first, last = (round(Fraction(edge, 10) * len(lengths[number])) for edge in (low, high))
            assert set((own // 1000 - 100 * number).flat) <= set(range(first, last))
            per_epoch = (sum(lengths[number][first:last]) - 1) // length
            share = Fraction(asked * weight, sum(w for _, _, w in drawn)) if asked else per_epoch
            assert abs(len(own) - share) < 1
            assert report.splits[split].sources[number].samples == len(own)
            for start in range(0, len(own), per_epoch):  # no label repeats within an epoch
                assert max(Counter(own[start : start + per_epoch, 1:].flat).values()) == 1


@pytest.fixture
def config(tmp_path):
    numbered_source(tmp_path / "a", [10] * 100, shards=3)
    numbered_source(tmp_path / "b", [7] * 100, first=100)

    def make(a=None, b=None, **settings):
        sources = {
            "a": {"path": "a", "weight": 3} | (a or {}),
            "b": {"path": "b", "weight": 1} | (b or {}),
        }
        return blend_config(tmp_path, **{"samples": 100, "sources": sources} | settings)

    return make


def test_every_epoch_is_shuffled_anew_and_a_longer_run_extends_a_shorter(config):
    build_blend(path := config(b={"weight": 0}, samples=3 * 124))
    windows = windows_of(path)
    epochs = [set(map(tuple, windows[start : start + 124])) for start in (0, 124, 248)]
    assert len(epochs[0] & epochs[1]) < 30 > len(epochs[1] & epochs[2])
    assert sum(a[-1] == b[0] for a, b in pairwise(windows)) < 15
    build_blend(path := config(b={"weight": 0}, samples=130))
    assert windows_of(path) == windows[:130]
    build_blend(path := config(b={"weight": 0}, samples=130, seed=1))
    assert windows_of(path) != windows[:130]


def test_the_order_for_a_known_config_never_changes(config):
    build_blend(path := config())
    assert [window[0] for window in windows_of(path)[:2]] == [73006, 101006]


def test_a_second_run_touches_nothing(dprep, config, tmp_path):
    first = dprep("blend", "build", path := config(), "--json").json
    assert os.listdir(tmp_path / "cache") == [first["key"]]
    before = stamps(tmp_path)
    second = dprep("blend", "build", path, "--json").json
    assert (first["built"], second["built"]) == (True, False)
    assert second["path"] == str(tmp_path / "cache" / first["key"])
    assert stamps(tmp_path) == before


def test_a_dry_run_says_whether_the_cached_blend_would_be_kept(dprep, config):
    command = "blend", "build", config()
    assert dprep(*command).out.startswith("Built")
    assert dprep(*command, "--dry-run").out.startswith("Cached:")
    assert dprep(*command, "--dry-run", "--overwrite").out.startswith("Would build")


def test_a_plan_writes_nothing(dprep, config, tmp_path):
    rows = [line.split() for line in dprep("blend", "plan", config()).out.splitlines()]
    assert ["a", "3", "1,000", "600", "75", "75.00%", "0.60"] in rows
    assert not (tmp_path / "cache").exists()
    size = plan_blend(config()).index_bytes
    arrays = list(Path(build_blend(config()).path).glob("*.npy"))
    assert size == sum(np.load(path).nbytes for path in arrays)


def test_unaffected_indices_are_reused(config, tmp_path):
    first = Path(build_blend(config()).path)
    assert build_blend(config(a={"weight": 2})).reused == 2
    numbered_source(tmp_path / "b", [9] * 90, first=100)
    changed = build_blend(config())
    assert changed.reused == 1
    linked = [path for path in Path(changed.path).glob("*.npy") if path.stat().st_nlink > 1]
    assert sorted(path.name for path in linked) == sorted(
        p.name for p in first.glob("*.npy") if p.stat().st_nlink == 3
    )
    shutil.rmtree(first)
    assert inspect(changed.path, verify=True).verify.ok


def test_damaged_indices_are_found_and_not_reused(config):
    first = build_blend(config())
    expected = windows_of(first.path)
    for path in Path(first.path).glob("*shuffle_index.npy"):
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert "checksum" in inspect(first.path, verify=True).verify.findings[0]
    assert build_blend(config(a={"max_epochs": 9})).reused == 0
    assert build_blend(config(), overwrite=True).built
    assert windows_of(first.path) == expected


def test_moving_the_tree_keeps_the_key_and_retokenizing_changes_it(tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(prose(50)))
    tokenize(corpus, tmp_path / "tree/web", tokenizer="bytes", shard_size=2000)
    first = build_blend(blend_config(tmp_path / "tree", samples=9, sources={"web": "web"}))
    expected = windows_of(first.path)
    moved = (tmp_path / "tree").rename(tmp_path / "moved [1]")
    assert not build_blend(moved / "blend.yaml").built
    assert windows_of(moved / "cache" / first.key) == windows_of(moved / "blend.yaml") == expected

    tokenize(corpus, moved / "web", tokenizer="bytes", eos=False, overwrite=True)
    with pytest.raises(DprepError, match=r"(?s)data of sources\.web has changed.*blend build"):
        find_blend(moved / "blend.yaml")
    assert not inspect(moved / "cache" / first.key, verify=True).verify.ok
    with pytest.raises(DprepError, match="source web"):
        windows_of(moved / "cache" / first.key)
    assert build_blend(moved / "blend.yaml").key != first.key


@pytest.mark.parametrize(
    "path", ["a/part*", "a/*.bin", "[a]", ["a/part0", "a/part1.idx", "a/part2"]]
)
def test_every_spelling_of_a_source_is_the_same_source(config, path):
    assert plan_blend(config(a={"path": path})).key == plan_blend(config()).key


def test_a_hit_records_where_a_source_has_moved(config, tmp_path):
    first = build_blend(config())
    (tmp_path / "b").rename(tmp_path / "c")
    assert not build_blend(config(b={"path": "c"})).built
    assert inspect(first.path, verify=True).verify.ok


def copied(folder):
    shutil.copytree(folder / "b", folder / "c")
    return {"split": "9,1", "b": {"path": ["b", "c"]}}


def test_weights_follow_sizes_if_left_out(config):
    report = plan_blend(config(sources={"a": "a", "b": "b"}, samples=170))
    assert [use.samples for use in report.splits["train"].sources] == [100, 70]


def test_a_weight_too_small_is_a_warning(config):
    [warning] = build_blend(path := config(b={"weight": 1e-9})).warnings
    assert "source b is too small" in warning
    assert max(map(max, windows_of(path))) < 100_000


def test_a_document_of_several_sequences_and_mixed_dtypes(config, tmp_path):
    megatron_shard(tmp_path / "b/part0", [[[1, 2], [3], [4, 5, 6, 7, 8, 9]], []], np.uint8)
    assert "dtype" in build_blend(path := config()).warnings[0]
    assert windows_of(path).count(list(range(1, 10))) == 25


def test_a_shard_that_a_source_lists_twice_is_a_warning(config, tmp_path):
    [warning] = plan_blend(config(b={"path": ["b", "b/*.bin"]})).warnings
    assert warning == f"source b repeats within each epoch: {tmp_path}/b/part0"


def unfinished(folder):
    tokenize(write(folder / "in.txt", "some text\n" * 9), folder / "c", tokenizer="bytes")
    (folder / "c/manifest.json").unlink()
    return {"b": {"path": "c/shard-*.bin"}}


def two_tokenizers(folder):
    tokenize(write(folder / "in.txt", "some text\n" * 9), folder / "c", tokenizer="bytes")
    return {"a": {"tokenizer": GPT2}, "b": {"path": "c"}}


def too_narrow(folder):
    megatron_shard(folder / "b/part9", [[[1] * 20]], np.uint8)
    return {"a": {"tokenizer": "bytes"}}


def later_floats(folder):
    megatron_shard(folder / "b/part9", [[[0.5] * 20]], np.float32)
    return {}


def cut_short(folder):
    os.truncate(folder / "b/part0.bin", 100)
    return {}


def wrong_length(folder):
    with open(folder / "b/part0.idx", "r+b") as index:
        index.seek(34 + 4 * 50)
        index.write(b"\x09")
    return {}


@pytest.mark.parametrize(
    ("arrange", "message"),
    [
        (unfinished, "source b: .* unfinished tokenize job"),
        (two_tokenizers, "different tokenizers: source a uses openai.*, and source b uses bytes"),
        (later_floats, "source b: .*part9.bin holds float32 values"),
        (too_narrow, "source b holds uint8, too narrow for a vocabulary of 257"),
        (copied, "could reach training"),
        (cut_short, "source b: .*part0.bin: its size is 100 bytes"),
        (wrong_length, "part0.idx: sequence 51 has the byte offset"),
        (lambda _: {"b": {"path": "nowhere"}}, "source b: .*nowhere does not exist"),
        (lambda _: {"b": {"max_epochs": 0.25}}, "source b would be seen for 0.29 epochs"),
        (lambda _: {"split": "1,999"}, "the train split of source . is empty"),
        (lambda _: {"split": "9,1", "b": {"path": "a/part2"}}, "could reach training"),
        (lambda _: {"samples": "1B"}, "the limit is 100,000"),
    ],
)
def test_refusals(config, tmp_path, arrange, message):
    with pytest.raises(DprepError, match=message):
        build_blend(config(**arrange(tmp_path)))
    assert not list(tmp_path.glob("cache/*/manifest.json"))


def test_one_tokenizer_in_two_forms_blends(config, tmp_path):
    from tokenizers import Tokenizer

    Tokenizer.from_pretrained(GPT2).model.save(str(tmp_path))
    assert plan_blend(config(a={"tokenizer": GPT2}, b={"tokenizer": "vocab.json"})).key


def test_two_builders_racing_both_succeed(config, tmp_path):
    command = [*DPREP, "blend", "build", config(samples=200_000), "--json"]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    reports = [json.loads(racer.communicate(timeout=120)[0]) for racer in racers]
    assert sorted(report["built"] for report in reports) == [False, True]
    assert inspect(reports[0]["path"], verify=True).verify.ok


def test_worker_processes_give_the_same_bytes(config, monkeypatch):
    alone = visible_files(Path(build_blend(config(), workers=1).path))
    monkeypatch.setattr("dprep.preprocess.indexing.tasks.ONE_PROCESS_BYTES", 0)
    assert visible_files(Path(build_blend(config(), workers=4, overwrite=True).path)) == alone
