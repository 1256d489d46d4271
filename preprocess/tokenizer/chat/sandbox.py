"""Jinja as transformers sets it up for chat templates, which are untrusted code."""

import copy
import json
from collections.abc import Callable
from datetime import date
from types import BuiltinMethodType
from typing import Any, NoReturn, Self

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from dprep.formats.errors import InputError, TokenizerError
from dprep.preprocess.tokenizer.chat import limits
from dprep.preprocess.tokenizer.chat.conversation import Conversation

Span = tuple[int, int]

_BLOCKS = "generation blocks"  # no template can name this variable
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_FACTS = frozenset(("first", "last", "index", "index0", "length", "previtem", "nextitem"))
_TEXT_METHODS = frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip"))


class _Generated(str):
    """The output of a generation block, told from the rest by its type."""

    __slots__ = ()


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_mark"), [], [], body).set_lineno(line)

    @pass_context
    def _mark(self, context: Context, caller: Callable[[], str]) -> str:
        context.parent[_BLOCKS].append(block := _Generated(caller()))
        return block


class _Sandbox(ImmutableSandboxedEnvironment):
    """Its checks take most of a rendering's time, so what is plainly safe goes straight through."""

    intercepted_binops = frozenset(("*", "**"))
    concat = staticmethod(limits.limited_join)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (
            (kind is LoopContext and attribute in _LOOP_FACTS)
            or (kind is str and attribute in _TEXT_METHODS)
            or (kind is dict and attribute in ("get", "items"))
        ):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        if type(function) is BuiltinMethodType and function.__name__ in _TEXT_METHODS:
            named.pop("_loop_vars", None)  # Jinja adds these two to every call in a loop or block
            named.pop("_block_vars", None)
            return function(*arguments, **named)
        if type(function) is BuiltinMethodType and function.__name__ in limits.PADDING:
            function = limits.limited_padding(function)
        return super().call(context, function, *arguments, **named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for count, other in ((right, left), (left, right)):
            if isinstance(count, int) and isinstance(other, str | list | tuple):
                limits.check_repeats(count * len(other))
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            limits.check_repeats(bits * right if operator == "**" else bits + right.bit_length())
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if isinstance(indent, int):
        limits.check_repeats(indent)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class Template:
    def __init__(self, name: str, source: str, tokens: dict[str, str], today: date) -> None:
        self.name, self._source = name, source
        self._sandbox = sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.filters[limits.COUNTER] = limits.count_steps
        for padding in limits.PADDING & sandbox.filters.keys():
            sandbox.filters[padding] = limits.limited_padding(sandbox.filters[padding])
        del sandbox.filters["random"]  # a task must give the same bytes each time
        available = {
            "dict": lambda *pairs, **named: dict(*pairs, **named),
            **{name: sandbox.globals[name] for name in ("namespace", "cycler", "joiner")},
            "range": limits.limited_range,
            "raise_exception": _raise_exception,
            "strftime_now": lambda format: today.strftime(format),
            "documents": None,
            **tokens,
        }
        sandbox.globals.clear()
        try:
            tree = sandbox.parse(source)
            self.reads = meta.find_undeclared_variables(tree)
            self._compiled = sandbox.from_string(limits.with_step_counts(tree))
        except (TemplateError, RecursionError, SyntaxError, ValueError) as error:
            line = f", line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise TokenizerError(
                f"the chat template {name}{line} is not valid Jinja: {error}",
                "Fix it, or give another with --chat-template.",
            ) from error
        self._variables = {name: value for name, value in available.items() if name in self.reads}

    def rewritten(
        self, rewrite: Callable[[nodes.Template], None], filters: dict[str, Callable[..., Any]]
    ) -> Self:
        """With its syntax tree changed in place, to use those filters."""
        self._sandbox.filters.update(filters)
        rewrite(tree := self._sandbox.parse(self._source))
        other = copy.copy(self)
        other._compiled = self._sandbox.from_string(limits.with_step_counts(tree))
        return other

    def with_arguments(self, arguments: dict[str, Any]) -> Self:
        (other := copy.copy(self))._variables = self._variables | arguments
        return other

    def render(self, conversation: Conversation, *, prompt: bool = False) -> str:
        return "".join(self._chunks(conversation, prompt, []))

    def render_marked(self, conversation: Conversation) -> tuple[str, list[Span] | None]:
        """The text, and where its generation blocks lie, unless a macro has swallowed some."""
        blocks: list[str] = []
        chunks, spans, position = self._chunks(conversation, False, blocks), [], 0
        for chunk in chunks:
            if type(chunk) is _Generated:
                spans.append((position, position + len(chunk)))
            position += len(chunk)
        return "".join(chunks), spans if len(spans) == len(blocks) else None

    def _chunks(self, conversation: Conversation, prompt: bool, blocks: list[str]) -> list[str]:
        variables = {
            **self._variables,
            "messages": conversation.messages,
            "tools": conversation.tools,
            "add_generation_prompt": prompt,
            _BLOCKS: blocks,
            limits.COUNTER: limits.StepCounter(),
        }
        try:
            context = self._compiled.new_context(variables, shared=True)
            return limits.limited_list(self._compiled.root_render_func(context))
        except MemoryError:  # not the record's fault, so it must not be rejected
            raise
        except Exception as error:  # a template can raise whatever Python can
            raise InputError(f"the chat template fails on this conversation: {error}") from error
