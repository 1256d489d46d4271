"""Every form of record comes to the same messages."""

import json

import pytest

from dprep.formats.errors import InputError
from dprep.preprocess.tokenizer.chat.conversation import normalise, normalise_pair
from dprep.preprocess.tokenizer.chat.messages import parse_json
from tests.chat_support import assistant, call, user

SYSTEM = {"role": "system", "content": "s"}
CALL = json.dumps({"name": "find", "arguments": {"q": 1}})


def said(speaker, value):
    return {"from": speaker, "value": value}


def typed(kind, value, key="value"):
    return {"type": kind, key: value}


@pytest.mark.parametrize(
    "record",
    [
        [SYSTEM, user("a\nb"), assistant("c")],
        {"messages": [SYSTEM, user("a\nb"), assistant("c", name=None, tool_calls=[])]},
        {"messages": json.dumps([user("a\nb"), assistant("c")]), "system": "s", "tools": "[]"},
        {"messages": [SYSTEM, user([typed("text", "a\n", "text"), "b"]), assistant(["c"])]},
        {"conversations": [said("system", "s"), said("Human", "a\nb"), said("gpt", "c")]},
        {"instruction": "a", "Input": "b", "output": "c", "System ": "s"},
        {"Messages": [SYSTEM, {"Role": "user", "CONTENT": "a\nb"}, assistant("c")]},
        {"instruction": "a", "input": "b", "output": "c", "system": "s", "history": None},
        {"instruction": "a\nb", "input": float("nan"), "output": "c", "system": "s", "tools": ""},
        {"instruction": "a", "context": "b", "response": "c", "system_prompt": "s"},
        {"instruction": "a\nb", "output": "c", "system": "s", "prompt": "### a\nb\n### c"},
        {"prompt": "a\nb", "completion": "c", "system": "s", "label": True, "images": []},
        {"prompt": [SYSTEM, user("a\nb")], "completion": [assistant("c")]},
        {"prompt": json.dumps([SYSTEM, user("a\nb")]), "completion": "c"},
        {"prompt": [SYSTEM, user("a\nb")], "completion": [user("a\nb"), assistant("c")]},
        {"prompt": "a\nb", "messages": [SYSTEM, user("a\nb"), assistant("c")], "chosen": "x"},
        {"messages": [SYSTEM, user("a\nb")], "response": "c"},
    ],
)
def test_plain_conversations(record):
    found = normalise(parse_json(json.dumps(record)))
    assert (found.messages, found.tools) == ([SYSTEM, user("a\nb"), assistant("c")], None)


@pytest.mark.parametrize(
    "key", ["Weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask"]
)
@pytest.mark.parametrize(("no", "yes"), [(False, True), (0, 1.0), ("False", "true")])
def test_a_turn_is_flagged_in_many_ways(key, no, yes):
    turns = [user("a") | {key: no}, assistant("b", **{key: no}), assistant("c", **{key: yes})]
    assert normalise([*turns, assistant("d", masked=yes)]).weights == {1: 0, 3: 0}


def test_only_alpacas_history_is_trained_on_in_a_prompt():
    prompt = [user("a"), assistant("b"), user("c")]
    assert normalise({"prompt": prompt, "completion": "d"}).weights[1] == 0
    assert normalise({"prompt": prompt, "chosen": [assistant("d")]}, "chosen").weights[1] == 0
    assert not normalise({"instruction": "c", "output": "d", "history": [["a", "b"]]}).weights


def test_any_two_keys_and_an_answer_that_is_json():
    record = {"q": {"text": "a"}, "label": '[{"value": 0}]', "context": "b"}
    found = normalise(record, "label", "q.text")
    assert found.messages == [user("a"), assistant('[{"value": 0}]')]
    assert found.left_out == ("the key 'context'",)


@pytest.mark.parametrize(
    ("beside", "left_out"),
    [
        ({"context": ["x", "y"]}, "the key 'context'"),
        ({"input": "x"}, "the key 'input'"),
        ({"instruction": "x"}, "the key 'instruction'"),
        ({"history": [["x", "y"]]}, "the key 'history'"),
        ({"label": 0}, "a 'label' of 0, which may mark a bad answer"),
        ({"label": "-1"}, "a 'label' of -1, which may mark a bad answer"),
        ({"label": "Bad"}, "a 'label' of 'bad', which may mark a bad answer"),
        ({"train": False}, "a 'train' of false on the whole record"),
        ({"context": " a", "history": "[]", "input": None, "label": 3, "train": True}, None),
    ],
)
def test_no_key_that_could_matter_is_passed_over(beside, left_out):
    expected = (left_out,) if left_out else ()
    assert normalise({"prompt": [user("a")], "completion": "b"} | beside).left_out == expected
    assert normalise({"messages": [user("a"), assistant("b")]} | beside).left_out == expected


def test_what_is_read_is_not_left_out():
    record = {"instruction": "a", "input": "b ", "output": "c", "history": [["d", "e"]]}
    assert not normalise(record).left_out
    assert not normalise({"input": {"q": "a", "a": "b"}}, "input.a", "input.q").left_out


def test_a_turn_labelled_false_is_not_trained_on():
    turns = [assistant("b", label=label) for label in (False, "False", 0, True)]
    assert normalise([user("a"), *turns]).weights == {1: 0, 2: 0}


