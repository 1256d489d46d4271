"""A conversation's shape, rendered with a unique placeholder for each of its texts.

All that lies between the placeholders comes from the template, so no message can mislead the search
for turns.
"""

import re
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from dprep.preprocess.tokenizer.chat.conversation import Conversation
from dprep.preprocess.tokenizer.chat.messages import Message, dump_json
from dprep.preprocess.tokenizer.chat.sandbox import Template

Field = Literal["content", "reasoning", "call", "label", "tools"]

# Nine letters and digits, since Mistral's templates demand that of a call's id.
_PLACEHOLDER = re.compile(r"Zq\d{6}z")
_NOT_LABELS = frozenset(("role", "content", "reasoning_content", "thinking", "reasoning"))
_KEYS_WITH_TEXT = frozenset(("refusal", "tool_plan", "function_calls", "functions", "tools"))
"""Where some models' messages hold more than a name or an id."""


class MessageShape(NamedTuple):
    role: str
    has_content: bool = True
    has_reasoning: bool = False
    calls: tuple[tuple[bool, bool], ...] = ()
    """For each, whether it has an id, and whether its arguments are a string."""
    labels: tuple[str, ...] = ()
    """The keys of its other string fields, such as `name`."""


Shape = tuple[bool, tuple[MessageShape | str, ...]]
"""Whether there are tools, and the messages. A role alone stands for one with only content."""


def shape_of(conversation: Conversation) -> Shape:
    messages = [
        m["role"] if len(m) == 2 and m["content"] else _message_shape(m)
        for m in conversation.messages
    ]
    return conversation.tools is not None, tuple(messages)


def _message_shape(message: Message) -> MessageShape:
    role, calls = message["role"], message.get("tool_calls", ())
    return MessageShape(
        role,
        # A turn needs a placeholder to be found by, even if it is empty.
        bool(message["content"]) or not (calls or role in ("system", "developer")),
        bool(message.get("reasoning_content")),
        tuple(("id" in call, isinstance(call["function"]["arguments"], str)) for call in calls),
        tuple(k for k, value in message.items() if k not in _NOT_LABELS and isinstance(value, str)),
    )


class Placeholder(NamedTuple):
    """Where a placeholder was rendered."""

    start: int
    end: int
    message: int
    field: Field


class Skeleton:
    def __init__(self, template: Template, shape: Shape, *, bare_tools: bool = False) -> None:
        self._template = template
        self._owners: dict[str, tuple[int, Field]] = {}
        self._unanswered_ids: list[str] = []
        has_tools, shapes = shape
        self.messages = [
            self._message(number, MessageShape(each) if isinstance(each, str) else each)
            for number, each in enumerate(shapes)
        ]
        self.tools = [self._tool(bare_tools)] if has_tools else None
        self.text, blocks = template.render_marked(Conversation(self.messages, self.tools))
        self.blocks = blocks or []
        self.placeholders = self._find_placeholders(self.text)
        shown = set(_PLACEHOLDER.findall(self.text))
        self.missing = [owner for mark, owner in self._owners.items() if mark not in shown]
        """The message and field of each placeholder that the template left out."""
        self.missing_keys = {
            key
            for message in self.messages
            for key in _KEYS_WITH_TEXT.intersection(message)
            if message[key] not in shown
        }

    def is_turn(self, message: int) -> bool:
        return message >= 0 and self.messages[message]["role"] == "assistant"

    def gap(self, index: int) -> tuple[int, str]:
        """Where the template's own text before this placeholder starts, and that text."""
        start = self.placeholders[index - 1].end if index else 0
        end = self.placeholders[index].start if index < len(self.placeholders) else None
        return start, self.text[start:end]

    def tail(self, messages: int, *, prompt: bool) -> str:
        """What follows the last placeholder when only the first messages are rendered."""
        prefix = Conversation(self.messages[:messages], self.tools)
        return _PLACEHOLDER.split(self._template.render(prefix, prompt=prompt))[-1]

    def is_in_order(self) -> bool:
        """Whether each message of the user and the assistant appears once, in its turn."""
        shown = [
            place.message
            for place in self.placeholders
            if place.field == "content"
            and self.messages[place.message]["role"] in ("user", "assistant")
        ]
        return all(earlier < later for earlier, later in pairwise(shown))

    def _find_placeholders(self, text: str) -> list[Placeholder]:
        placeholders, seen = [], set()
        for match in _PLACEHOLDER.finditer(text):
            message, field = self._owners.get(match[0], (-1, "label"))
            if field == "call" and match[0] in seen:  # a result may repeat its function's name
                field = "label"
            seen.add(match[0])
            placeholders.append(Placeholder(*match.span(), message, field))
        return placeholders

    def _new_placeholder(self, message: int, field: Field) -> str:
        mark = f"Zq{len(self._owners):06d}z"
        self._owners[mark] = message, field
        return mark

    def _message(self, number: int, shape: MessageShape) -> Message:
        message: Message = {"role": shape.role}
        message["content"] = self._new_placeholder(number, "content") if shape.has_content else ""
        message |= {key: self._new_placeholder(number, "label") for key in shape.labels}
        if "tool_call_id" in message and self._unanswered_ids:
            message["tool_call_id"] = self._unanswered_ids.pop(0)
        if shape.has_reasoning:
            reasoning = self._new_placeholder(number, "reasoning")
            message["thinking"] = message["reasoning_content"] = reasoning
        if shape.calls:
            message["tool_calls"] = [self._call(number, *call) for call in shape.calls]
            self._unanswered_ids = [call["id"] for call in message["tool_calls"] if "id" in call]
        return message

    def _call(self, number: int, has_id: bool, as_string: bool) -> Message:
        name = self._new_placeholder(number, "call")
        arguments = {"query": self._new_placeholder(number, "call")}
        function = {"name": name, "arguments": dump_json(arguments) if as_string else arguments}
        named = {"id": self._new_placeholder(number, "label")} if has_id else {}
        return {**named, "type": "function", "function": function}

    def _tool(self, bare: bool) -> dict[str, Any]:
        properties = {"query": {"type": "string", "description": "What to find."}}
        function = {
            "name": self._new_placeholder(-1, "tools"),
            "description": "Finds things.",
            "parameters": {"type": "object", "properties": properties, "required": ["query"]},
        }
        return function if bare else {"type": "function", "function": function}
