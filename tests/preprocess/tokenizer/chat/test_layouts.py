"""Prompts and answers, preference pairs, and the flags that steer a template or its mask."""

import json
import random
import tarfile
from pathlib import Path

import pytest

from dprep.formats.errors import InputError, OutputError, TokenizerError
from dprep.preprocess import inspect, tokenize
from dprep.preprocess.tokenizer.chat import processes
from tests import chat_support as chat
from tests.chat_support import as_lines, assistant, documents, stock, trained_texts, user
from tests.support import WORDS, read_ids, write

EXCHANGE = {"messages": [user("a"), assistant("b")]}


def strings(count, *keys):
    rng = random.Random(0)
    words = [*WORDS, " ", " ", "\n", "\n\n", "</s>"]
    for _ in range(count):
        yield {key: "".join(rng.choices(words, k=rng.randint(1, 5))) for key in keys}


@pytest.fixture
def without_template(tmp_path):
    """It adds a BOS, as Llama's does."""
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_file(str(path := chat.saved_tokenizer(tmp_path / "base")))
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    tokenizer.save(str(path))
    return path


def test_strings_without_a_template_are_as_in_trl(run, without_template):
    records = list(strings(60, "prompt", "completion"))
    expected = chat.trl_rows("SFT", without_template, records)
    found = documents(run(records, without_template))
    assert [document.ids for document in found] == [row["input_ids"] for row in expected]
    masks = [[int(label != -100) for label in row["labels"]] for row in expected]
    assert [document.loss_mask for document in found] == masks


def pairs_of(kind):
    if "strings" in kind:
        records = [
            r | {"prompt": f"Q: {r['prompt']}"} for r in strings(40, "prompt", "chosen", "rejected")
        ]
    else:
        talks = [each["messages"] for each in chat.conversations(40, tools=False)]
        records = [
            {"prompt": talk[:-1], "chosen": talk[-1:], "rejected": [assistant(f"\n{number}")]}
            for number, talk in enumerate(talks)
            if talk[-1]["role"] == "assistant"
        ]
    if "implicit" in kind:
        return [{side: r["prompt"] + r[side] for side in ("chosen", "rejected")} for r in records]
    return records


@pytest.mark.parametrize("kind", ["messages", "implicit messages", "strings", "implicit strings"])
def test_pairs_are_split_where_trl_splits_them(run, without_template, kind):
    write(without_template.with_name("chat_template.jinja"), stock("qwen-3"))
    records = pairs_of(kind)
    expected = chat.trl_rows("DPO", without_template, records)
    found = documents(
        report := run(records, without_template, pairs=True, shard_size="2KB", workers=1)
    )
    for number, row in enumerate(expected):
        pair = chosen, rejected = found[2 * number : 2 * number + 2]
        assert chosen.ids == row["prompt_ids"] + row["chosen_ids"]
        assert rejected.ids == row["prompt_ids"] + row["rejected_ids"]
        assert min(side.loss_mask.index(1) for side in pair) == len(row["prompt_ids"])
        assert chosen.line == rejected.line == number + 1
    assert report.documents == 2 * report.read == 2 * len(records)
    assert report.cautions.get("no_template") == (len(records) if "strings" in kind else None)
    assert inspect(report.path, verify=True).verify.ok


def test_a_pair_gives_both_sides_or_neither(run):
    good = {"question": "a", "chosen": "b", "rejected": "c"}
    bad = [good | {"rejected": side} for side in (None, [user("c")], [assistant("c", weight=0)])]
    report = run([good, *bad, good], pairs=True, prompt_key="question", on_error="skip")
    assert trained_texts(report) == [["b<|im_end|>"], ["c<|im_end|>"]] * 2
    assert [document.line for document in documents(report)] == [1, 1, 5, 5]
    assert report.rejected == 3


def test_any_two_columns_with_a_template_and_without(dprep, tmp_path, chatml):
    table = write(tmp_path / "in.csv", "id,Question,Answer\n1,a,9\n2,c,\n")
    command = "tokenize", table, "-o", tmp_path / "out", "--overwrite", "--json"
    command += "--prompt-key", "question", "--answer-key", "answer"
    report = dprep(*command, "--tokenizer", chatml).json
    assert report["cautions"] == {"empty_answers": 1}
    assert "an answer is empty in 1 conversation" in report["warnings"][0]
    assert (
        "a<|im_end|>\n<|im_start|>assistant\n⟦9<|im_end|>⟧"
        in dprep("inspect", tmp_path / "out", "--doc", 0).out
    )
    dprep(*command, "--tokenizer", chatml, "--chat-template", "none")
    assert "a⟦9</s>⟧" in dprep("inspect", tmp_path / "out", "--doc", 0).out
    dprep(*command, "--tokenizer", "bytes")
    assert read_ids(tmp_path / "out") == [[97, 57, 256], [99, 256]]