def test_answers_that_start_alike_are_not_taken_for_their_prompt():
    record = {"question": "Which?", "system": "", "chosen": "The cat", "rejected": "The dog"}
    with pytest.raises(InputError, match="--prompt-key question"):
        normalise_pair(record)
    whole = record | {side: f"Which? {record[side]}" for side in ("chosen", "rejected")}
    assert normalise_pair(whole)[1].messages == [user("Which? The"), assistant(" dog")]


HISTORY = [user("a"), assistant("b"), user("c")]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": HISTORY, "chosen": [assistant("d")], "rejected": [assistant("e")]},
        {"chosen": [*HISTORY, assistant("d")], "rejected": [*HISTORY, assistant("e")]},
        {
            "prompt": "c",
            "chosen": [*HISTORY, assistant("d")],
            "rejected": [*HISTORY, assistant("e")],
        },
        {
            key: [*HISTORY, assistant(s)]
            for key, s in [("messages", "d"), ("chosen", "d"), ("rejected", "e")]
        },
        {"conversations": HISTORY, "chosen": said("gpt", "d"), "rejected": said("gpt", "e")},
        {"instruction": "c", "history": [["a", "b"]], "Chosen": "d", "rejected": "e"},
    ],
)
def test_pairs(record):
    chosen, rejected = normalise_pair(record)
    assert (chosen.messages, rejected.messages) == tuple([*HISTORY, assistant(s)] for s in "de")
    assert chosen.weights == rejected.weights == {0: 0, 1: 0, 2: 0}


def test_messages_that_pandas_wrote_as_python_are_named():
    with pytest.raises(InputError, match="Python's str"):
        normalise({"messages": str([user("a"), assistant("b")])})


@pytest.mark.parametrize(
    "messages",
    [
        [assistant(None, tool_calls=[call(q=1)]), {"role": "tool", "content": "{}"}],
        [assistant("", function_call=json.loads(CALL)), {"role": "function", "content": {}}],
        [assistant([typed("tool_call", CALL)]), {"role": "tool", "content": [typed("text", "{}")]}],
        [said("function_call", CALL), said("observation", "{}")],
        [said("function_call", f"[{CALL}]"), said("observation", "{}")],
    ],
)
def test_tool_calls(messages):
    found = normalise({"messages": messages, "tools": '[{"name": "find"}]'})
    result = {"role": "tool", "content": "{}"}
    assert found.messages == [assistant("", tool_calls=[call(q=1)]), result]
    assert found.tools == [{"name": "find"}]


def test_reasoning_history_and_another_key():
    thought = assistant([typed("reasoning", "r"), typed("text", "b")])
    found = normalise({"pair": {"chosen": [thought]}}, "pair.chosen")
    assert found.messages == [assistant("b", reasoning_content="r", thinking="r")]
    assert found.left_out == ("no_prompt",)
    found = normalise({"instruction": "c", "output": "d", "history": [["a", "b"]]})
    assert found.messages == [user("a"), assistant("b"), user("c"), assistant("d")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("text", "expected a conversation, found the string"),
        ({"mesages": []}, "did you mean 'mesages'"),
        ({"messages": []}, "found an empty list"),
        ([user("a")] * 10_001, "over 10,000 messages"),
        ([user("a"), {"content": "b"}], "message 2: expected a 'role' or 'from'"),
        ([said("narrator", "a")], "the role 'narrator' is unknown"),
        ([user(None)], "expected text at 'content', found null"),
        ([user([typed("image_url", "x")])], "type 'image_url', which is not text"),
        ([said("function_call", "find(1)")], "message 1: in the tool call, invalid JSON"),
        ([assistant("", tool_calls=[{"arguments": {}}])], "a tool call with a name"),
        ([assistant("a", loss_weight="no")], "a number from 0 at 'loss_weight'"),
        ([user("\ud800")], "half of a character"),
        ({"messages": [user("a")], "tools": "search"}, "in tools, invalid JSON"),
        ({"messages": [SYSTEM], "system": "t"}, "'system' and the system message differ"),
        ({"instruction": None, "output": "a"}, "'instruction' and 'input' are empty"),
        ({"instruction": "a", "output": None}, "a string at 'output'"),
        ({"prompt": "", "completion": "b"}, "the answer at 'completion' has no prompt"),
        ({"question": "a", "answer": "b"}, "--prompt-key and --answer-key"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "Pass --pairs"),
        ({"conversations": [user("a"), assistant("b"), user("c")], "chosen": "d"}, "Pass --pairs"),
        ({"prompt": "a", "completion": "b", "label": False}, "labelled as bad"),
        ({"messages": [user("a")], "kto_tag": "False"}, "labelled as bad"),
        ({"messages": [user("a")], "Images": ["a.jpg"]}, "'images' holds media"),
        ([user("a") | {"audio": "a.wav"}], "message 1: the key 'audio' holds media"),
        ([assistant("a", train_detail=[{"train": False}])], "part of a turn"),
        ([user("a") | {"train": True}], "a user message asks to be trained on"),
        ([assistant("a", loss_mask=[0, 1])], "true, false or a number"),
        ({"messages": [user("a")], "loss_mask": [0]}, "a mask for the whole record"),
        ({"messages": [user("a")], "tools": [{"a": 1}], "functions": [{}]}, "two lists of tools"),
    ],
)
def test_bad_records_say_why(record, message):
    with pytest.raises(InputError, match=message):
        normalise(parse_json(json.dumps(record)))
