"""What may not be meant is said, and what is advised works."""

import gc
import json
import os
import subprocess
from contextlib import suppress

import pytest

from dprep.formats.errors import InputError
from dprep.preprocess import convert
from tests.criteo_support import write_days
from tests.cures import unknown_flags
from tests.support import DPREP, GPT2, jsonl, prose, read_texts, write

BYTES = "--tokenizer", "bytes"
NULL = "--tokenizer-type", "NullTokenizer", "--vocab-size", "99"


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "é.jsonl", '{"text": "1 2", "title": "3"}\n')


@pytest.mark.parametrize(
    ("flags", "named", "text"),
    [
        ("--text-key text --text-key=title", "--text-key", "3"),
        ("--no-eos --eos", "--eos/--no-eos", "1 2"),
        ("--text-key title --text-key title --eos --eos -q -q", None, "3"),
    ],
)
def test_the_last_of_a_repeated_flag_wins_with_a_warning(
    tmp_path, source, dprep, flags, named, text
):
    ran = dprep("tokenize", source, "-o", tmp_path / "out", *BYTES, *flags.split())
    warning = f"warning: {named} is given more than once, and only the last counts\n"
    assert (ran.err, read_texts(tmp_path / "out")) == (warning if named else "", [text])


def test_megatrons_flags_warn_of_repeats_too(tmp_path, source, dprep):
    command = "megatron", "preprocess-data", "--input", source, "--output-prefix", tmp_path / "x"
    ran = dprep(*command, *NULL, "--json-keys", "text", "--json-k", "title", "--vocab-size=99")
    assert ran.err == "warning: --json-keys is given more than once, and only the last counts\n"
    assert [path.name for path in tmp_path.glob("*.bin")] == ["x_title_document.bin"]


def test_an_empty_file_among_others_is_named(tmp_path, source, dprep):
    empty, ids = write(tmp_path / "part-2", b""), write(tmp_path / "ids", '{"input_ids": [1]}\n')
    for name, *words in (("tokenize", source, *BYTES), ("convert", ids)):
        ran = dprep(name, empty, *words, "-o", tmp_path / name)
        assert (ran.code, f"empty, as after a failed download: {empty}" in ran.err) == (0, True)
    ran = dprep("criteo", "convert", *write_days(tmp_path, [3]), empty, "-o", tmp_path / "days")
    assert str(empty) in ran.err


def test_a_doubled_bos_or_eos_is_counted(tmp_path, dprep):
    mark = "<|endoftext|>"
    source = write(tmp_path / "a.jsonl", jsonl([f"{mark}a{mark}", f"b{mark}", f"c{mark}c", ""]))
    command = "tokenize", source, "-o", tmp_path / "out", "--tokenizer", GPT2, "--overwrite"
    _, bos, eos = dprep(*command, "--bos", "--json").json["warnings"]
    assert ("BOS is doubled in 1 document" in bos, "--no-bos" in bos) == (True, True)
    assert ("EOS is doubled in 2 documents" in eos, "--no-eos" in eos) == (True, True)
    assert "doubled" not in dprep(*command, "--no-bos", "--no-eos").err


def test_the_summary_says_what_nanotron_must_be_given(tmp_path, source, dprep, sentencepiece_model):
    folder = write(tmp_path / "llama/tokenizer.model", sentencepiece_model.read_bytes()).parent
    first = "tokenize", source, "--tokenizer", os.path.relpath(folder)
    for name, *words in (first, ("convert", tmp_path / "tokenize")):
        ran = dprep(name, *words, "-o", tmp_path / name, "--format", "nanotron")
        stated = (tmp_path / name / "shard-00000.ds.metadata").read_text().partition("|")[0]
        assert f"set tokenizer_name_or_path: {stated}\n" in ran.out


@pytest.mark.parametrize("good", [0, 60_000])
def test_no_key_is_published_while_another_is_missing(tmp_path, dprep, good):
    lines = (json.dumps({"q": "1 2 3 4 5 6", "a": "7"}) + "\n") * good
    source = write(tmp_path / "a.jsonl", lines + '{"q": "1"}\n')
    command = "megatron", "preprocess-data", "--input", source, *NULL, "--json-keys", "q", "a"
    command += "--output-prefix", tmp_path / "out/x", "--workers", "1"
    ran = dprep(*command)
    assert f"line {good + 1}: there is no key 'a'" in ran.err
    assert ran.err.endswith("Name the key that holds the text with --json-keys.\n")
    assert not list(tmp_path.glob("out/[!.]*"))
    write(source, lines + '{"q": "1", "a": "2"}\n')
    assert dprep(*command).code == 0
    assert len(list(tmp_path.glob("out/*.idx"))) == 2


def test_preprocess_data_has_its_own_flag_for_the_format(tmp_path, dprep):
    table = write(tmp_path / "q.csv", 'id,text\n1,"List\n2, eggs\n3, milk"\n4,four\n')
    command = "megatron", "preprocess-data", "--input", table, "--output-prefix", tmp_path / "x"
    command += "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", GPT2, "--json"
    assert "--read-as csv" in dprep(*command).json["cure"]
    assert dprep(*command, "--read-as", "csv").json["outputs"]["text"]["documents"] == 2


def test_a_merge_names_the_folders_that_it_leaves_out(tmp_path, source, dprep):
    for folder in ("n", "n/more"):
        dprep("tokenize", source, "-o", tmp_path / folder, *BYTES)
    merge = "megatron", "merge-datasets", "--input", tmp_path / "n"
    ran = dprep(*merge, "--output-prefix", tmp_path / "all")
    assert "n/more is another job's, and was left out" in ran.err
    assert ran.err == dprep("inspect", tmp_path / "n").err


def test_a_dry_run_fails_on_an_output_that_cannot_be_made(source, dprep):
    ran = dprep("tokenize", source, "-o", source / "out", *BYTES, "--dry-run")
    assert (ran.code, "is not a folder that you can write to" in ran.err) == (1, True)


def test_the_check_of_cures_can_fail(tmp_path, source, wrong_cures, monkeypatch):
    monkeypatch.setattr("dprep.formats.errors.reword", lambda text, flags: text)
    with suppress(InputError):
        convert(write(tmp_path / "ids.jsonl", "<html>"), tmp_path / "out")
    gc.collect()
    assert "--input-format" in wrong_cures.pop()
    cure = "Pass --text-key, or --workers 2. Run `dprep inspect out --verify --part 1`."
    assert unknown_flags("convert", cure) == {"--text-key", "--part"}


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_job_is_done_with_its_streams_closed(tmp_path, closing):
    source = write(tmp_path / "a.jsonl", jsonl(prose(50)) + b"{broken\n")
    words = ["tokenize", source, "-o", tmp_path / "out", *BYTES, "--on-error=skip"]
    ran = subprocess.run(["sh", "-c", f'exec "$@" {closing}', "-", *DPREP, *words])
    assert (ran.returncode, read_texts(tmp_path / "out")) == (0, prose(50))


def test_an_ascii_locale_reaches_every_file(tmp_path, source):
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    out, page = tmp_path / "tökens", tmp_path / "päge.html"
    for words in (("tokenize", source, "-o", out, *BYTES), ("inspect", out, "--html", page)):
        subprocess.run([*DPREP, *words], env=environment, check=True, capture_output=True)
    assert "tökens" in page.read_text()
