"""Adding files to a finished output."""

import gzip
import json
import os
import random
import shutil
from functools import partial

import pytest

from dprep.formats.errors import DprepError
from dprep.preprocess import build_blend, inspect, inspect_document, tokenize
from tests.preprocess.blending.runs import documents_of, rows_of
from tests.support import blend_config, jsonl, prose, read_texts, visible_files, write


@pytest.fixture
def add(tmp_path):
    """Writes a file of some texts into raw/."""

    def add(name, count=20, tail=b""):
        texts = prose(count, seed=name)
        write(tmp_path / f"raw/{name}.jsonl", jsonl(texts) + tail)
        return texts

    return add


@pytest.fixture
def run(tmp_path):
    options = {"tokenizer": "bytes", "shard_size": "1kB", "workers": 1, "append": True}
    return partial(tokenize, inputs=tmp_path / "raw", output=tmp_path / "out", **options)


def shard_stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("shard*")}


@pytest.mark.parametrize("seed", range(4))
def test_only_new_files_are_tokenized_wherever_they_sort(tmp_path, add, run, seed):
    rng, texts, out = random.Random(seed), [], tmp_path / "out"
    for name in rng.sample("abcdef", 4):
        old, first = shard_stamps(out), len(texts)
        texts += add(name, rng.randint(1, 30))
        report = run(inputs=tmp_path / rng.choice(["raw", f"raw/{name}.jsonl"]))
        assert (report.documents, report.read, report.appended) == (
            len(texts),
            len(texts),
            bool(old),
        )
        assert old.items() <= shard_stamps(out).items()
        assert read_texts(out) == texts
        last = inspect_document(out, len(texts) - 1)
        assert (last.file, last.line) == (str(tmp_path / f"raw/{name}.jsonl"), len(texts) - first)
        if rng.random() < 0.5:
            shutil.rmtree(out / ".dprep")
    assert inspect(out, verify=True).verify.ok
    before = visible_files(out)
    assert not run().built
    assert not run(append=False).built
    assert visible_files(out) == before
    run(append=False, overwrite=True, shard_size="1MB")
    assert len(list(out.glob("*.bin"))) == 1


@pytest.mark.parametrize("format", ["nanotron", "npy", "fengshen"])
def test_every_format_in_parts(tmp_path, add, run, format):
    texts = add("a")
    run(format=format)
    texts += add("b")
    assert run(format=format, dry_run=True).plan.estimated_tokens > 0
    assert run(format=format, part="1/2").remaining
    assert inspect(tmp_path / "out").documents == 20
    assert run(format=format, part="0/2").documents == 40
    assert run(format=format, part="1/2").complete
    assert inspect_document(tmp_path / "out", 39).text.startswith(texts[39])
    assert inspect(tmp_path / "out", verify=True).verify.ok


def test_a_changed_old_file_or_option_is_refused_by_name(tmp_path, add, run):
    add("a", 2000), add("b")
    run(shard_size="1MB")
    add("c")
    before, run = visible_files(tmp_path / "out"), partial(run, shard_size="1MB")
    with pytest.raises(DprepError, match="--eos was"):
        run(eos=False)
    with pytest.raises(DprepError, match="pass --append"):
        run(append=False)
    os.utime(tmp_path / "raw/a.jsonl", (1, 1))
    with pytest.raises(DprepError, match=r"(?s)a.jsonl may have changed.*--ignore-mtime"):
        run()
    add("b", 21)
    with pytest.raises(DprepError, match=r"b\.jsonl changed in size"):
        run(ignore_mtime=True)
    assert visible_files(tmp_path / "out") == before


def test_an_old_file_is_known_after_it_has_moved(tmp_path, add, run):
    texts = add("a") + add("b")
    run()
    texts += add("c")
    moved = shutil.move(tmp_path / "raw", tmp_path / "moved")
    assert run(inputs=moved).appended == 1
    assert read_texts(tmp_path / "out") == texts
    write(moved / "b.jsonl.gz", gzip.compress((moved / "b.jsonl").read_bytes()))
    (moved / "b.jsonl").unlink()
    with pytest.raises(DprepError, match=r"b\.jsonl\.gz takes the place of"):
        run(inputs=moved)


def test_a_file_that_was_empty_is_new_once_it_is_filled(tmp_path, add, run):
    texts = add("a") + add("b", 0)
    run()
    texts += add("b")
    run(), run()
    assert read_texts(tmp_path / "out") == texts


def test_rejects_are_kept_together(tmp_path, add, run):
    add("a", tail=b"{\n")
    run(on_error="skip")
    add("b")
    assert run().rejected == 1
    add("c", 30, tail=b"{\n")
    with pytest.raises(DprepError, match=r"c\.jsonl, line 31"):
        run()
    report = run(on_error="skip")
    with open(report.rejects_file) as file:
        assert [json.loads(line)["line"] for line in file] == [21, 31]
    assert report.rejected == 2


@pytest.mark.parametrize("then", ["append", "overwrite"])
def test_an_unfinished_append_gives_way(tmp_path, add, run, then):
    texts = add("a")
    run()
    add("c", 60)
    run(part="0/2")
    (tmp_path / "raw/c.jsonl").unlink()
    texts += add("b", 3)
    run(append=then == "append", overwrite=then == "overwrite")
    assert read_texts(tmp_path / "out") == texts


def test_an_unfinished_job_is_finished_first(tmp_path, add, run):
    texts = add("b")
    run(part="0/2")
    done = shard_stamps(tmp_path / "out")
    texts += add("a")
    assert run().appended == 1
    assert done.items() <= shard_stamps(tmp_path / "out").items()
    assert read_texts(tmp_path / "out") == texts


def test_earlier_blends_still_open_and_can_be_continued(tmp_path, add, run):
    add("m", 200)
    run()
    settings = {"sources": {"a": "out"}, "holdout": "10%", "global_batch_size": 4}
    first = build_blend(blend_config(tmp_path, steps=50, **settings))
    rows, held_out = rows_of(first.path), documents_of(first.path, "valid")
    add("a", 200)
    run()
    assert rows_of(first.path) == rows
    assert inspect(first.path, verify=True).verify.ok
    settings["continue"] = {"from": first.path, "after_step": 25}
    second = build_blend(blend_config(tmp_path, steps=100, **settings))
    assert not second.warnings
    assert rows_of(second.path)[:100] == rows[:100]
    trained = documents_of(second.path)
    assert max(number for _, number in trained) >= 200
    assert not trained & held_out


def test_a_file_that_moved_and_grew_is_not_taken_for_new(tmp_path, add, run):
    add("a", 2000)
    run(shard_size="1MB")
    add("a", 2000, tail=jsonl(["more"]))
    with pytest.raises(DprepError, match=r"moved/a\.jsonl takes the place of"):
        run(inputs=shutil.move(tmp_path / "raw", tmp_path / "moved"), shard_size="1MB")


def test_new_files_need_not_have_a_key_that_the_old_have(tmp_path, add, run):
    add("a", tail=b'{"text": "kept", "score": 3}\n')
    run(where="score > 1")
    add("b")
    report = run(where="score > 1")
    assert (report.documents, report.filtered) == (1, 40)
    assert report.warnings == ["no record of the new files passed the filter"]


def test_the_manifest_names_every_release_that_made_a_shard(tmp_path, add, run, monkeypatch):
    for name, release in zip("abc", ["2.0", "3.0", "2.0"], strict=True):
        monkeypatch.setattr("importlib.metadata.version", lambda _, release=release: release)
        add(name)
        run()
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["contents"]["versions"] == {"dprep": "2.0 and 3.0"}
