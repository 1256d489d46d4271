"""Whatever a command is pointed at, every byte that dprep did not write is still there after it."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from dprep.formats.errors import InputError, OutputError
from dprep.preprocess import Progress, build_blend, convert, inspect, merge_datasets, tokenize
from tests.criteo_support import write_days
from tests.speech_support import speech_config, stated
from tests.support import (
    blend_config,
    jsonl,
    megatron_shard,
    prose,
    read_texts,
    visible_files,
    write,
)

BYTES = "--tokenizer", "bytes"
NULL = "--tokenizer-type", "NullTokenizer", "--vocab-size", "99"
KEYS = "text", "text", "txt"
FOLDERS = "in", "in/sub", "out", "link", "."
STRANGERS = (
    *("notes.txt", "extra.jsonl", "rejects.jsonl", "manifest.json", "page.html"),
    *("shard-00000.jsonl", "shard-00001.bin", "shard-00000.ds", "day_0_dense.npy"),
    *("old.bin", "all.bin", "x_text_document.idx", "dprep-tokenizer.json"),
)


def files_under(root):
    paths = (path for path in root.rglob("*") if path.is_file() and "link" not in path.parts)
    return {path: path.read_bytes() for path in paths}


def command_line(name, root, rng):
    """With an output that is inside its inputs, beside them, above them, or one of them."""
    inputs = root / rng.choice(["in", "in", *FOLDERS[:-1]])
    out = root / rng.choice(["out", *FOLDERS])
    texts, skip = rng.choice([inputs / "*.jsonl", inputs / "a.jsonl"]), ["--on-error", "skip"]
    shards = rng.choice([inputs, inputs / "old", inputs / "old"])
    training = "--seq-length 2 --split 1,0,0 --global-batch-size 1 --train-iters 2 --eval-iters 0"
    words = {
        "tokenize": [texts, "-o", out, *BYTES, *skip, "--text-key", rng.choice(KEYS)],
        "convert": [shards, "-o", out, *BYTES, "--format", rng.choice(["jsonl", "nanotron"])],
        "criteo convert": [root / "in/day_[01]", "-o", out, "--ids", "raw"],
        "megatron merge-datasets": [
            *("--input", inputs, "--output-prefix", out / rng.choice(["old", "all"]))
        ],
        "megatron preprocess-data": ["--input", texts, "--output-prefix", out / "x", *NULL, *skip],
        "megatron prepare-cache": [
            *("--data-path", root / "in/old", "--data-cache-path", out, *NULL, *training.split())
        ],
        "blend build": [blend_config(root, samples=2, cache_dir=str(out), sources={"a": "in/old"})],
        "speech build": [root / "speech.yaml", "--world-size", "1"],
        "cache rm": [out, "--all"],
        "inspect": [inputs / "a.jsonl", "--html", out / rng.choice(["page.html", "a.jsonl"])],
    }[name]
    if name not in ("cache rm", "inspect"):
        words += ["--workers", "1", *["--overwrite"] * (rng.random() < 0.7)]
    return [*name.split(), *words]


COMMANDS = [
    *("tokenize", "convert", "criteo convert", "blend build", "speech build", "cache rm"),
    *("megatron merge-datasets", "megatron preprocess-data", "megatron prepare-cache", "inspect"),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("favourite", COMMANDS)
def test_no_run_loses_what_dprep_did_not_write(tmp_path, dprep, favourite, seed):
    rng = random.Random(f"{favourite} {seed}")
    write(tmp_path / "in/a.jsonl", jsonl(["1 2 3", "4 5"]) + b"{broken\n" * (seed % 2))
    for name in ("old", "new"):
        megatron_shard(tmp_path / "in" / name, [[list(range(1, 40))]], np.uint16)
    write_days(tmp_path / "in", [3, 3])
    train = {"manifest_filepath": stated(tmp_path, [1, 2]), "batch_size": 1}
    speech_config(tmp_path, dprep={"cache_dir": str(tmp_path / "in")}, train_ds=train).rename(
        tmp_path / "speech.yaml"
    )
    (tmp_path / "link").symlink_to(tmp_path / "in")
    mine, codes = files_under(tmp_path), []
    for step in range(12):
        # A stranger takes a free name, or is saved over a file that dprep wrote.
        path = (tmp_path / rng.choice(FOLDERS) / rng.choice(STRANGERS)).resolve()
        if step > 3 and (path.name != "old.bin" or not path.exists()):
            mine[path] = write(path, jsonl([f"{step} 7 7"])).read_bytes()
        words = command_line(rng.choice([favourite, favourite, *COMMANDS[:2]]), tmp_path, rng)
        codes.append(dprep(*words).code)
        now = files_under(tmp_path)
        assert {path: now.get(path) for path in mine} == mine, words
    assert 0 in codes, "no run wrote anything"


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "c/a.jsonl", jsonl(prose(20)))


@pytest.fixture
def out(tmp_path, source):
    tokenize(source, tmp_path / "out", tokenizer="bytes")
    return tmp_path / "out"


@pytest.mark.parametrize("inputs", ["*.jsonl", ""])
def test_another_commands_output_is_an_input_like_any_other(tmp_path, out, dprep, inputs):
    convert(out, text := tmp_path / "text", format="jsonl")
    write(text / "extra.jsonl", jsonl(["more"]))
    before = visible_files(text)
    ran = dprep("tokenize", text / inputs, "-o", text, *BYTES, "--overwrite")
    assert (ran.code, "shard-00000.jsonl is an input" in ran.err) == (1, True)
    assert visible_files(text) == before


def test_a_merge_replaces_only_its_own_output_whose_parts_remain(tmp_path):
    for token, name in enumerate(("old", "new")):
        megatron_shard(tmp_path / name, [[[token]]], np.uint16)
    with pytest.raises(InputError, match="old is one of the shards to merge"):
        merge_datasets(tmp_path, tmp_path / "old", overwrite=True)
    assert merge_datasets(tmp_path, tmp_path / "all").documents == 2
    megatron_shard(tmp_path / "third", [[[1]]], np.uint16)
    assert merge_datasets(tmp_path, tmp_path / "all", overwrite=True).documents == 3
    megatron_shard(tmp_path / "old", [[[5]]], np.uint16)
    with pytest.raises(InputError, match=r"merged from .*old\.bin, which is no longer among"):
        merge_datasets(tmp_path, tmp_path / "all", overwrite=True)
    assert inspect(tmp_path / "all").documents == 3


@pytest.mark.parametrize("flags", [(), ("--on-error", "skip"), ("--part", "1/2")])
@pytest.mark.parametrize("how", ["--overwrite", "--dry-run"])
@pytest.mark.parametrize("command", ["tokenize", "convert", "criteo"])
def test_a_job_that_fails_on_its_first_records_costs_nothing(
    tmp_path, source, out, dprep, command, how, flags
):
    ids = write(tmp_path / "ids.jsonl", '{"input_ids": [1, -5]}\n')
    [day] = write_days(tmp_path, [40])
    day.write_text(day.read_text().replace("\n", "z\n", 40 if "skip" in flags else 1))
    words = {
        "tokenize": ["tokenize", source, *BYTES, "--text-key", "txt"],
        "convert": ["convert", ids],
        "criteo": ["criteo", "convert", day],
    }[command]
    before = visible_files(out)
    ran = dprep(*words, "-o", out if how == "--overwrite" else tmp_path / "new", how, *flags)
    assert (ran.code, ", line 1" in ran.err) == (1, True), ran.err
    assert visible_files(out) == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("state", ["finished", "failed", "edited", "edited in place"])
def test_a_users_rejects_file_is_kept(tmp_path, source, state):
    out, rejects = tmp_path / "out", tmp_path / "out/rejects.jsonl"
    if state != "finished":
        write(source, source.read_bytes() + b"{broken\n")
    options = {"tokenizer": "bytes", "shard_size": "1kB", "workers": 1}
    if state == "failed":
        with pytest.raises(InputError):
            tokenize(source, out, **options)
    else:
        tokenize(source, out, **options, on_error="skip")
    mine = rejects.read_bytes().upper() if state == "edited in place" else b"mine\n"
    write(rejects, mine)
    if state == "finished":
        assert not tokenize(source, out, **options).built
    with pytest.raises(OutputError, match=r"rejects\.jsonl is in the way"):
        tokenize(source, out, **options, on_error="skip", overwrite=True)
    assert rejects.read_bytes() == mine


@pytest.mark.parametrize("name", ["rejects.jsonl", "shard-00000.idx"])
def test_a_file_that_appears_mid_run_is_kept(tmp_path, source, dprep, name):
    class Meddler(Progress):
        def advance(self, amount):
            write(tmp_path / "out" / name, "mine")

    try:
        tokenize(source, tmp_path / "out", tokenizer="bytes", progress=Meddler())
    except OutputError as error:
        assert f"{name} is in the way" in error.message  # noqa: PT017
    assert (tmp_path / "out" / name).read_text() == "mine"


@pytest.mark.parametrize(
    "options", [{}, {"overwrite": True}, {"overwrite": True, "eos": False, "part": "0/1"}]
)
@pytest.mark.parametrize("change", [bytes.upper, lambda data: data[2:], lambda data: data * 2])
def test_a_changed_shard_is_the_users(source, out, change, options):
    (out / "shard-00000.idx").unlink()
    mine = change((shard := out / "shard-00000.bin").read_bytes())
    write(shard, mine)
    with pytest.raises(OutputError, match=r"00\.bin is in the way"):
        tokenize(source, out, tokenizer="bytes", **options)
    assert shard.read_bytes() == mine


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_copy_that_was_cut_short_is_made_again(tmp_path, out, overwrite):
    convert(out, text := tmp_path / "text", format="jsonl")
    copy = shutil.copytree(text, tmp_path / "copy", copy_function=shutil.copy)
    os.truncate(copy / "shard-00000.jsonl", 100)
    assert convert(out, copy, format="jsonl", overwrite=overwrite).built
    assert visible_files(copy) == visible_files(text)


def test_a_later_file_is_tried_too(source, out):
    write(source, jsonl(prose(30_000)))
    before, other = visible_files(out), write(source.with_name("z.jsonl"), jsonl("x", key="body"))
    for options in ({"overwrite": True}, {"overwrite": True, "dry_run": True}):
        with pytest.raises(InputError, match=r"z\.jsonl, line 1"):
            tokenize([source, other], out, tokenizer="bytes", **options)
    assert visible_files(out) == before


def test_every_key_is_tried_before_the_first_is_replaced(tmp_path, dprep):
    source = write(tmp_path / "a.jsonl", '{"q": "1", "a": "2"}\n')
    command = "megatron", "preprocess-data", "--input", source, *NULL, "--json-keys", "q", "a"
    command += "--output-prefix", tmp_path / "out/x", "--overwrite"
    dprep(*command)
    before = visible_files(tmp_path / "out")
    for record in ('{"q": "word", "a": "3"}', '{"q": "3", "a": "word"}'):
        write(source, record)
        assert (dprep(*command).code, visible_files(tmp_path / "out")) == (1, before)


def test_an_emptied_input_replaces_nothing(source, out, dprep):
    before, again = visible_files(out), ("tokenize", write(source, ""), "-o", out, *BYTES)
    assert "--overwrite" not in dprep(*again).err
    assert (dprep(*again, "--overwrite").code, visible_files(out)) == (1, before)


def test_removing_a_blend_keeps_what_was_saved_over_its_array(tmp_path, out, dprep):
    config = blend_config(tmp_path, samples=9, sources={"a": str(out)})
    mine = write(next(Path(build_blend(config).path).glob("*.npy")), "mine" * 999)
    assert "stays" in dprep("cache", "rm", config).err
    assert list(mine.parent.iterdir()) == [mine]


def test_files_without_a_record_are_replaced_by_the_same_bytes(source, out, sentencepiece_model):
    tokenize(source, out, tokenizer=sentencepiece_model, overwrite=True)
    before = visible_files(out)
    (out / "manifest.json").unlink()
    shutil.rmtree(out / ".dprep/receipts")
    assert tokenize(source, out, tokenizer=sentencepiece_model).built
    assert visible_files(out) == before


def test_overwrite_leaves_the_tokenizer_that_the_command_names(source, out, sentencepiece_model):
    tokenize(source, out, tokenizer=sentencepiece_model, overwrite=True)
    write(source, jsonl(prose(30_000)) + b"{broken\n")
    with pytest.raises(InputError, match="line 30001"):
        tokenize(source, out, tokenizer=out / "dprep-tokenizer.model", overwrite=True)
    assert visible_files(out) == {"dprep-tokenizer.model": sentencepiece_model.read_bytes()}


def test_overwrite_is_not_advised_over_what_cannot_be_made_again(tmp_path, source, out, dprep):
    again = "tokenize", write(tmp_path / "b.jsonl", jsonl(["other"])), "-o", out, *BYTES
    assert "pass --overwrite" in dprep(*again).err
    source.unlink()
    refusal = dprep(*again).err
    assert ("a.jsonl is gone" in refusal, "--overwrite" in refusal) == (True, False)


def test_a_page_replaces_only_a_page_of_dpreps(tmp_path, out, dprep):
    page = write(tmp_path / "page.html", "<!DOCTYPE html>\n<p>mine</p>\n")
    assert [dprep("inspect", path, "--html", page).code for path in (page, out)] == [2, 2]
    assert page.read_text().endswith("mine</p>\n")
    page.unlink()
    assert [dprep("inspect", path, "--html", page).code for path in (out, out, page)] == [0, 0, 2]


def test_outputs_among_the_inputs_are_left_out_by_name(source, out, dprep):
    corpus = source.parent
    shutil.copytree(out, corpus / "tok")
    merge_datasets(out, corpus / "merged")
    ran = dprep("tokenize", corpus, "-o", corpus / "tok2", *BYTES)
    assert f"left out, as dprep's output: {corpus}/tok, {corpus}/merged" in ran.err
    assert read_texts(corpus / "tok2") == prose(20)
    ran = dprep("tokenize", corpus / "tok", "-o", corpus / "tok3", *BYTES)
    assert (ran.code, f"{corpus}/tok is dprep's output" in ran.err) == (1, True)
