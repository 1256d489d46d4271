"""What every command has in common: numbers, shared flags, help and usage errors."""

import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dprep.formats.base.units import parse_count
from tests.cli.commands import COMMANDS
from tests.support import jsonl, write

each_command = pytest.mark.parametrize("command", COMMANDS)
# With these, parsing gets as far as the flag under test.
NEEDED = {
    "tokenize": "a -o b --tokenizer bytes",
    "convert": "a -o b",
    "blend diff": "a b",
    "criteo convert": "a -o b",
    "speech build": "a --world-size 1",
    "megatron preprocess-data": "--input a --output-prefix b --tokenizer-type c",
    "megatron merge-datasets": "--input a --output-prefix b",
}


def line(command, *more):
    return [*command.split(), *NEEDED.get(command, "a").split(), *more]


@given(st.integers(0, 10**12))
def test_a_count_reads_the_same_however_it_is_written(number):
    spellings = f"{number}000", f"{number * 1000:_}", f"{number * 1000:,}", f"{number}e3"
    assert {parse_count(text) for text in (*spellings, f"{number}k")} == {number * 1000}


@pytest.mark.parametrize("text", ["", "-1", "1.5", "1,5", "1e-1", "5kB", "0x10", "1e999", "50%"])
def test_what_is_no_count(text):
    assert parse_count(text) is None


@pytest.mark.parametrize("limit", ["1200", "1_200", "1,200", "1.2e3", "1.2k"])
def test_flags_take_counts_as_configs_do(dprep, tmp_path, limit):
    source = write(tmp_path / "in.jsonl", jsonl("a" * 1300))
    flags = "-o", tmp_path / "out", "--tokenizer", "bytes", "--json"
    assert dprep("tokenize", source, *flags, "--limit", limit).json["documents"] == 1200
    assert dprep("inspect", tmp_path / "out", "--doc", "1k").out.startswith("Document 1000\n")


@each_command
def test_every_count_is_parsed_alike(dprep, command):
    help = dprep(*command.split(), "--help").out.partition("\ntokenizer:")[0]
    for flag in set(re.findall(r"^  (--[a-z-]+) N(?: |$)", help, re.MULTILINE)):
        code, _, err = dprep(*line(command, flag, "1.5"))
        assert (code, "expected a whole number from" in err, flag in err) == (2, True, True), flag


def test_steps_may_be_pasted_as_they_are_printed(dprep):
    assert "--step 41200:41000: the last" in dprep("inspect", "a", "--step", "41,200:41k").err


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ("-oc", True),
        ("-qo c", True),
        ("--output=b", False),
        ("--text-key -o", False),
        ("-- -oc", False),
    ],
)
def test_a_repeat_is_found_however_it_is_spelt(dprep, tmp_path, monkeypatch, flags, warns):
    monkeypatch.chdir(tmp_path)
    ran = dprep(*line("tokenize", *flags.split()))
    assert (ran.code, "--output is given more than once" in ran.err) == (1, warns)


def test_a_name_that_is_not_utf8_reaches_the_command(dprep, tmp_path):
    ran = dprep("inspect", write(tmp_path / os.fsdecode(b"caf\xe9.jsonl"), jsonl("a")))
    assert ran.err.endswith("caf\\udce9.jsonl' is not UTF-8\nRename the file.\n")


def test_shared_flags_are_everywhere():
    for command, flags in COMMANDS.items():
        assert flags >= {"--json", "--quiet", "-q", "--help", "-h"}, command
        if "--overwrite" in flags:
            assert flags >= {"--dry-run", "--workers"}, command


@each_command
def test_help_fits_a_terminal(dprep, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    code, help, _ = dprep(*command.split(), "-h")
    assert code == 0
    assert help.lower().startswith(f"usage: dprep {command} ")
    assert not [line for line in help.splitlines() if len(line) > 80 and "--disable" not in line]
    if command != "cache ls":
        assert dprep(*command.split()) == (2, "", help)


@pytest.mark.parametrize("group", ["", "blend", "cache", "criteo", "speech", "megatron"])
def test_no_summary_of_a_command_is_cut_short(dprep, group, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in dprep(*group.split(), "-h").out.split("Commands:")[1]


@each_command
def test_bad_usage_is_two_lines_or_one_object(dprep, command):
    ran = dprep(*line(command, "--json", "--quiet=3"))
    assert ran.code == 2
    assert re.fullmatch(rf"error: [a-z].*--quiet.*\nSee `dprep {command} --help`.\n", ran.err)
    assert ran.json["complete"] is False


@pytest.mark.parametrize(
    "url", ["s3://id:hunter2@b/k", "s3://id:a/hunter2@b", "https://b/k?X-Amz-Signature=hunter2"]
)
@pytest.mark.parametrize(
    "before",
    [
        [],
        line("blend build"),
        line("tokenize", "--limit"),
        line("tokenize", "--format"),
        line("tokenize", "--shard-size"),
        line("inspect", "--step"),
        line("megatron merge-datasets"),
    ],
    ids=" ".join,
)
def test_a_usage_error_repeats_no_credentials(dprep, before, url, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "a", "text").parent)
    code, out, err = dprep(*before, url, "--json")
    assert code == 2
    assert "hunter2" not in out + err
