"""A conversation's shape, rendered with a unique stand-in for each of its texts.

What lies between the stand-ins is the template's own, so turns can be found there with certainty.
"""

import re
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from dprep.preprocess.tokenizer.chat.conversation import Conversation, Message, dump_json
from dprep.preprocess.tokenizer.chat.sandbox import Template

Field = Literal["content", "reasoning", "call", "label", "tools"]

# Nine letters and digits, since Mistral's templates demand that of a call's id.
_STAND_IN = re.compile(r"Zq\d{6}z")
_READ_APART = frozenset(("role", "content", "reasoning_content", "thinking", "reasoning"))


class MessageShape(NamedTuple):
    role: str
    has_content: bool = True
    has_reasoning: bool = False
    calls: tuple[tuple[bool, bool], ...] = ()
    """For each, whether it has an id, and whether its arguments are a string."""
    labels: tuple[str, ...] = ()
    """The keys of its other strings, such as `name`."""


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
        # A turn needs a stand-in to be found by, even if it is empty.
        bool(message["content"]) or not (calls or role in ("system", "developer")),
        bool(message.get("reasoning_content")),
        tuple(("id" in call, isinstance(call["function"]["arguments"], str)) for call in calls),
        tuple(k for k, value in message.items() if k not in _READ_APART and isinstance(value, str)),
    )


class Place(NamedTuple):
    """Where a stand-in was rendered."""

    start: int
    end: int
    message: int
    field: Field


class Skeleton:
    def __init__(self, template: Template, shape: Shape, *, bare_tools: bool = False) -> None:
        self._template = template
        self._owners: dict[str, tuple[int, Field]] = {}
        self._open_ids: list[str] = []
        has_tools, shapes = shape
        self.messages = [
            self._message(number, MessageShape(each) if isinstance(each, str) else each)
            for number, each in enumerate(shapes)
        ]
        self.tools = [self._tool(bare_tools)] if has_tools else None
        self.text, blocks = template.render_marked(Conversation(self.messages, self.tools))
        self.blocks = blocks or []
        self.places = self._places(self.text)
        shown = set(_STAND_IN.findall(self.text))
        self.missing = [owner for mark, owner in self._owners.items() if mark not in shown]
        """The message and field of each stand-in that the template left out."""

    def is_turn(self, message: int) -> bool:
        return message >= 0 and self.messages[message]["role"] == "assistant"

    def gap(self, index: int) -> tuple[int, str]:
        """Where the template's own text before `places[index]` starts, and that text."""
        start = self.places[index - 1].end if index else 0
        end = self.places[index].start if index < len(self.places) else None
        return start, self.text[start:end]

    def tail(self, messages: int, *, prompt: bool) -> str:
        """What follows the last stand-in when only the first messages are rendered."""
        prefix = Conversation(self.messages[:messages], self.tools)
        return _STAND_IN.split(self._template.render(prefix, prompt=prompt))[-1]

    def is_in_order(self) -> bool:
        """Whether each message of the user and the assistant appears once, in its turn."""
        said = [
            place.message
            for place in self.places
            if place.field == "content"
            and self.messages[place.message]["role"] in ("user", "assistant")
        ]
        return all(earlier < later for earlier, later in pairwise(said))

    def _places(self, text: str) -> list[Place]:
        places, seen = [], set()
        for match in _STAND_IN.finditer(text):
            message, field = self._owners.get(match[0], (-1, "label"))
            if field == "call" and match[0] in seen:  # a result may repeat its function's name
                field = "label"
            seen.add(match[0])
            places.append(Place(*match.span(), message, field))
        return places

    def _mark(self, message: int, field: Field) -> str:
        mark = f"Zq{len(self._owners):06d}z"
        self._owners[mark] = message, field
        return mark

    def _message(self, number: int, shape: MessageShape) -> Message:
        message: Message = {"role": shape.role}
        message["content"] = self._mark(number, "content") if shape.has_content else ""
        message |= {key: self._mark(number, "label") for key in shape.labels}
        if "tool_call_id" in message and self._open_ids:
            message["tool_call_id"] = self._open_ids.pop(0)
        if shape.has_reasoning:
            message["thinking"] = message["reasoning_content"] = self._mark(number, "reasoning")
        if shape.calls:
            message["tool_calls"] = [self._call(number, *call) for call in shape.calls]
            self._open_ids = [call["id"] for call in message["tool_calls"] if "id" in call]
        return message

    def _call(self, number: int, has_id: bool, as_string: bool) -> Message:
        name, arguments = self._mark(number, "call"), {"query": self._mark(number, "call")}
        function = {"name": name, "arguments": dump_json(arguments) if as_string else arguments}
        named = {"id": self._mark(number, "label")} if has_id else {}
        return {**named, "type": "function", "function": function}

    def _tool(self, bare: bool) -> dict[str, Any]:
        properties = {"query": {"type": "string", "description": "What to find."}}
        function = {
            "name": self._mark(-1, "tools"),
            "description": "Finds things.",
            "parameters": {"type": "object", "properties": properties, "required": ["query"]},
        }
        return function if bare else {"type": "function", "function": function}
