"""One message, however it is written, as chat templates read it."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from dprep.formats.corpus.json_records import decode_json
from dprep.formats.corpus.keys import as_string, kind_of
from dprep.formats.errors import InputError, excerpt, list_choices

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_ROLES |= {"function_call": "assistant", "observation": "tool", "function": "tool"}
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"

WEIGHT_KEYS = "loss_weight", "weight"
TRAIN_KEYS = "train", "training", "trainable"
LOSS_KEYS = (*WEIGHT_KEYS, *TRAIN_KEYS, "loss", "loss_mask", "step_loss_mask", "masked")
"""What the various trainers call a message's share of the loss. The last says the opposite."""
MEDIA_KEYS = dict.fromkeys(
    (kind + plural for kind in ("image", "audio", "video") for plural in ("", "s")),
    "holds media, and only text can be tokenized",
)
_REFUSED_KEYS = MEDIA_KEYS | dict.fromkeys(
    ("train_detail", "training_detail"), "asks to train on part of a turn, which dprep cannot do"
)
KEYS_OF_MESSAGES = frozenset(
    ("role", "content", "from", "value", "tool_calls", "tool_call_id", "function_call")
).union(_REASONING_KEYS, LOSS_KEYS, _REFUSED_KEYS)


def read_message(given: Any) -> Message:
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

    refuse_keys(given, _REFUSED_KEYS)
    message: Message = {"role": role, "content": ""}
    known = role_key, content_key, *LOSS_KEYS
    message |= {
        k: v for k, v in given.items() if v is not None and k not in message and k not in known
    }
    reasoning = next((text_at(message, key) for key in _REASONING_KEYS if key in message), None)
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
    given = [] if given == "" else parsed(given, "the tool call")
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


def read_tools(given: Any) -> list[dict[str, Any]] | None:
    tools = None if is_blank(given) else parsed(given, "tools")
    if tools is None:
        return None
    tools = [parsed(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    if wrong := [tool for tool in tools if not isinstance(tool, dict)]:
        raise InputError(f"expected objects at 'tools', found {kind_of(wrong[0])}")
    return tools or None


def loss_weight(given: dict[str, Any], keys: tuple[str, ...]) -> float | None:
    """What these keys say together, or None if none is there."""
    weights = []
    for key in keys:
        if is_blank(value := given.get(key)):
            continue
        if (weight := as_number(value)) is None or weight < 0:
            expected = "a number from 0" if key in WEIGHT_KEYS else "true, false or a number from 0"
            raise InputError(f"expected {expected} at {key!r}, found {kind_of(value)}")
        weights.append(float(not weight) if key == "masked" else weight)
    return math.prod(weights) if weights else None


def as_number(value: Any) -> float | None:
    """True is 1 and false is 0, also as a table's cell spells them."""
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value)
    with suppress(TypeError, ValueError, OverflowError):
        return number if math.isfinite(number := float(value)) else None
    return None


def refuse_keys(given: dict[str, Any], reasons: Mapping[str, str]) -> None:
    for key, value in given.items():
        if key in reasons and not holds_nothing(value):
            raise InputError(
                f"the key {key!r} {reasons[key]}", "To train without it, remove the key."
            )


def with_usual_keys(given: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """Known keys count in any letter case and with spaces around them, as a table's columns do."""
    renamed = {}
    for key, value in given.items():
        usual = key.strip().lower()
        renamed[usual if usual in known and usual not in given else key] = value
    return renamed


def text_at(record: dict[str, Any], key: str) -> str:
    if isinstance(value := record.get(key), str):
        return value
    if is_blank(value):
        return ""
    raise InputError(f"expected a string at {key!r}, found {kind_of(value)}")


def is_blank(value: object) -> bool:
    """Tables fill a missing cell with nothing, null or NaN."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def holds_nothing(value: object) -> bool:
    return is_blank(value) or value in ([], "[]")


def parsed(value: Any, what: str) -> Any:
    """Nested data is often saved as a string of JSON."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except InputError as error:
        raise InputError(f"in {what}, {error.message}", error.cure) from None


def parse_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        value = decode_json(text)
    as_string(dump_json(value), "")  # Python's decoder lets half of a character through
    return value


def dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
