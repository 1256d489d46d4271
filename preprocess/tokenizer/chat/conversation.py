"""OpenAI, ShareGPT and Alpaca records, all as the messages that chat templates read."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from dprep.formats.corpus.json_records import decode_json
from dprep.formats.corpus.keys import as_string, follow, kind_of
from dprep.formats.errors import InputError, excerpt, list_choices

Message = dict[str, Any]

MAX_MESSAGES = 10_000
_MESSAGE_KEYS = "messages", "conversations", "conversation"
_ALPACA_KEYS = "instruction", "input", "output", "history"

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_ROLES |= {"function_call": "assistant", "observation": "tool", "function": "tool"}
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
_WEIGHT_KEYS = "loss_weight", "weight"
_KEYS_OF_RECORDS = frozenset((*_MESSAGE_KEYS, *_ALPACA_KEYS, "system", "tools"))
_KEYS_OF_MESSAGES = frozenset(
    ("role", "content", "from", "value", "tool_calls", "tool_call_id", "function_call")
).union(_REASONING_KEYS, _WEIGHT_KEYS)


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    """Each has a `role` and a string as its `content`."""
    tools: list[dict[str, Any]] | None = None
    weights: dict[int, float] | None = None
    """By message, for those of the assistant whose weight is not 1."""


def record_keys(key: str | None) -> tuple[str, ...]:
    """The columns of a table that `normalise` may look at."""
    own = (*_MESSAGE_KEYS, *_ALPACA_KEYS) if key is None else (key, key.partition(".")[0])
    return (*own, "system", "tools")


def parse_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        value = decode_json(text)
    as_string(dump_json(value), "")  # Python's decoder lets half of a character through
    return value


def normalise(record: Any, key: str | None = None) -> Conversation:
    """`key` says where the messages are, if not in a usual place."""
    if isinstance(record, list) and key is None:
        record = {"messages": record}
    if not isinstance(record, dict):
        raise InputError(f"expected a conversation, found {kind_of(record)}")
    record = _with_usual_keys(record, _KEYS_OF_RECORDS) | record
    listed = _parsed(_messages_of(record) if key is None else follow(record, key), "the messages")
    if not isinstance(listed, list) or not listed:
        found = "an empty list" if listed == [] else kind_of(listed)
        raise InputError(f"expected a list of messages, found {found}")
    if len(listed) > MAX_MESSAGES:
        raise InputError(f"the conversation has over {MAX_MESSAGES:,} messages", "Split it.")

    messages: list[Message] = []
    conversation = Conversation(messages)
    for number, given in enumerate(listed, 1):
        try:
            if isinstance(given, dict) and not _KEYS_OF_MESSAGES.issuperset(given):
                given = _with_usual_keys(given, _KEYS_OF_MESSAGES)
            messages.append(_message(given))
            if len(given) > 2 and messages[-1]["role"] == "assistant":
                _read_weight(given, conversation)
        except InputError as error:
            raise InputError(f"message {number}: {error.message}", error.cure) from None
    if "system" in record and (system := _text(record, "system")):
        _add_system_message(system, conversation)
    if "tools" in record:
        conversation.tools = _tools(record["tools"])
    return conversation


def _with_usual_keys(given: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """Known keys count in any letter case and with spaces around them, as a table's columns do."""
    renamed = {}
    for key, value in given.items():
        usual = key.strip().lower()
        renamed[usual if usual in known and usual not in given else key] = value
    return renamed