def test_arguments_reach_the_template_and_a_records_own_win(dprep, tmp_path, chatml):
    mode = "{{ 'quick' if think is false else 'slow' }} {{ level + 1 }}"
    template = write(tmp_path / "t.jinja", mode + stock("chatml"))
    own = {"chat_template_kwargs": {"think": True, "level": None, "colour": "red"}}
    source = write(tmp_path / "in.jsonl", as_lines([EXCHANGE, EXCHANGE | own]))
    command = "tokenize", source, "-o", tmp_path / "out", "--tokenizer", chatml, "--json"
    command += "--chat-template", template, "--chat-arg", "think=False", "--chat-arg", "level=2"
    report = dprep(*command, "--chat-arg", "size=1").json
    shown = [dprep("inspect", tmp_path / "out", "--doc", n, "--json").json["text"] for n in (0, 1)]
    assert [text.partition("<")[0] for text in shown] == ["quick 3", "slow 3"]
    assert report["left_out"] == {"the argument 'colour'": 1}
    assert "no chat template reads: size" in report["warnings"][0]
    assert "--chat-arg was" in dprep(*command).err


def test_stop_tokens_are_those_of_the_generation_config_or_the_flag(run, tmp_path):
    template = "{% for m in messages %}{{ '<s>' if m.role == 'user' else '<a>' }}"
    template += "{{ m.content }}{% endfor %}"
    tokenizer = chat.saved_tokenizer(tmp_path / "glm", chat_template=template)
    records = [{"messages": [user("a"), assistant("b"), user("c")]}]
    report = run(records, tokenizer)
    assert (trained_texts(report), report.cautions) == ([["b"]], {"no_stop_token": 1})
    assert "are not tokens of" in report.warnings[0]
    assert "pieces: <a>." in report.warnings[0]
    assert trained_texts(run(records, tokenizer, stop_token="<s>")) == [["b<s>"]]
    write(tmp_path / "glm/generation_config.json", json.dumps({"eos_token_id": [1257, 1256]}))
    report = run(records, tokenizer)
    assert (trained_texts(report), report.cautions) == ([["b<s>"]], {})


def test_processes_render_as_this_one_does(run, tmp_path, monkeypatch):
    records = [*chat.conversations(30, tools=True), {"text": "a"}]
    alone = run(records, on_error="skip"), documents(run(records, on_error="skip"))
    started = []

    def in_a_process(self, records):
        started.append(processes._Process(self._setup))
        return started[-1].render(records) or self._own.render(records)

    monkeypatch.setattr(processes.ParallelRenderer, "render", in_a_process)
    report = run(tmp_path / "in.jsonl", on_error="skip")
    assert (report.warnings, documents(report)) == (alone[0].warnings, alone[1])
    assert started
    with pytest.raises(TokenizerError, match="bytes has no chat template"):
        run([EXCHANGE], "bytes")


def test_a_released_output_stays_and_says_whether_its_masks_would_differ(tmp_path):
    with tarfile.open(Path(__file__).parents[3] / "stored/chat/rules-1.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")

    def again(name, **options):
        options |= {"tokenizer": "bytes", "chat_template": tmp_path / "plain.jinja"}
        return tokenize(tmp_path / f"{name}.jsonl", tmp_path / name, **options)

    for name, differs in ("plain", False), ("flagged", True):
        assert not (report := again(name)).built
        assert any("would now differ" in warning for warning in report.warnings) == differs
        assert trained_texts(report) == [["Five.<|stop|>", "Four.<|stop|>"]]
    assert trained_texts(again("flagged", overwrite=True)) == [["Four.<|stop|>"]]
    (tmp_path / "plain/manifest.json").unlink()
    with pytest.raises(OutputError, match="masks may now differ"):
        again("plain")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no column 'messages'.*\n.*--prompt-key and --answer-key"),
        ({"prompt_key": "qestion", "answer_key": "answer"}, "mean 'question'.*\n.*--prompt-key"),
    ],
)
def test_a_table_without_the_columns_names_the_right_flags(run, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run(write(tmp_path / "in.csv", "question,answer\na,b\n"), **options)


def test_where_keeps_the_answers_that_are_labelled_as_good(run):
    records = [{"prompt": "a", "completion": str(good), "label": good} for good in (False, True)]
    with pytest.raises(InputError, match="--where 'label == true'"):
        run(records)
    assert trained_texts(run(records, where="label == true")) == [["True<|im_end|>"]]


def test_a_table_of_pairs_does_not_lose_its_questions(run, tmp_path):
    table = write(tmp_path / "in.csv", "question,chosen,rejected\nWhich?,The cat,The dog\n")
    with pytest.raises(InputError, match="--prompt-key question"):
        run(table, pairs=True)
