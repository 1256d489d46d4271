"""`dprep tokenize --chat`, from files to shards, and `inspect --doc` of them."""

import csv
import io
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dprep.formats.errors import OutputError, TokenizerError
from dprep.preprocess import inspect, inspect_document, tokenize
from tests import chat_support as chat
from tests.chat_support import (
    as_lines,
    assistant,
    call,
    documents,
    marked,
    saved_tokenizer,
    stock,
    texts,
    user,
)
from tests.support import read_ids, shared, visible_files, write

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIR = {"messages": [user("a"), assistant("b")]}


@pytest.mark.parametrize("format", ["megatron", "nanotron", "fengshen", "npy"])
def test_shards_hold_the_ids_and_masks_of_transformers(run, format):
    records = list(chat.conversations(12, tools=True))
    report = run(records, format=format, shard_size="2KB", workers=1)
    theirs = chat.transformers_tokenizer(chat.small_tokenizer())
    expected = [chat.transformers_result(theirs, record, marked("chatml")) for record in records]
    assert [(document.ids, document.loss_mask) for document in documents(report)] == expected
    assert report.trained_tokens == sum(sum(mask) for _, mask in expected)
    assert report.shards > 1
    assert inspect(report.path, verify=True).verify.ok


def test_a_published_tokenizer_gives_what_auto_tokenizer_does(run, tmp_path):
    from transformers import AutoTokenizer

    records = [*chat.conversations(40, tools=False), {"messages": [assistant("a\n\n5")]}]
    report = run(records, SMOL)
    theirs = AutoTokenizer.from_pretrained(SMOL)
    expected = [theirs.apply_chat_template(record["messages"])["input_ids"] for record in records]
    assert read_ids(tmp_path / "out") == expected
    assert report.engine == "numba"
    assert "splits text differently from the saved tokenizer" in report.warnings[0]
    last = inspect_document(report.path, 40)
    assert [last.text[start:end] for start, end in last.trained_spans] == ["a\n\n5<|im_end|>"]


def test_installing_transformers_is_named_and_a_flag_pins_the_ids(run, tmp_path, monkeypatch):
    source = write(tmp_path / "in.jsonl", as_lines([{"messages": [assistant("a\n\n5")]}]))
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "transformers", None)
        run(source, SMOL)
        with pytest.raises(TokenizerError, match="pip install transformers"):
            run(source, SMOL, chat_tokenizer="transformers")
    saved = read_ids(tmp_path / "out")
    with pytest.raises(OutputError, match=r"transformers is installed.*--chat-tokenizer saved"):
        run(source, SMOL, overwrite=False)
    assert not run(source, SMOL, overwrite=False, chat_tokenizer="saved").built
    assert not run(source, SMOL, chat_tokenizer="transformers").warnings
    assert read_ids(tmp_path / "out") != saved


def test_workers_give_the_same_bytes(run, tmp_path, chatml):
    records = list(chat.conversations(12, tools=True))
    run(records, shard_size="2KB", workers=1)
    alone = visible_files(tmp_path / "out")
    options = {"tokenizer": chatml, "chat": True, "shard_size": "2KB", "workers": 2}
    tokenize(tmp_path / "in.jsonl", tmp_path / "two", **options)
    shards = {name: data for name, data in alone.items() if name.startswith("shard")}
    assert shards.items() <= visible_files(tmp_path / "two").items()


@pytest.mark.parametrize(
    ("name", "count", "trained"),
    [
        ("fastchat/dummy_conversation.json", 500, "I am Vicuna"),
        ("llamafactory/alpaca_en_demo.json", 999, "Making crepes is"),
        ("llamafactory/glaive_toolcall_en_demo.json", 300, "Of course! I can help"),
        ("llamafactory/v1_sft_demo.jsonl", 500, "Hello! I am {{name}}"),
        ("llamafactory/reason_tool_use_demo_50.jsonl", 50, "<think>\nOkay, the user"),
    ],
)
def test_public_samples(run, tmp_path, name, count, trained):
    report = run(shared(f"chat/{name}"), chat_template=write(tmp_path / "t", stock("qwen-3")))
    first = inspect_document(report.path, 0)
    assert report.documents == count
    assert trained in first.text[slice(*first.trained_spans[0])]


def test_tables_give_what_json_does(run, tmp_path):
    calling = assistant(None, tool_calls=[call(q="x"), call(n=1)], loss_weight=1.0)
    records = [{"messages": [user("a"), calling], "tools": '[{"name": "f"}]'}, PAIR | {"tools": ""}]
    expected = texts(run(records))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "in.parquet")
    assert texts(run(tmp_path / "in.parquet")) == expected
    assert texts(run(write(tmp_path / "in.json", json.dumps(records, indent=1)))) == expected

    rows = [
        ["id", "Messages", "tools"],
        *([1, json.dumps(r["messages"]), r["tools"]] for r in records),
    ]
    csv.writer(sheet := io.StringIO(), delimiter=";").writerows(rows)
    assert texts(run(write(tmp_path / "in.csv", sheet.getvalue()))) == expected
    alpaca = write(tmp_path / "alpaca.csv", "instruction,input,output\na,,b\n,,\n")
    assert texts(report := run(alpaca)) == expected[1:]
    assert (report.read, report.empty) == (2, 1)
    assert texts(run([{"chosen": PAIR["messages"]}], text_key="chosen")) == expected[1:]


