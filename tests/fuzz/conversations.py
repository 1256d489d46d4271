"""Chat records, from their JSON to the spans that are trained on, and chat templates."""

import functools
import json
from datetime import date

from dprep.preprocess.tokenizer.chat.conversation import normalise, normalise_pair
from dprep.preprocess.tokenizer.chat.messages import parse_json
from dprep.preprocess.tokenizer.chat.renderer import Renderer
from dprep.preprocess.tokenizer.chat.sandbox import Template
from dprep.preprocess.tokenizer.chat.settings import ChatSettings
from tests.chat_support import STYLES, stock
from tests.fuzz.target import target

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<call>{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
KEYS = [
    *("messages", "conversations", "instruction", "input", "output", "history", "system", "tools"),
    *("role", "content", "from", "value", "weight", "loss_weight", "Role", "System", "reasoning"),
    *("tool_calls", "function_call", "function", "name", "arguments", "parameters", "id", "type"),
    *("text", "thinking", "reasoning_content", "tool_call", "user", "assistant", "tool", "gpt"),
    *("prompt", "completion", "chosen", "rejected", "context", "response", "label", "train"),
    *("chat_template_kwargs", "enable_thinking", "functions", "images", "masked", "system_prompt"),
]
VALUES = [None, "", "x", 0, 1, 0.5, float("nan"), True, "[]", "{}", "</s>", "<s>assistant\n", *KEYS]
USER, CALL = {"role": "user", "content": "Hi"}, {"name": "find", "arguments": {"q": 1}}
ANSWER = {"role": "assistant", "content": "Yes"}
RECORDS = [
    {"prompt": [USER], "completion": [ANSWER], "chat_template_kwargs": {"a": 1}},
    {"prompt": "Hi", "chosen": [USER, ANSWER], "rejected": "No"},
    {"chosen": "Hi yes", "rejected": "Hi no"},
    {"messages": [USER, {"role": "assistant", "content": "Yes", "weight": 1}], "system": "Be"},
    {
        "conversations": [
            {"from": "human", "value": "a"},
            {"from": "function_call", "value": json.dumps(CALL)},
        ]
    },
    {"instruction": "Add", "input": "1 2", "output": "3", "history": [["a", "b"]]},
    [USER, {"role": "assistant", "content": [{"type": "reasoning", "text": "Hm"}, "Yes"]}],
    {
        "messages": [USER, {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}]}],
        "tools": [CALL],
    },
]


@functools.cache
def renderer():
    return Renderer(ChatSettings(name="fuzzed", template=TEMPLATE))


def check(record):
    record = parse_json(record)
    is_pair = isinstance(record, dict) and "rejected" in record
    for conversation in normalise_pair(record) if is_pair else [normalise(record)]:
        check_turns(conversation)


def check_turns(conversation):
    """Exactly the assistant's turns are trained on, each through its closing token."""
    text, spans, _ = renderer().render(conversation)
    text.encode()
    weights = conversation.weights or {}
    turns = [
        message
        for number, message in enumerate(conversation.messages)
        if message["role"] == "assistant" and weights.get(number) != 0
    ]
    for (start, end), message in zip(spans, turns, strict=True):
        assert text[:start].endswith("<s>assistant\n")
        if message.get("tool_calls"):
            assert text[start:end].startswith(message["content"] + "<call>")
            assert text[start:end].endswith("</s>")
        else:
            assert text[start:end] == message["content"] + "</s>"


@target(lambda: map(json.dumps, RECORDS), words=[f'"{key}"' for key in KEYS], max_size=400)
def as_text(data):
    check(data.decode(errors="replace"))


@target(lambda: [bytes([number]) for number in range(len(RECORDS))], max_size=25)
def as_edits(data):
    """Few changes to text leave it JSON, so each three bytes set a key of one of the objects."""
    record = json.loads(json.dumps(RECORDS[data[0] % len(RECORDS) if data else 0]))
    for where, key, value in zip(data[1::3], data[2::3], data[3::3], strict=False):
        places = list(containers(record))
        choices = [*VALUES, [], {}, *places]
        place, value = (
            places[where % len(places)],
            json.loads(json.dumps(choices[value % len(choices)])),
        )
        if isinstance(place, list):
            place.insert(key % (len(place) + 1), value)
        else:
            place[KEYS[key % len(KEYS)]] = value
    check(json.dumps(record))


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


JINJA_WORDS = [
    *("{% generation %}", "{% endgeneration %}", "{% if loop.last %}", "{% endif %}", "{%-", "-}}"),
    *(" | trim", " | upper", " | tojson", " | length", "[:2]", " * 2", ".strip()", "m.content"),
]


@target(lambda: [TEMPLATE, *map(stock, STYLES)], words=JINJA_WORDS, max_size=1200)
def template(data):
    """The renderer's shortcuts must give the text that Jinja does."""
    source, tokens = data.decode(errors="replace"), {"bos_token": "<s>", "eos_token": "</s>"}
    ours = Renderer(ChatSettings(name="fuzzed", template=source, tokens=(*tokens.items(),)))
    plain = Template("fuzzed", source, tokens, date.min)
    for asked, answer in ("Hi", "Yes"), (" Two\nlines ", "é, and more\n"):
        messages = [USER | {"content": asked}, ANSWER | {"content": answer}]
        text, spans, _ = ours.render(normalise(messages))
        assert text == plain.render(normalise(messages))
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        assert edges == sorted(edges)