def _messages_of(record: dict[str, Any]) -> Any:
    for key in _MESSAGE_KEYS:
        if not _is_blank(found := record.get(key)):
            return found
    if "output" not in record or "instruction" not in record:
        raise InputError(
            "expected messages, conversations, or instruction and output. "
            f"The keys are: {list_choices('messages', record)}",
            "If the messages are under another key, name it with --text-key.",
        )
    history = [] if _is_blank(history := record.get("history")) else _parsed(history, "history")
    if not isinstance(history, list) or any(
        not isinstance(p, list) or len(p) != 2 for p in history
    ):
        raise InputError("expected pairs of a prompt and an answer at 'history'")
    prompt = "\n".join(filter(None, (_text(record, "instruction"), _text(record, "input"))))
    if not prompt:
        raise InputError("both 'instruction' and 'input' are empty")
    if not isinstance(record["output"], str):
        raise InputError(f"expected a string at 'output', found {kind_of(record['output'])}")
    return [
        {"role": role, "content": content}
        for pair in (*history, (prompt, record["output"]))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise InputError(f"expected an object, found {kind_of(given)}")
    role_key, content_key = ("role", "content") if given.get("role") else ("from", "value")
    speaker, content = given.get(role_key), given.get(content_key)
    if not isinstance(speaker, str):
        raise InputError(
            f"expected a 'role' or 'from'. The keys are: {list_choices('role', given)}"
        )
    if not (role := _ROLES.get(speaker := speaker.strip().lower())):
        roles = list_choices(speaker, _ROLES)
        raise InputError(f"the role {excerpt(speaker)} is unknown. The roles are: {roles}")
    if len(given) == 2 and isinstance(content, str) and speaker != "function_call":
        return {"role": role, "content": content}

    message: Message = {"role": role, "content": ""}
    known = role_key, content_key, *_WEIGHT_KEYS
    message |= {
        k: v for k, v in given.items() if v is not None and k not in message and k not in known
    }
    reasoning = next((_text(message, key) for key in _REASONING_KEYS if key in message), None)
    calls = [*_calls(message.pop("tool_calls", [])), *_calls(message.pop("function_call", []))]
    if speaker == "function_call" and content is not None:
        calls += _calls(content)
    elif isinstance(content, str):
        message["content"] = content
    elif isinstance(content, list):
        message["content"], thoughts = _flattened(content, calls)
        reasoning = (reasoning or "") + thoughts if thoughts else reasoning
    elif isinstance(content, dict) and role == "tool":
        message["content"] = dump_json(content)
    elif content is not None or not calls:
        raise InputError(f"expected text at {content_key!r}, found {kind_of(content)}")
    if reasoning is not None:  # under both of the names that transformers fills in
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if calls:
        if role != "assistant":
            raise InputError(f"a {role} message holds a tool call, which only the assistant makes")
        message["tool_calls"] = calls
    return message


def _flattened(parts: list[Any], calls: list[Message]) -> tuple[str, str]:
    """A typed list's text and its reasoning. Its tool calls are added to `calls`."""
    text = reasoning = ""
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict):
            raise InputError(f"expected an object in the content's list, found {kind_of(part)}")
        kind = str(part.get("type", "text")).strip().lower()
        value = next((part[k] for k in ("text", "value", kind) if part.get(k) is not None), None)
        if kind == "tool_call":
            calls += _calls(value)
        elif kind not in ("text", "input_text", "output_text", "reasoning", "thinking"):
            raise InputError(f"the content has a part of type {excerpt(kind)}, which is not text")
        elif not isinstance(value, str):
            raise InputError(f"expected a string in the {kind} part, found {kind_of(value)}")
        elif kind.endswith("text"):
            text += value
        else:
            reasoning += value
    return text, reasoning


def _calls(given: Any) -> list[Message]:
    calls = []
    given = [] if given == "" else _parsed(given, "the tool call")
    for call in given if isinstance(given, list) else [given]:
        if isinstance(call, dict) and call.get("function") is None:
            bare = {key: value for key, value in call.items() if key not in ("id", "type")}
            call = {"id": call.get("id"), "type": "function", "function": bare}
        function = call["function"] if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError("expected a tool call with a name and arguments")
        if function.get("arguments") is None:
            function["arguments"] = function.pop("parameters", {})
        calls.append({key: value for key, value in call.items() if value is not None})
    return calls


def _tools(given: Any) -> list[dict[str, Any]] | None:
    tools = None if _is_blank(given) else _parsed(given, "tools")
    if tools is None:
        return None
    tools = [_parsed(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    if wrong := [tool for tool in tools if not isinstance(tool, dict)]:
        raise InputError(f"expected objects at 'tools', found {kind_of(wrong[0])}")
    return tools or None


def _read_weight(given: Message, conversation: Conversation) -> None:
    for key in _WEIGHT_KEYS:
        if _is_blank(value := given.get(key)):
            continue
        weight = math.nan
        with suppress(TypeError, ValueError, OverflowError):
            weight = float(given[key])
        if not weight >= 0:
            raise InputError(f"expected a number from 0 at {key!r}, found {kind_of(value)}")
        if weight != 1:
            conversation.weights = conversation.weights or {}
            conversation.weights[len(conversation.messages) - 1] = weight
            return


def _add_system_message(system: str, conversation: Conversation) -> None:
    if (first := conversation.messages[0])["role"] == "system":
        if first["content"] != system:
            raise InputError("the key 'system' and the system message differ", "Keep one of them.")
        return
    conversation.messages.insert(0, {"role": "system", "content": system})
    if conversation.weights:
        conversation.weights = {n + 1: weight for n, weight in conversation.weights.items()}


def _text(record: dict[str, Any], key: str) -> str:
    if isinstance(value := record.get(key), str):
        return value
    if _is_blank(value):
        return ""
    raise InputError(f"expected a string at {key!r}, found {kind_of(value)}")


def _is_blank(value: object) -> bool:
    """Tables fill a missing cell with nothing, null or NaN."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _parsed(value: Any, what: str) -> Any:
    """Nested data is often saved as a string of JSON."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except InputError as error:
        raise InputError(f"in {what}, {error.message}", error.cure) from None


def dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