def test_rejects_are_counted_and_saved(dprep, tmp_path, chatml):
    bad = [
        {"messages": [user("a")]},
        {"messages": [user("a"), assistant("b", loss_weight=0)]},
        {"messages": [user("a"), assistant("", tool_calls=[call()])]},
        {"text": "a"},
    ]
    quoting = {"messages": [user("</s>"), assistant("b", reasoning_content="r")]}
    source = write(tmp_path / "in.jsonl", as_lines([PAIR, *bad, quoting]) + "\n{\n")
    template = write(tmp_path / "gemma.jinja", stock("gemma"))
    command = "tokenize", source, "-o", tmp_path / "out", "--tokenizer", chatml, "--chat"
    command += "--chat-template", template, "--json"
    failed = dprep(*command)
    assert failed.code == 1
    assert "in.jsonl, line 2: there is nothing to train on" in failed.err

    report = dprep(*command, "--on-error", "skip").json
    assert (report["read"], report["documents"], report["rejected"]) == (7, 2, 5)
    assert (report["special_tokens"], report["left_out"]) == ({"</s>": 1}, {"reasoning": 1})
    saved = list(map(json.loads, (tmp_path / "out/rejects.jsonl").read_text().splitlines()))
    assert [reject["line"] for reject in saved] == [2, 3, 4, 5, 8]
    assert [json.loads(reject["record"]) for reject in saved[:4]] == bad
    assert saved[2]["reason"] == "the chat template drops the tool call in message 2"
    assert inspect_document(tmp_path / "out", 1).line == 6


def test_deep_nesting_is_a_reject(run, tmp_path):
    record = json.dumps({"messages": [user("<|im_end|>"), assistant("b", meta="HERE")]})
    lines = [record.replace('"HERE"', "[" * depth + "]" * depth) for depth in (1, 700, 100_000)]
    report = run(write(tmp_path / "deep.jsonl", "\n".join(lines)), on_error="skip")
    assert report.documents + report.rejected == 3
    assert "nested too deeply" in (tmp_path / "out/rejects.jsonl").read_text()


def test_inspect_highlights_the_trained_tokens(run, dprep, monkeypatch):
    path = run([{"messages": [user("é"), assistant("日\x1b"), user("c"), assistant("d")]}]).path
    shown = dprep("inspect", path, "--doc", 0).out
    assert "é<|im_end|>\n<|im_start|>assistant\n⟦日\\x1b<|im_end|>⟧\n" in shown
    assert shown.endswith("assistant\n⟦d<|im_end|>⟧\n\n")
    assert dprep("inspect", path, "--doc", 0, "--json").json["loss_mask"][-4:] == [0, 1, 1, 0]
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[1;32m⟦d<|im_end|>⟧\x1b[0m" in dprep("inspect", path, "--doc", 0).out


def test_where_the_template_comes_from(run, tmp_path):
    named = {"default": stock("gemma"), "tool_use": stock("mistral")}
    listed = [{"name": name, "template": template} for name, template in named.items()]
    tokenizer = saved_tokenizer(tmp_path / "model", chat_template=listed)
    plain, with_tools = texts(run([PAIR, PAIR | {"tools": [{"name": "f"}]}], tokenizer))
    assert plain.startswith("<s><start_of_turn>user")
    assert with_tools == '<s>[TOOLS]{"name": "f"}[/TOOLS][INST]a[/INST]b</s>'

    write(tmp_path / "model/chat_template.jinja", "\ufeff" + stock("llama-2") + "\r\n")
    assert texts(run([PAIR], tokenizer)) == ["<s>[INST] a [/INST] b </s>"]
    assert texts(run([PAIR], tokenizer, eos_token="<|eot_id|>"))[0].endswith("b <|eot_id|>")
    with pytest.raises(TokenizerError, match="bytes has no chat template"):
        run([PAIR], "bytes")


def test_another_template_or_date_is_another_job(run, tmp_path):
    dated = write(tmp_path / "t.jinja", "{{ strftime_now('%d %b %Y') }}" + stock("chatml"))
    options = {"tokenizer": "bytes", "chat_template": dated, "overwrite": False}
    assert texts(run([PAIR], chat_date="2025-01-31", **options))[0].startswith("31 Jan 2025<|im")
    source = tmp_path / "in.jsonl"
    assert not run(source, chat_date="2025-01-31", **options).built
    with pytest.raises(OutputError, match=r"chat.date"):
        run(source, **options)
    write(dated, stock("chatml"))
    with pytest.raises(OutputError, match=r"chat.template"):
        run(source, **options)


@pytest.mark.parametrize("flags", [["--bos"], ["--eos"], ["--special-tokens", "text"]])
def test_flags_that_would_change_the_ids_are_refused(dprep, tmp_path, flags):
    ran = dprep(
        "tokenize", tmp_path, "-o", tmp_path / "o", "--tokenizer", "bytes", "--chat", *flags
    )
    assert ran.code == 2
    assert "contradicts --chat" in ran.err
