"""Every form of record comes to the same messages."""

import json

import pytest

from dprep.formats.errors import InputError
from dprep.preprocess.tokenizer.chat.conversation import normalise, parse_json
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
    ],
)
def test_plain_conversations(record):
    found = normalise(parse_json(json.dumps(record)))
    assert (found.messages, found.tools) == ([SYSTEM, user("a\nb"), assistant("c")], None)


def test_a_weight_counts_in_any_letter_case():
    assert normalise([user("a"), assistant("b", Weight=0)]).weights == {1: 0}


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
    ],
)
def test_bad_records_say_why(record, message):
    with pytest.raises(InputError, match=message):
        normalise(parse_json(json.dumps(record)))
