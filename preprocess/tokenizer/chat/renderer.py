"""From a conversation to its text and the spans to train on. Most take a single rendering."""

from collections.abc import Callable, Iterable
from datetime import date
from functools import lru_cache, partial
from typing import Any, NamedTuple

from dprep.formats.errors import InputError, TokenizerError, excerpt
from dprep.preprocess.tokenizer.chat.conversation import Conversation, dump_json, parse_json
from dprep.preprocess.tokenizer.chat.sandbox import Span, Template
from dprep.preprocess.tokenizer.chat.settings import ChatSettings
from dprep.preprocess.tokenizer.chat.skeleton import MessageShape, Shape, Skeleton, shape_of
from dprep.preprocess.tokenizer.chat.turns import (
    TurnFormat,
    TurnLayout,
    block_owners,
    cannot_locate,
    simplest_skeleton,
)

_CACHED_SHAPES = 1024


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    """The characters to train on, in order."""
    left_out: tuple[str, ...]
    """What the conversation holds but the template does not render."""


class _ShapePlan(NamedTuple):
    layout: TurnLayout | None
    """None where the template's generation blocks say what to train on."""
    messages: list[int]
    """The message of each turn or block."""
    left_out: tuple[str, ...]
    has_calls: bool


class Renderer:
    def __init__(self, settings: ChatSettings) -> None:
        today = date.fromisoformat(settings.date) if settings.date else date.min
        template = partial(Template, tokens=dict(settings.tokens), today=today)
        self._plain = _TemplateRenderer(template(settings.name, settings.template))
        self._with_tools = self._plain
        if source := settings.tool_template:
            for_tools = template(f"{settings.name} (tool_use)", source)
            self._with_tools = _TemplateRenderer(for_tools, has_tools=True)
        self.closing = self._plain.closing
        """What ends a turn, or None if the template's generation blocks settle that."""

    def render(self, conversation: Conversation) -> Rendered:
        """Raises `InputError` for a conversation that must be rejected."""
        return (self._with_tools if conversation.tools else self._plain).render(conversation)


