"""Rendering without Jinja, where a template only copies or trims the texts of a shape.

That is found out by rendering the skeleton once more, with a check on every value that any
operation could look into. Whatever is not known to be blind to a text counts as looking at it.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from types import BuiltinMethodType
from typing import Any

from jinja2 import nodes
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from dprep.formats.errors import InputError
from dprep.preprocess.tokenizer.chat.conversation import Conversation
from dprep.preprocess.tokenizer.chat.messages import Message
from dprep.preprocess.tokenizer.chat.sandbox import Span, Template
from dprep.preprocess.tokenizer.chat.skeleton import Skeleton

_SLOT = re.compile(r"Zq(\d{6})([zt])")
"""A placeholder, which ends in `t` once it is trimmed."""
_CHECK = "text check"  # no template can name this filter
_LONGEST = 1 << 20
"""Longer texts go through Jinja, which holds them to its limits."""
_BLIND_TESTS = "string", "defined", "undefined", "none", "mapping", "iterable", "sequence"
_BLIND_TO: dict[str, tuple[type, ...]] = {
    "output": (str,),
    "attribute": (dict, Namespace, LoopContext),
    "item": (dict, list),
    "count": (list,),
    "keys": (dict,),
}
"""For each use of a value, the types whose texts it leaves unread."""


class Substitution:
    def __init__(self, text: str, spans: list[Span]) -> None:
        """`text` is the skeleton's, with its trimmed placeholders marked."""
        found = list(_SLOT.finditer(text))
        self._slots = [(int(slot[1]), slot[2] == "t") for slot in found]
        self._parts = [part for own in _SLOT.split(text)[::3] for part in (own, "")][:-1]
        starts = [0, *(slot.end() for slot in found)]

        def place(position: int) -> tuple[int, int]:
            number = bisect_right(starts, position) - 1
            return 2 * number, position - starts[number]

        self._spans = [(*place(start), *place(end)) for start, end in spans]

    @classmethod
    def of(cls, checked: Template, skeleton: Skeleton, spans: list[Span]) -> "Substitution | None":
        """`checked` comes from `with_checks`, and each message is only a role and its content."""
        try:
            text = checked.render(Conversation(skeleton.messages))
        except InputError:
            return None
        numbers = [int(number) for number, _ in _SLOT.findall(text)]
        are_own = len(set(numbers) & set(range(len(skeleton.messages)))) == len(numbers)
        return cls(text, spans) if are_own and _SLOT.sub(r"Zq\1z", text) == skeleton.text else None

    def render(self, messages: list[Message]) -> tuple[str, list[Span]] | None:
        """None if a text is blank, which a template can tell without looking into it."""
        texts = [message["content"] for message in messages]
        if any(map(str.isspace, texts)):
            return None
        parts = self._parts.copy()
        parts[1::2] = [texts[n].strip() if trims else texts[n] for n, trims in self._slots]
        at = [0, *accumulate(map(len, parts))]
        spans = [(at[first] + start, at[last] + end) for first, start, last, end in self._spans]
        return ("".join(parts), spans) if at[-1] <= _LONGEST else None


def with_checks(template: Template) -> Template:
    """It fails where it looks into a placeholder."""
    return template.rewritten(_add_checks, {_CHECK: _check})


def _add_checks(tree: nodes.Template) -> None:
    for node in list(tree.find_all(nodes.Node)):
        for field, use in _operands(node):
            value = getattr(node, field)
            if isinstance(value, list):
                setattr(node, field, [_checked(each, use) for each in value])
            else:
                setattr(node, field, _checked(value, use))


def _checked(value: Any, use: str) -> Any:
    if not isinstance(value, nodes.Expr) or isinstance(value, nodes.Slice | nodes.TemplateData):
        return value
    return nodes.Filter(value, _CHECK, [nodes.Const(use)], [], None, None)


def _operands(node: nodes.Node) -> Iterator[tuple[str, str]]:
    """The fields whose values it could look into, and how. Any other it only passes on."""
    match node:
        case nodes.Filter(node=None):  # it takes the output of a block
            node.name, node.args, node.kwargs = _CHECK, [nodes.Const("block")], []
        case nodes.Keyword(key="autoescape"):
            yield "value", "block"
        case nodes.Filter(name="trim", args=[], kwargs=[], dyn_args=None, dyn_kwargs=None):
            yield "node", "trim"
        case nodes.Filter(name="length" | "count"):
            yield "node", "count"
        case nodes.Test() if node.name in _BLIND_TESTS:
            pass
        case nodes.Add() | nodes.And() | nodes.Or() | nodes.Not() | nodes.CondExpr():
            pass
        case nodes.List() | nodes.Tuple():
            pass
        case nodes.Output() | nodes.Concat():
            yield "nodes", "output"
        case nodes.Getattr():
            yield "node", "attribute"
        case nodes.Getitem():
            yield from (("node", "item"), ("arg", "any"))
        case nodes.Compare(ops=[*middle, _]):
            yield "expr", "any"
            for operand in middle:  # in `a in b == c`, b is compared too
                operand.expr = _checked(operand.expr, "any")
        case nodes.Operand(op="in" | "notin"):
            yield "expr", "keys"
        case nodes.For():
            yield "iter", "any" if isinstance(node.target, nodes.Tuple) else "item"
        case nodes.Assign() if isinstance(node.target, nodes.Tuple):
            yield "node", "any"
        case nodes.Expr() | nodes.Helper():
            yield from ((field, "any") for field in node.fields)


def _check(value: Any, use: str) -> Any:
    if use == "trim" and type(value) is str and _SLOT.fullmatch(value):
        return f"{value[:-1]}t"
    if type(value) in _BLIND_TO.get(use, ()):
        return value
    is_method = type(value) is BuiltinMethodType and type(value.__self__) is list  # texts["count"]
    shown = repr(value)  # a loop does not show its items, but can give them
    if use == "block" or is_method or "<LoopContext" in shown or _SLOT.search(shown):
        raise InputError("the template looks into a text")
    return value
