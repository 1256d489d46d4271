"""A pattern as two tables, which find all its matches in linear time and with no branch.

The first runs backwards over a text. It tells, at each character, from which of the pattern's
states the rest of the text can be matched. The second runs forwards, and so takes the pattern's
first choice that will succeed, which is the one that a backtracking matcher ends up with.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from dprep.preprocess.tokenizer.kernels.classes import members
from dprep.preprocess.tokenizer.kernels.regex import ACCEPT, ANY, Regex, State
from dprep.preprocess.tokenizer.kernels.text import CODE_POINTS, FIRST_MARKER, Ints
from dprep.preprocess.tokenizer.structure import NoFastEngine

Table = npt.NDArray[np.uint32]
"""For each state and input byte: 256 times the next state, plus the output byte."""
Key = TypeVar("Key", bound=Hashable)
Atoms = frozenset[str]
"""Those that a character matches. A marker matches none, and any other at least ANY."""

FIRST_CLASS = 0xC0
"""In the tables' input, a character's lead byte is replaced by its class, counted from here."""
STARTS, STARTS_AND_ENDS, ENDS = 1, 2, 3
"""What the forward table says of the words at a byte, or 0."""

_MAX_STATES = 4096
_CUTS: dict[str, Callable[[bool, bool], bool]] = {
    "Isolated": lambda last, this: True,
    "Removed": lambda last, this: True,
    "MergedWithPrevious": lambda last, this: last or not this,
    "MergedWithNext": lambda last, this: this or not last,
    "Contiguous": lambda last, this: last != this,
}
"""Whether a word ends between two stretches, given which of them are delimiters."""


class Automata(NamedTuple):
    class_starts: Ints
    classes: npt.NDArray[np.uint8]
    """Of each range of code points."""
    backward: Table
    forward: Table


class _Future(NamedTuple):
    """What the backward table knows at a character."""

    viable: frozenset[State] = frozenset()
    """The states that take this character, and can then match."""
    seen: Atoms = frozenset()
    """What a look behind can see of it."""


def build(pattern: str, behavior: str, invert: bool) -> Automata:
    """The arguments are those of a Split."""
    try:
        return _build(Regex(pattern), behavior, invert)
    except RecursionError:
        raise NoFastEngine("its pattern repeats what may be empty, or nests too deeply") from None


def _build(regex: Regex, behavior: str, invert: bool) -> Automata:
    chars = [state for state in regex.states if state.kind == "char"]
    behind = {ANY, *(state.atom for state in regex.states if state.kind == "behind")}
    starts, matched = _partition(behind.union(state.atom for state in chars))
    wide = list(dict.fromkeys(matched[0x80:]))
    if len(wide) > FIRST_MARKER - FIRST_CLASS:
        raise NoFastEngine("its pattern tells too many kinds of characters apart")
    inputs = [*matched[:0x80], *[None] * (FIRST_CLASS - 0x80), *wide, *[Atoms()] * 256][:256]

    @cache
    def first(state: State, seen: Atoms, viable: frozenset[State]) -> State | None:
        """The state that takes the next character, or ACCEPT, or None if no match is possible."""
        match state.kind:
            case "either":
                return first(state.then, seen, viable) or first(state.other, seen, viable)
            case "ahead":
                holds = first(state.other, seen, viable) is not None
            case "behind":
                holds = state.atom in seen
            case _:
                return state if state is ACCEPT or state in viable else None
        return first(state.then, seen, viable) if holds != state.negated else None

    futures: dict[_Future, int] = {}

    def backwards(later: _Future, atoms: Atoms) -> tuple[_Future, int]:
        seen = atoms & behind
        viable = (s for s in chars if s.atom in atoms and first(s.then, seen, later.viable))
        future = _Future(frozenset(viable), seen)
        return future, futures.setdefault(future, len(futures) + 1)

    def forwards(before: tuple[State | None, Atoms], future: _Future) -> tuple[Any, int]:
        last, seen = before
        if last and (taker := first(last.then, seen, future.viable)) not in (None, ACCEPT):
            return (taker, future.seen), 0
        taker = first(regex.start, seen, future.viable) if future.seen else None
        if (is_empty := taker is ACCEPT) and behavior != "Isolated":
            raise NoFastEngine("its pattern can match an empty text")
        taker = None if is_empty else taker
        was, delimits = bool(last) != invert, bool(taker) != invert
        inside = seen and future.seen
        if inside and not ((last or taker or is_empty) and _CUTS[behavior](was, delimits)):
            return (taker, future.seen), 0
        ends = not (behavior == "Removed" and seen and was)
        opens = not (behavior == "Removed" and future.seen and delimits)
        return (taker, future.seen), [[0, ENDS], [STARTS, STARTS_AND_ENDS]][opens][ends]

    backward = _tabulate(_Future(), inputs, backwards)
    forward = _tabulate((None, Atoms()), [None, *futures], forwards)
    classes = [FIRST_CLASS + wide.index(atoms) for atoms in matched[0x80:]]
    return Automata(starts, np.array([*range(0x80), *classes], np.uint8), backward, forward)


def _partition(atoms: set[str]) -> tuple[Ints, list[Atoms]]:
    """Ranges of code points that no atom tells apart. Each ASCII character is one."""
    edges = {atom: members(atom) for atom in atoms}
    starts = np.unique(np.concatenate([np.arange(0x81), *edges.values()]))
    starts = starts[starts < CODE_POINTS]
    inside = np.array([np.searchsorted(own, starts, "right") % 2 for own in edges.values()])
    return starts, [Atoms(a for a, has in zip(edges, row, strict=True) if has) for row in inside.T]


def _tabulate(
    start: Key, inputs: Sequence[Any], step: Callable[[Key, Any], tuple[Key, int]]
) -> Table:
    """All that can be reached from `start`. An input of None is inside a character."""
    step, states, numbers, rows = cache(step), [start], {start: 0}, []
    for state in states:
        rows.append(row := [0] * 256)
        for byte, value in enumerate(inputs):
            following, output = (state, 0) if value is None else step(state, value)
            if numbers.setdefault(following, len(states)) == len(states):
                states.append(following)
            if output > 0xFF or len(states) > _MAX_STATES:
                raise NoFastEngine("its pattern needs too large a table")
            row[byte] = numbers[following] << 8 | output
    return np.array(rows, np.uint32).ravel()
