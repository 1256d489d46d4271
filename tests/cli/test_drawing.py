"""Users' text comes out as it went in, in a pipe, an ASCII stream and a terminal."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dprep.cli.drawing import columns, highlight, table, tree
from dprep.preprocess import build_blend, tokenize
from tests.support import DPREP, blend_config, jsonl, numbered_source, write

MARKUP = "[bold]x[/]", "[link=a]b", ":smile:", "https://a.b/c", "a\\[b]"
# Each asks for colour, or for a narrow page.
PERSUASION = {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "COLUMNS": "20", "TERM": "xterm-256color"}


def environment(**more):
    return {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | more


def in_a_terminal(*arguments, **variables):
    terminal, its_end = pty.openpty()
    variables = environment(**PERSUASION, PYTHONIOENCODING="utf-8", **variables)
    with subprocess.Popen([*DPREP, *arguments], stdout=its_end, env=variables) as process:
        os.close(its_end)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(terminal, 4096):
                shown += chunk
    os.close(terminal)
    assert process.returncode == 0
    return shown.decode().replace("\r\n", "\n")


@pytest.mark.parametrize("name", MARKUP)
def test_a_cell_is_never_markup(name):
    assert table([(name, name)]) == f"  {name}  {name}"
    assert tree([name], [[[name]]]) == [[name], [f"`- {name}"]]
    assert highlight(name * 2, [(0, len(name))]) == f"⟦{name}⟧{name}"


@given(st.text(st.characters() | st.sampled_from(" \u2028\u200d\ufe0f❤日")))
@example("one two\u2028three four")
def test_no_cell_is_broken_or_cut(text):
    assert re.fullmatch(r"  a  <[^\n]*>\n  b  x", table([("a", f"<{text}>"), ("b", "x")]))


def test_control_characters_are_spelt_out_and_keep_the_columns_straight():
    assert columns([["\x1b[2J\r\n\t\x07\u202e", 1], ["a", 1000]]).split("\n") == [
        r"  \x1b[2J\r\n\t\x07\u202e      1",
        r"  a                        1,000",
    ]


def test_wide_characters_keep_the_columns_straight():
    assert columns([["日本", 1], ["abcde", 2]]) == "  日本   1\n  abcde  2"


def test_a_source_named_like_markup(tmp_path, dprep):
    numbered_source(tmp_path / "a", [9] * 20)
    sources = {name: {"path": "a"} for name in MARKUP}
    config = blend_config(tmp_path, sources=sources, global_batch_size=2, steps=10)
    build_blend(config, workers=1)
    for shown in (dprep("inspect", config).out, in_a_terminal("inspect", config)):
        assert set(re.findall(r"^  \S[-─] (\S+) ", shown, re.MULTILINE)) == set(MARKUP)
        assert "\x1b" not in shown
    assert "└─ " in shown
    assert "█" * 40 in shown


def test_a_log_gets_long_paths_and_documents_whole(tmp_path):
    text = "a\tlong  line " * 100
    source = write(tmp_path.joinpath(*["a long é name " * 10 + "x"] * 10, "a.jsonl"), jsonl([text]))
    tokenize(source, tmp_path / "out", tokenizer="bytes", workers=1)
    variables = environment(**PERSUASION, PYTHONIOENCODING="ascii")
    command = [*DPREP, "inspect", tmp_path / "out", "--doc", "0"]
    shown = subprocess.check_output(command, env=variables).decode("ascii")
    escaped = str(source).replace("é", r"\xe9")
    assert f"\n  source  {escaped}, line 1\n" in shown
    assert shown.endswith(f"\n\n{text}<eos>\n")
    assert "\x1b" not in shown


def test_only_a_terminal_gets_colour_and_not_under_no_color(tmp_path, dprep):
    ids = '{"input_ids": [97, 98, 99], "loss_mask": [0, 1, 0]}\n'
    out = tmp_path / "out"
    dprep("convert", write(tmp_path / "ids.jsonl", ids), "-o", out, "--tokenizer", "bytes")
    command = "inspect", out, "--doc", "0"
    assert in_a_terminal(*command).endswith("\na\x1b[1;32m⟦b⟧\x1b[0mc\n")
    piped = subprocess.check_output([*DPREP, *command], env=environment(**PERSUASION), text=True)
    assert piped.endswith("\na⟦b⟧c\n")
    assert in_a_terminal(*command, NO_COLOR="1") == piped