class _TemplateRenderer:
    def __init__(self, template: Template, *, has_tools: bool = False) -> None:
        self._template = template
        self._plan = lru_cache(_CACHED_SHAPES)(self._make_plan)
        try:
            skeleton = simplest_skeleton(template, has_tools)
            self._format = None if skeleton.blocks else TurnFormat.of(skeleton)
            self._plan((has_tools, ("user", "assistant") * 2))
        except InputError as error:
            problem = error.message.replace(
                "the chat template fails on this", "it fails on a plain"
            )
            raise TokenizerError(
                f"the chat template {template.name} cannot be used, as {problem}",
                error.cure or "Fix it, or give another with --chat-template.",
            ) from error
        self.closing = self._format.closing if self._format else None
        self._takes_bare_tools = self._try_shape((True, ("user", "assistant")), bare_tools=True)
        self._takes_objects, self._takes_strings = self._argument_forms()

    def render(self, conversation: Conversation) -> Rendered:
        self._adapt(conversation)
        layout, messages, left_out, has_calls = self._plan(shape_of(conversation))
        if layout:
            text = self._template.render(conversation)
            if (spans := layout.spans(text)) is None:
                spans = self._spans_despite_quotes(conversation, layout, len(text))
        else:
            text, spans = self._template.render_marked(conversation)
            if spans is None:
                raise cannot_locate("some generation blocks are inside a macro or another block")
        if has_calls:
            _require_calls(conversation, text, spans, messages)
        if weights := conversation.weights:
            if len(spans) != len(messages):
                raise cannot_locate("the generation blocks cannot be matched with the messages")
            spans = [span for span, n in zip(spans, messages, strict=True) if weights.get(n) != 0]
            if any(weights.values()):
                left_out = (*left_out, "weights other than 0 and 1")
        return Rendered(text, spans, left_out)

    def _make_plan(self, shape: Shape) -> _ShapePlan:
        skeleton = Skeleton(self._template, shape)
        left_out = tuple(sorted(set(_left_out(skeleton))))
        has_calls = any("tool_calls" in message for message in skeleton.messages)
        if not self._format:
            return _ShapePlan(None, block_owners(skeleton), left_out, has_calls)
        layout = TurnLayout(skeleton, self._format)
        return _ShapePlan(layout, layout.messages, left_out, has_calls)

    def _spans_despite_quotes(
        self, conversation: Conversation, layout: TurnLayout, length: int
    ) -> list[Span]:
        """A message quotes a marker. Alter each quote, keeping its length, and look again."""

        def alter(text: str) -> str:
            for marker in layout.markers:
                text = text.replace(marker, _altered(marker))
            return text

        messages = [{**_map_strings(m, alter), "role": m["role"]} for m in conversation.messages]
        text = self._template.render(
            Conversation(messages, _map_strings(conversation.tools, alter))
        )
        if len(text) != length or (spans := layout.spans(text)) is None:
            raise cannot_locate("the template frames this conversation unlike others of its shape")
        return spans

    def _adapt(self, conversation: Conversation) -> None:
        """Put tools and arguments in another form, only if the template would garble this one."""
        if conversation.tools and not self._takes_bare_tools:
            conversation.tools = [
                {"type": "function", "function": tool} if "name" in tool else tool
                for tool in conversation.tools
            ]
        if self._takes_objects == self._takes_strings:
            return
        for number, message in enumerate(conversation.messages, 1):
            for call in message.get("tool_calls", ()):
                arguments = (function := call["function"])["arguments"]
                if self._takes_strings and not isinstance(arguments, str):
                    function["arguments"] = dump_json(arguments)
                elif self._takes_objects and isinstance(arguments, str):
                    try:
                        function["arguments"] = parse_json(arguments.strip() or "{}")
                    except InputError as error:
                        place = f"message {number}: in the tool call's arguments"
                        raise InputError(f"{place}, {error.message}") from None

    def _try_shape(self, shape: Shape, *, bare_tools: bool = False) -> Skeleton | None:
        """The skeleton, unless the template fails on it, or drops its tools or calls."""
        try:
            skeleton = Skeleton(self._template, shape, bare_tools=bare_tools)
        except InputError:
            return None
        wanted = "tools" if bare_tools else "call"
        return None if any(field == wanted for _, field in skeleton.missing) else skeleton

    def _argument_forms(self) -> tuple[bool, bool]:
        """Whether a call's arguments may be an object, and whether a string of JSON."""
        calls = (MessageShape("assistant", False, calls=((True, kind),)) for kind in (False, True))
        as_object, as_string = (self._try_shape((True, ("user", call))) for call in calls)
        if not (as_object and as_string):
            return bool(as_object), bool(as_string)
        printed = repr(as_object.messages[1]["tool_calls"][0]["function"]["arguments"])
        return True, as_string.text == as_object.text or printed in as_object.text


def _left_out(skeleton: Skeleton) -> Iterable[str]:
    """Raises if the rest would make no sense without what the template dropped."""
    for number, field in skeleton.missing:
        message = skeleton.messages[number]
        role = message["role"]
        if field == "call":
            raise _dropped("the tool call in", number)
        if field == "tools":
            yield "tool definitions"
        elif field == "reasoning":
            yield "reasoning"
        elif field == "content" and "tool_calls" in message:
            yield "text beside a tool call"
        elif field == "content" and role in ("system", "developer"):
            yield "system messages"
        elif field == "content":
            raise _dropped(f"the {role}'s text in", number)


def _require_calls(
    conversation: Conversation, text: str, spans: list[Span], owners: list[int]
) -> None:
    """A template that renders the skeleton's calls may still drop some real ones."""
    turns: dict[int, str] = {}
    if len(spans) == len(owners):
        for (start, end), owner in zip(spans, owners, strict=True):
            turns[owner] = turns.get(owner, "") + text[start:end]
    for number, message in enumerate(conversation.messages):
        for call in message.get("tool_calls", ()):
            name, turn = call["function"]["name"], turns.get(number, text)
            if name not in turn and dump_json(name) not in turn:
                raise _dropped(f"the tool call {excerpt(name)} in", number)


def _dropped(what: str, message: int) -> InputError:
    problem = f"the chat template drops {what} message {message + 1}"
    return InputError(problem, "Give a --chat-template that renders it.")


def _altered(marker: str) -> str:
    """With one character changed, but none that JSON would escape or trimming remove."""
    for index, character in enumerate(marker):
        if "!" <= character <= "}" and character not in '"\\':
            return f"{marker[:index]}~{marker[index + 1 :]}"
    return f"\u3013{marker[1:]}"


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
