"""A split pattern in Oniguruma's syntax, as a graph of states. What is not known here is refused.

An *atom* is a part of the pattern that matches one character. It is kept as text, since only
`tokenizers` can say which characters those are.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NoReturn

from dprep.formats.errors import excerpt
from dprep.preprocess.tokenizer.structure import NoFastEngine

ANY = r"[\s\S]"

_MAX_STATES = 1000
_ANCHORS = {
    "^": rf"(?<![^\n])(?={ANY})",
    "$": r"(?![^\n])",
    r"\A": rf"(?<!{ANY})",
    r"\z": rf"(?!{ANY})",
    r"\Z": r"(?=\n?\z)",
    r"\b": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)",
    r"\B": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)",
}
_ANCHOR = re.compile("|".join(map(re.escape, _ANCHORS)))
_ESCAPE = re.compile(
    r"\\(?:[pP]\{[^}]*\}|x\{\w+\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4}|[dDsSwWhHrntfvae]|[^\w])|\."
)
_GROUP = re.compile(r"\((?:\?(:|>|i:|<?[=!])|\?<\w+>|(?![?*]))")
_REPEAT = re.compile(r"([?*+])([?+]?)|\{(\d+)\}|\{(?!,\})(\d*),(\d*)\}(\??)")
_IN_BRACKETS = re.compile(r"\\.|\[\^?\]?|\]", re.DOTALL)
_SIMPLY_FOLDED = re.compile(
    r"\[(\^.+|(\w-\w|[\w'’]|\\[dsrnt])+\])|\\x\{([0-7]?\w|2019)\}|\\[pP].+|\\[dDsSwWrnt\W]|\.",
    re.ASCII,
)
"""Without case, these still match only one character. `[\\p{L}]` does not, since it holds ß."""
_FOLDED_FROM_ONE = re.compile("s[st]|f[fil]", re.IGNORECASE)
"""Without case, these match one character too: ß, or a ligature."""


@dataclass(eq=False)
class State:
    """`either` tries `then` before `other`. `ahead` asks whether `other` matches from here."""

    kind: Literal["char", "either", "ahead", "behind", "accept"]
    then: "State"
    other: "State"
    atom: str = ""
    negated: bool = False


ACCEPT = State("accept", None, None)  # type: ignore[arg-type]
Part = Callable[[State], State]
"""From what follows a part of the pattern, to that part's first state."""


def literal(text: str) -> str:
    return "".join(f"\\x{{{ord(char):x}}}" for char in text)


class Regex:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._rest = pattern, pattern
        self.states: list[State] = []
        self.start = self._choice(caseless=False)(ACCEPT)
        if self._rest:
            self._refuse()

    def _choice(self, caseless: bool) -> Part:
        choices = [self._sequence(caseless)]
        while self._take(r"\|"):
            choices.append(self._sequence(caseless))
        return lambda then: reduce(self._either, (choice(then) for choice in choices))

    def _sequence(self, caseless: bool) -> Part:
        parts: list[Part] = []
        while self._rest[:1] not in ("", "|", ")"):
            if caseless and _FOLDED_FROM_ONE.match(re.sub(r"[()?:]", "", self._rest)):
                self._refuse()
            if self._take(r"\(\?i\)"):  # to Oniguruma, a(?i)b|c is a(?i:b|c)
                part = self._choice(caseless=True)
            elif self._take(_ANCHOR, peek=True) or self._rest[0] == "(":
                part = self._group(caseless)
            else:
                part = self._char(self._atom(caseless))
            while repeat := self._take(_REPEAT):
                part = self._repeated(part, repeat)
            parts.append(part)
        return lambda then: reduce(lambda state, part: part(state), reversed(parts), then)

    def _group(self, caseless: bool) -> Part:
        if anchor := self._take(_ANCHOR):
            self._rest, caseless = f"({_ANCHORS[anchor[0]]}){self._rest}", False
        kind = (self._take(_GROUP) or self._refuse())[1] or ":"
        if kind[0] == "<":
            atom = self._atom(caseless)
            part: Part = lambda then: self._add("behind", then, ACCEPT, atom, "!" in kind)  # noqa: E731
        else:
            part = inner = self._choice(caseless or kind == "i:")
            if kind in "=!":
                part = lambda then: self._add("ahead", then, inner(ACCEPT), "", kind == "!")  # noqa: E731
            elif kind == ">":
                part = self._atomic(inner)
        return part if self._take(r"\)") else self._refuse()

    def _atom(self, caseless: bool) -> str:
        if escape := self._take(_ESCAPE):
            atom = escape[0]
        elif self._rest.startswith("["):
            atom = self._brackets()
        else:
            atom = literal((self._take(r"[^\\()|?*+^$]") or self._refuse())[0])
        if caseless and not _SIMPLY_FOLDED.fullmatch(atom):
            self._refuse()
        return f"(?i:{atom})" if caseless else atom

    def _brackets(self) -> str:
        depth = 0
        for found in _IN_BRACKETS.finditer(self._rest):
            if not (depth := depth + found[0].startswith("[") - (found[0] == "]")):
                atom, self._rest = self._rest[: found.end()], self._rest[found.end() :]
                return atom
        return self._refuse()

    def _repeated(self, body: Part, repeat: re.Match[str]) -> Part:
        sign, manner, exactly, low, high, lazily = repeat.groups("")
        low, high = {"?": "01", "*": ("0", ""), "+": ("1", "")}.get(sign, (low, high))
        least, most = int(exactly or low or 0), int(exactly or high or -1)
        if 0 <= most < least or max(least, most) > _MAX_STATES:
            self._refuse()
        order = -1 if "?" in (manner, lazily) else 1

        def link(stop: State) -> State:
            then = stop
            if most < 0:
                then = self._either(stop, stop)
                then.then, then.other = (body(then), stop)[::order]
            for _ in range(most - least):
                then = self._either(*(body(then), stop)[::order])
            for _ in range(least):
                then = body(then)
            return then

        return self._atomic(link) if manner == "+" else link

    def _atomic(self, body: Part) -> Part:
        """A second choice is open only where the first cannot reach the end of the body."""

        def link(then: State) -> State:
            before = len(self.states)
            body(ACCEPT)
            alone, start = self.states[before:], body(then)
            for twin, state in zip(alone, self.states[before + len(alone) :], strict=True):
                if state.kind == "either":
                    state.other = self._add("ahead", state.other, twin.then, "", True)
            return start

        return link

    def _char(self, atom: str) -> Part:
        return lambda then: self._add("char", then, ACCEPT, atom)

    def _either(self, first: State, second: State) -> State:
        return self._add("either", first, second)

    def _add(self, *fields: object) -> State:
        if len(self.states) == _MAX_STATES:
            raise NoFastEngine(f"its pattern {excerpt(self._pattern)} is too large")
        self.states.append(state := State(*fields))  # type: ignore[arg-type]
        return state

    def _take(self, wanted: re.Pattern[str] | str, peek: bool = False) -> re.Match[str] | None:
        if (found := re.match(wanted, self._rest)) and not peek:
            self._rest = self._rest[found.end() :]
        return found

    def _refuse(self) -> NoReturn:
        place = f"before {excerpt(self._rest)}" if self._rest else "at its end"
        raise NoFastEngine(f"its pattern has syntax that is not proven exact, {place}")
