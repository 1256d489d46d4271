"""From a conversation to its text and the spans to train on. Most take a single rendering."""

import re
from collections.abc import Callable, Iterator
from datetime import date
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from dprep.formats.errors import InputError, TokenizerError, excerpt
from dprep.preprocess.tokenizer.chat.conversation import Conversation
from dprep.preprocess.tokenizer.chat.losses import (
    are_verbatim,
    left_out_of_shape,
    lost_from_answers,
    require_calls,
)
from dprep.preprocess.tokenizer.chat.messages import dump_json, parse_json
from dprep.preprocess.tokenizer.chat.sandbox import Span, Template
from dprep.preprocess.tokenizer.chat.settings import (
    NO_STOP_TOKEN,
    RESERVED_ARGUMENTS,
    ChatSettings,
)
from dprep.preprocess.tokenizer.chat.skeleton import MessageShape, Shape, Skeleton, shape_of
from dprep.preprocess.tokenizer.chat.substitution import Substitution, with_checks
from dprep.preprocess.tokenizer.chat.turns import (
    TAG,
    TurnFormat,
    TurnLayout,
    block_owners,
    cannot_locate,
    simplest_skeleton,
)

_CACHED_SHAPES, _CACHED_ARGUMENTS = 1024, 16
_EMPTY_REASONING = re.compile(
    r"\s*(?:(?:<(?:\w+:)?think>|\[THINK\]|<\|START_THINKING\|>|<\|channel>thought)\s*)?"
    r"(</(?:\w+:)?think>|\[/THINK\]|<\|END_THINKING\|>|<channel\|>)\n*"
)
"""Its opening tag may have been in the generation prompt."""
_LONGEST_PREFILL, _LONGEST_HEADER = 24, 80
OTHER_WEIGHTS = "weights other than 0 and 1"


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    """The characters to train on, in order."""
    left_out: tuple[str, ...]
    """What the conversation holds but the template does not render, and any `CAUTIONS`."""


class _ShapePlan(NamedTuple):
    layout: TurnLayout | None
    """None where the template's generation blocks say what to train on."""
    messages: list[int]
    """The message of each turn or block."""
    left_out: tuple[str, ...]
    has_calls: bool
    substitution: Substitution | None = None


class Renderer:
    def __init__(self, settings: ChatSettings) -> None:
        today = date.fromisoformat(settings.date) if settings.date else date.min
        template = partial(Template, tokens=dict(settings.tokens), today=today)
        self._settings = settings
        self._templates = [template(settings.name, settings.template)]
        if source := settings.tool_template:
            self._templates.append(template(f"{settings.name} (tool_use)", source))
        self.reads = {name for each in self._templates for name in each.reads}
        """The variables that a template looks at."""
        self._given = lru_cache(_CACHED_ARGUMENTS)(self._with_arguments)
        try:
            self._usual = self._given("{}")
        except InputError as error:
            problem = error.message.replace(
                "the chat template fails on this", "it fails on a plain"
            )
            raise TokenizerError(
                f"the chat template {settings.name} cannot be used, as {problem}",
                error.cure or "Fix it, or give another with --chat-template.",
            ) from error
        self.closing = self._usual[0].format.closing if self._usual[0].format else None
        """What ends a turn, or None if the template's generation blocks settle that."""
        self.tags = self._usual[0].tags
        """Those that the template puts around the assistant's turns."""

    def render(self, conversation: Conversation) -> Rendered:
        """Raises `InputError` for a conversation that must be rejected."""
        if self._settings.last_turn_only:
            roles = [message["role"] for message in conversation.messages]
            turns = (number for number, role in enumerate(roles) if role == "assistant")
            conversation.train_from(max(turns, default=0))
        return self._renderer_of(conversation).render(conversation)

    def render_prompt(self, conversation: Conversation) -> str:
        """What a model would be given, of a conversation that has been rendered."""
        prompt = conversation.messages[: conversation.prompt_messages]
        template = self._renderer_of(conversation).template
        return template.render(Conversation(prompt, conversation.tools), prompt=True)

    def _renderer_of(self, conversation: Conversation) -> "_TemplateRenderer":
        renderers = self._usual
        if arguments := conversation.arguments:
            if fixed := [name for name in sorted(RESERVED_ARGUMENTS) if arguments.get(name)]:
                raise InputError(f"'chat_template_kwargs' may not set {fixed[0]!r}", "Remove it.")
            unread = arguments.keys() - self.reads - RESERVED_ARGUMENTS
            conversation.left_out += tuple(f"the argument {excerpt(n)}" for n in sorted(unread))
            renderers = self._given(
                dump_json({n: arguments[n] for n in arguments if n in self.reads})
            )
        return renderers[-1 if conversation.tools else 0]

    def _with_arguments(self, saved: str) -> list["_TemplateRenderer"]:
        """They may change how a turn is framed, so each set of them is studied anew."""
        arguments = parse_json(self._settings.arguments) | parse_json(saved)
        return [
            _TemplateRenderer(template.with_arguments(arguments), self._settings, bool(number))
            for number, template in enumerate(self._templates)
        ]


