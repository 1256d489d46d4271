"""Steps that cut a text into words. Each marker is a word of its own."""

from typing import Any

import numpy as np

from dprep.formats.base.instructions import WINDOW, count_bits, load_word, trailing_zeros, within
from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text, Word
from dprep.formats.corpus.packed import PADDING, PackedTexts
from dprep.preprocess.tokenizer.kernels import automata
from dprep.preprocess.tokenizer.kernels.automata import ENDS, STARTS, STARTS_AND_ENDS, Table
from dprep.preprocess.tokenizer.kernels.tables import saved_arrays
from dprep.preprocess.tokenizer.kernels.text import (
    CODE_POINTS,
    CUT,
    FIRST_MARKER,
    Places,
    Spans,
    char_at,
    new_places,
    splice,
)

_CUT = PackedTexts.of_bytes([bytes([CUT])])
_LANES, _LANE_BYTES = 6, 2112
_PLACES_AT_ONCE = 20
_STATE = Word(0xFFFFFF00)


class Splitter:
    def words(self, text: Text) -> Spans:
        raise NotImplementedError

    def __call__(self, text: Text) -> Text:
        """With CUT in the place of what lies between its words."""
        starts, ends = self.words(text)
        return splice(text, Spans(np.insert(ends, 0, 0)[:-1], starts), _CUT)


class RegexSplitter(Splitter):
    def __init__(self, pattern: str, behavior: str = "Isolated", invert: bool = False) -> None:
        split = pattern, behavior, invert
        starts, classes, *tables = saved_arrays(lambda: automata.build(*split), repr(split))
        self._tables = np.repeat(classes, np.diff(starts, append=CODE_POINTS)), *tables
        self._drops = behavior == "Removed"

    def words(self, text: Text) -> Spans:
        marks, futures = np.empty((2, len(text)), np.uint8)
        _mark_matches(text, marks, futures, *self._tables)
        starts = _marked(marks, STARTS, STARTS_AND_ENDS)
        ends = _marked(marks, STARTS_AND_ENDS, ENDS) if self._drops else starts
        return Spans(starts[:-1], ends[1:])


class PairSplitter(Splitter):
    def __init__(self, cuts: Any) -> None:
        """`cuts[after, before]` says whether to cut between two bytes."""
        self._marks = cuts.astype(np.uint8)
        self._marks[:, FIRST_MARKER:] = self._marks[FIRST_MARKER:] = STARTS
        self._marks[0x80:0xC0] = 0

    def words(self, text: Text) -> Spans:
        _mark_pairs(text, marks := np.empty_like(text), self._marks.ravel())
        starts = _marked(marks, STARTS, STARTS)
        return Spans(starts[:-1], starts[1:])


def _marked(marks: Text, low: int, high: int) -> Places:
    """The padding's first byte counts, so that the last word has an end."""
    marks[1 - PADDING :] = 0
    places = new_places(marks)
    return places[: _find_marks(marks, low, high, places)]


@kernel
def _find_marks(marks: Text, low: int, high: int, places: Places) -> int:
    count = 0
    for at in range(0, len(marks) - PADDING + 1, WINDOW):
        count = append_places(places, count, at, within(marks, at, low, high))
    return count


@helper
def append_places(places: Places, count: int, at: int, bits: Word) -> int:
    """Many at a time, since a branch would cost more. The next overwrite what was too much."""
    total: int = count + count_bits(bits)
    while True:
        for step in range(_PLACES_AT_ONCE):
            places[Word(count + step)] = at + trailing_zeros(bits)
            bits &= bits - Word(1)
        count += _PLACES_AT_ONCE
        if not bits:
            return total


@kernel
def _mark_pairs(text: Text, marks: Text, table: Text) -> None:
    marks[0] = STARTS
    for at in range(len(text) - PADDING):
        marks[at + 1] = table[load_word(text, at) & Word(0xFFFF)]
    for at in range(0, len(text) - PADDING, WINDOW):
        tokens = within(text, at, FIRST_MARKER, CUT - 1)
        while tokens:  # their last bytes look like any character's
            marks[at + trailing_zeros(tokens) + 4] = STARTS
            tokens &= tokens - Word(1)


@kernel
def _mark_matches(
    text: Text, marks: Text, futures: Text, classes: Text, backward: Table, forward: Table
) -> None:
    size = len(text) - PADDING + 1
    for at in range(size):
        marks[at] = text[at]
    for at in range(0, size, WINDOW):
        leads = within(text, at, 0xC0, FIRST_MARKER - 1)
        while leads:
            lead = at + trailing_zeros(leads)
            marks[Word(lead)] = classes[Word(char_at(text, lead)[0])]
            leads &= leads - Word(1)
    _run(backward, marks, futures, size - 1, -1, size)
    _run(forward, futures, marks, 0, 1, size)


@helper
def _run(table: Table, inputs: Text, outputs: Text, first: int, step: int, count: int) -> None:
    """Each look-up waits for the one before, so several stretches are run side by side.

    All but the first start from a guess. They are then corrected, until they agree with it.
    """
    lane, state = step * _LANE_BYTES, Word(0)
    for _ in range(count // (_LANES * _LANE_BYTES)):
        b = c = d = e = f = Word(0)
        for done in range(_LANE_BYTES):
            at = first + step * done
            state = _step(table, state, inputs, outputs, at)
            b = _step(table, b, inputs, outputs, at + lane)
            c = _step(table, c, inputs, outputs, at + 2 * lane)
            d = _step(table, d, inputs, outputs, at + 3 * lane)
            e = _step(table, e, inputs, outputs, at + 4 * lane)
            f = _step(table, f, inputs, outputs, at + 5 * lane)
        for reached in b, c, d, e, f:
            at = first = first + lane
            guess = Word(0)
            while state != guess and at != first + lane:
                guess = _step(table, guess, inputs, outputs, at)
                state = _step(table, state, inputs, outputs, at)
                at += step
            state = reached if state == guess else state
        first += lane
    for done in range(count % (_LANES * _LANE_BYTES)):
        state = _step(table, state, inputs, outputs, first + step * done)


@helper
def _step(table: Table, state: Word, inputs: Text, outputs: Text, at: int) -> Word:
    outputs[Word(at)] = entry = table[state | inputs[Word(at)]]
    return Word(entry & _STATE)
