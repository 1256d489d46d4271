"""The grammar of `--where`. It is parsed into a tree, and never run as code."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from dprep.formats.errors import UsageError, excerpt

MAX_LENGTH = 1 << 20
MAX_DEPTH = 50

Constant = str | int | float | bool | None

_TOKEN = re.compile(
    r"""\s*(?:(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    |(?P<number>[-+]?(?:\d[\d_]{0,99}(?:\.\d{0,99})?|\.\d{1,99})(?:[eE][-+]?\d{1,3})?)(?![\w.])
    |(?P<quoted>`[^`]+`)
    |(?P<word>\w[\w.-]*)
    |(?P<sign>[<>=!]=|<>|[<>=()\[\],])
    |(?P<other>\S))""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS: dict[str, Constant] = {"true": True, "false": False, "null": None, "none": None}
_WORDS = "and", "or", "not", "in", "is"
_COMPARISONS = {"=": "==", "<>": "!=", "is": "=="} | {
    s: s for s in ("==", "!=", "<", "<=", ">", ">=")
}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_CURE = 'Write, for example: score >= 3 and meta.lang in ["en", "de"]'


class Key(NamedTuple):
    path: str


class Test(NamedTuple):
    """A comparison, `in` a list of constants, or `has`, which is `in` the other way round."""

    sign: str
    key: str
    other: Key | Constant | list[Constant]


class Logic(NamedTuple):
    word: str
    parts: list["Test | Logic"]


Node = Test | Logic


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


def parse_where(text: str) -> Node:
    if len(text) > MAX_LENGTH:
        raise UsageError(f"--where has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    parser = _Parser(text)
    tree = parser.joined("or", 0)
    parser.require("", "`and`, `or` or the end")
    return tree


def spelt(node: Node) -> str:
    """The same for the same tree."""
    if isinstance(node, Logic):
        parts = [
            f"({spelt(part)})" if isinstance(part, Logic) else spelt(part) for part in node.parts
        ]
        return f"not {parts[0]}" if node.word == "not" else f" {node.word} ".join(parts)
    key, other = _spelt(Key(node.key)), _spelt(node.other)
    return f"{other} in {key}" if node.sign == "has" else f"{key} {node.sign} {other}"


def _spelt(operand: Key | Constant | list[Constant]) -> str:
    if not isinstance(operand, Key):
        return json.dumps(operand, ensure_ascii=False)
    plain = re.fullmatch(r"[^\W\d][\w.]*", operand.path)
    reserved = operand.path.lower() in (*_WORDS, *_CONSTANTS)
    return operand.path if plain and not reserved else f"`{operand.path}`"


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._tokens = text, [_Token("end", "", len(text))]
        for found in reversed(list(_TOKEN.finditer(text.rstrip()))):
            kind = str(found.lastgroup)
            token = _Token(kind, found[kind], found.start(kind))
            if kind == "word" and token.text.lower() in _WORDS:
                token = _Token("sign", token.text.lower(), token.start)
            self._tokens.append(token)

    def joined(self, word: str, depth: int) -> Node:
        parts: list[Node] = []
        while not parts or self._take(word):
            parts.append(self.joined("and", depth) if word == "or" else self._negated(depth))
        return Logic(word, parts) if len(parts) > 1 else parts[0]

    def require(self, sign: str, expected: str) -> None:
        if not self._take(sign):
            raise self._error(expected)

    def _negated(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise UsageError(f"--where is nested more than {MAX_DEPTH} deep")
        if self._take("not"):
            return Logic("not", [self._negated(depth + 1)])
        if not self._take("("):
            return self._comparisons()
        inner = self.joined("or", depth + 1)
        self.require(")", "a closing bracket")
        return inner

    def _comparisons(self) -> Node:
        left, tests = self._operand(), list[Node]()
        while sign := self._take(*_COMPARISONS):
            sign = "!=" if sign == "is" and self._take("not") else _COMPARISONS[sign]
            tests.append(self._compared(left, sign, left := self._operand()))
        if tests:
            return Logic("and", tests) if len(tests) > 1 else tests[0]
        if (negated := self._take("not")) or self._tokens[-1].text == "in":
            self.require("in", "`in`")
            return Logic("not", [self._within(left)]) if negated else self._within(left)
        if not isinstance(left, Key):
            raise self._error("a comparison")
        return Test("==", left.path, True)

    def _compared(self, left: Key | Constant, sign: str, right: Key | Constant) -> Test:
        if not isinstance(left, Key):
            left, sign, right = right, _MIRRORED.get(sign, sign), left
        if not isinstance(left, Key):
            raise UsageError("--where compares two constants", "Write a key without quotes.")
        if sign in _MIRRORED and (right is None or isinstance(right, bool)):
            raise UsageError(f"--where: {sign} does not apply to {_spelt(right)}", "Use == or !=.")
        return Test(sign, left.path, right)

    def _within(self, left: Key | Constant) -> Test:
        if not isinstance(left, Key):
            if left is None or not isinstance(holder := self._operand(), Key):
                raise self._error("a key on one side of `in`")
            return Test("has", holder.path, left)
        if not (opening := self._take("[", "(")):
            raise self._error("a list")
        items, closing = list[Constant](), "]" if opening == "[" else ")"
        while not self._take(closing):
            if isinstance(item := self._operand(), Key) or item is None:
                cure = "Put a string in quotes." if item else "Test for it with == null."
                raise UsageError(f"--where: a list may not hold {_spelt(item)}", cure)
            items.append(item)
            if self._tokens[-1].text != closing:
                self.require(",", f"a comma or {closing}")
        return Test("in", left.path, items)

    def _operand(self) -> Key | Constant:
        kind, text, _ = self._tokens[-1]
        if kind not in ("string", "number", "quoted", "word"):
            raise self._error("a key, a number or a string")
        operand: Key | Constant = Key(text.strip("`"))
        if kind == "word":
            operand = _CONSTANTS.get(text.lower(), operand)
        elif kind != "quoted":
            try:
                operand = _string(text) if kind == "string" else _number(text)
            except ValueError:
                raise self._error(f"a {kind} as JSON writes it") from None
        self._tokens.pop()
        return operand

    def _take(self, *signs: str) -> str | None:
        if (token := self._tokens[-1]).kind not in ("sign", "end") or token.text not in signs:
            return None
        return self._tokens.pop().text or "end"

    def _error(self, expected: str) -> UsageError:
        start = self._tokens[-1].start
        found = excerpt(self._text[start:], 30) if start < len(self._text) else "the end"
        return UsageError(f"--where, column {start + 1}: expected {expected}, found {found}", _CURE)


def _string(quoted: str) -> str:
    as_json = {"\\'": "'", '"': '\\"'}
    inner = re.sub(r'(?s)\\.|"', lambda found: as_json.get(found[0], found[0]), quoted[1:-1])
    return str(json.loads(f'"{inner}"', strict=False)).encode().decode()


def _number(text: str) -> int | float:
    with suppress(ValueError):
        return int(text)
    if abs(number := float(text)) == float("inf"):
        raise ValueError(text)
    return number