class _TemplateRenderer:
    def __init__(self, template: Template, settings: ChatSettings, has_tools: bool) -> None:
        self.template, self._skips_empty_reasoning = template, settings.skip_empty_reasoning
        self._plan = lru_cache(_CACHED_SHAPES)(self._make_plan)
        if not has_tools and not self._try_shape((False, ("user", "assistant"))):
            has_tools = bool(self._try_shape((True, ("user", "assistant"))))  # as Hermes's needs
        skeleton = simplest_skeleton(template, has_tools)
        self.format = None if skeleton.blocks else TurnFormat.of(skeleton, settings.stop_tokens)
        self._locate(skeleton)
        first = next(n for n, place in enumerate(skeleton.placeholders) if place.message == 1)
        self.tags = list(
            dict.fromkeys(TAG.findall(skeleton.gap(first)[1] + skeleton.gap(first + 1)[1]))
        )
        self._takes_bare_tools = self._try_shape((True, ("user", "assistant")), bare_tools=True)
        self._takes_objects, self._takes_strings = self._argument_forms()

    def render(self, conversation: Conversation) -> Rendered:
        self._adapt(conversation)
        plan = layout, owners, left_out, _, substitution = self._plan(shape_of(conversation))
        if substitution and (made := substitution.render(conversation.messages)):
            text, spans = made
        else:
            text, spans, left_out = self._with_jinja(conversation, plan)
        left_out += conversation.left_out
        weights = conversation.weights
        if weights or self._skips_empty_reasoning:
            if len(spans) != len(owners):
                raise cannot_locate("the generation blocks cannot be matched with the messages")
            trained = [
                each for each in zip(spans, owners, strict=True) if weights.get(each[1]) != 0
            ]
            spans = [span for span, _ in trained]
            if self._skips_empty_reasoning:
                spans = list(_without_empty_reasoning(conversation, text, trained))
            if any(weights.values()):
                left_out += (OTHER_WEIGHTS,)
        if layout and layout.unstopped and any(weights.get(n) != 0 for n in layout.unstopped):
            left_out += (NO_STOP_TOKEN,)
        return Rendered(text, spans, tuple(dict.fromkeys(left_out)) if left_out else ())

    def _turn_texts(self, text: str, spans: list[Span], owners: list[int]) -> dict[int, str]:
        """By message, with what the generation prompt holds of them. Empty if that is unknown."""
        turns: dict[int, str] = {}
        if len(spans) == len(owners):
            lead = len(self.format.prefill) if self.format else _LONGEST_PREFILL
            for (start, end), owner in zip(spans, owners, strict=True):
                own = text[start:end] if owner in turns else text[max(0, start - lead) : end]
                turns[owner] = turns.get(owner, "") + own
        return turns

    def _with_jinja(self, conversation: Conversation, plan: _ShapePlan) -> Rendered:
        layout, owners, left_out, has_calls, _ = plan
        if layout:
            text = self.template.render(conversation)
            if (spans := layout.spans(text)) is None:
                spans = self._spans_despite_quotes(conversation, layout, len(text))
        else:
            text, spans = self.template.render_marked(conversation)
            if spans is None:
                raise cannot_locate("some generation blocks are inside a macro or another block")
        if has_calls or not (layout and are_verbatim(conversation, text, spans, owners)):
            turns = self._turn_texts(text, spans, owners)
            require_calls(conversation, text, turns)
            left_out += tuple(lost_from_answers(conversation, text, turns, left_out))
        return Rendered(text, spans, left_out)

    @cached_property
    def _checked(self) -> Template:
        return with_checks(self.template)

    def _make_plan(self, shape: Shape) -> _ShapePlan:
        plan = self._locate(skeleton := Skeleton(self.template, shape))
        is_plain = not shape[0] and all(isinstance(message, str) for message in shape[1])
        # An answer may start with the prefill, and its turn then starts later.
        if is_plain and plan.layout and self.format and not self.format.prefill:
            spans = plan.layout.spans(skeleton.text) or []
            return plan._replace(substitution=Substitution.of(self._checked, skeleton, spans))
        return plan

    def _locate(self, skeleton: Skeleton) -> _ShapePlan:
        keys = (f"the key {key!r} of a message" for key in skeleton.missing_keys)
        left_out = tuple(sorted({*left_out_of_shape(skeleton), *keys}))
        has_calls = any("tool_calls" in message for message in skeleton.messages)
        if not self.format:
            return _ShapePlan(None, block_owners(skeleton), left_out, has_calls)
        layout = TurnLayout(skeleton, self.format)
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
        text = self.template.render(Conversation(messages, _map_strings(conversation.tools, alter)))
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
            skeleton = Skeleton(self.template, shape, bare_tools=bare_tools)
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


def _without_empty_reasoning(
    conversation: Conversation, text: str, turns: list[tuple[Span, int]]
) -> Iterator[Span]:
    for (start, end), number in turns:
        empty = _EMPTY_REASONING.match(text, start, end)
        if not empty and (
            tag := _EMPTY_REASONING.search(text, start, min(end, start + _LONGEST_HEADER))
        ):
            message = conversation.messages[number]
            is_own = tag[1] in message["content"] or message.get("reasoning_content", "").strip()
            empty = None if is_own else tag  # a generation block may start with the header
        yield from [(start, empty.start()), (empty.end(), end)] if empty else [(start, end)]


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
