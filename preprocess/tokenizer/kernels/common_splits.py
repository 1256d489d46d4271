"""The split patterns of GPT-2, Llama 3 and Qwen by hand, at three times the speed of their tables.

A window of 64 bytes becomes a mask for each kind of character, and the rules are shifts of those.
Each window starts where a word does, so it needs nothing from the one before.
"""

import numpy as np

from dprep.formats.base.instructions import WINDOW, leading_zeros, load_word, trailing_zeros, within
from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text, Word
from dprep.formats.corpus.packed import PADDING
from dprep.preprocess.tokenizer.kernels.classes import members
from dprep.preprocess.tokenizer.kernels.splits import Splitter, append_places
from dprep.preprocess.tokenizer.kernels.text import (
    CODE_POINTS,
    FIRST_MARKER,
    Places,
    Spans,
    char_at,
    new_places,
)
from dprep.preprocess.tokenizer.ranks import PATTERNS
from dprep.preprocess.tokenizer.structure import GPT2_PATTERN

DIGITS_IN_A_WORD = {
    GPT2_PATTERN: 0,
    PATTERNS["llama3"]: 3,
    PATTERNS["llama3"].replace(r"\s*[\r\n]+", r"\s*[\r\n]"): 3,
    PATTERNS["qwen"]: 1,
}
"""GPT-2 has no limit, and other rules for line ends and for what may lead a word."""

_SYMBOL, _LETTER, _DIGIT, _BLANK, _MARKER = range(5)
_ONE = Word(1)
_SETTLED = Word((1 << WINDOW - 6) - 2)
"""The bits of later words whose start no byte past the window can change."""
_LF, _CR, _SPACE, _APOSTROPHE = b"\n\r '"
_SHORT_ENDINGS = tuple(b"stmd")
_LONG_ENDINGS = tuple(int.from_bytes(ending, "little") for ending in (b"re", b"ve", b"ll"))
_LONG_S = int.from_bytes("ſ".encode(), "little")


class CommonSplitter(Splitter):
    def __init__(self, pattern: str) -> None:
        self._digits, self._kinds = DIGITS_IN_A_WORD[pattern], np.zeros(CODE_POINTS, np.uint8)
        for kind, atom in (_LETTER, r"\p{L}"), (_DIGIT, r"\p{N}"), (_BLANK, r"\s"):
            for start, stop in members(atom).reshape(-1, 2).tolist():
                self._kinds[start:stop] = kind

    def words(self, text: Text) -> Spans:
        starts = new_places(text)
        starts = starts[: _find_words(text, self._kinds, self._digits, starts)]
        return Spans(starts[:-1], starts[1:])


@kernel
def _find_words(text: Text, kinds: Text, digits: int, starts: Places) -> int:
    at = starts[0] = 0
    count, size = 1, len(text) - PADDING
    while at < size:
        found = _word_starts(text, at, kinds, digits) & _SETTLED
        if size - at < WINDOW:
            found &= ~(~_ONE << Word(size - at))
        if found:
            count = append_places(starts, count, at, found)
            at += WINDOW - 1 - leading_zeros(found)
        else:
            at = starts[count] = _end_of_long_word(text, at, kinds, digits > 0)
            count += 1
    return count


@helper
def _word_starts(text: Text, at: int, kinds: Text, digits: int) -> Word:
    """Each byte of a character has its bit in that kind's mask."""
    letter = within(text, at, 0x41, 0x5A) | within(text, at, 0x61, 0x7A)
    digit, space = within(text, at, 0x30, 0x39), within(text, at, _SPACE, _SPACE)
    blank, marker, inside = space | within(text, at, 0x09, 0x0D), Word(0), Word(0)
    if within(text, at, 0x80, 0xFF):
        inside, marker = within(text, at, 0x80, 0xBF), within(text, at, FIRST_MARKER, 0xFF)
        leads, odd, high = within(text, at, 0xC0, FIRST_MARKER - 1), Word(0), Word(0)
        while leads:
            kind = Word(kinds[Word(char_at(text, at + trailing_zeros(leads))[0])])
            lead, leads = leads & -leads, leads & leads - _ONE
            odd, high = odd | lead * (kind & _ONE), high | lead * (kind >> _ONE)
        letter |= _whole(odd & ~high, inside)
        digit |= _whole(high & ~odd, inside)
        blank |= _whole(odd & high, inside)
        marker = _whole(marker, inside)
    symbol = ~(letter | digit | blank | marker)
    first_symbol = _first(symbol) & ~(space << _ONE)
    starts = first_symbol | marker & ~inside
    if digits:
        newline = within(text, at, _LF, _LF) | within(text, at, _CR, _CR)
        blank &= ~(newline & (newline ^ newline + (symbol << _ONE & newline)))  # a symbol's own
        leading = blank & ~newline
        starts |= _first(letter) & ~(leading << _ONE | _next(first_symbol, inside))
        starts |= newline << _ONE & _reaching(leading, ~(blank | newline))
        group = _first(digit)
        while group:
            starts |= group
            for _ in range(digits):
                group = _next(group, inside) & digit
    else:
        leading = blank
        starts |= (_first(letter) | _first(digit)) & ~(space << _ONE)
    # A run of blanks gives up its last one, unless the text ends there.
    last = leading & (letter | digit | symbol) >> _ONE
    for _ in range(2):
        last = last & ~inside | (last & inside) >> _ONE
    starts |= _first(blank) | last
    quotes = within(text, at, _APOSTROPHE, _APOSTROPHE) & first_symbol
    while quotes:
        quote = quotes & -quotes
        width = _contraction(text, at + trailing_zeros(quote), digits > 0)
        if width:
            starts = starts & ~(quote << _ONE) | quote << Word(width)
        quotes ^= quote
    return Word(starts)


@helper
def _first(runs: Word) -> Word:
    return runs & ~(runs << _ONE)


@helper
def _next(chars: Word, inside: Word) -> Word:
    """From characters' first bytes to those of the next ones. A carry crosses the bytes between."""
    return ((chars << _ONE) + inside) & ~inside


@helper
def _whole(chars: Word, inside: Word) -> Word:
    return chars | inside & (inside ^ (chars << _ONE & inside) + inside)


@helper
def _reaching(runs: Word, goals: Word) -> Word:
    """Those of the runs that end at a goal."""
    reaching = runs & goals >> _ONE
    for step in range(6):
        reaching |= runs & reaching >> Word(1 << step)
        runs &= runs >> Word(1 << step)
    return reaching


@helper
def _contraction(text: Text, at: int, any_case: bool) -> int:
    """Its bytes with the apostrophe, or 0."""
    two = int(np.int64(load_word(text, at + 1))) & 0xFFFF
    folded = two | 0x2020 * any_case
    if folded & 0xFF in _SHORT_ENDINGS:
        return 2
    return 3 if folded in _LONG_ENDINGS or (any_case and two == _LONG_S) else 0


@helper
def _end_of_long_word(text: Text, at: int, kinds: Text, keeps_newlines: bool) -> int:
    kind, second = _kind_at(text, at, kinds)
    following = _kind_at(text, second, kinds)[0]
    if following == _LETTER or text[at] == _SPACE:
        kind, at = following, second
    last = line_start = 0
    while True:
        found, after = _kind_at(text, at, kinds)
        if found != kind:
            break
        line_start = after if keeps_newlines and text[at] in (_LF, _CR) else line_start
        last, at = at, after
    while kind == _SYMBOL and keeps_newlines and text[at] in (_LF, _CR):
        at += 1
    return (line_start or (at if found == _MARKER else last)) if kind == _BLANK else at


@helper
def _kind_at(text: Text, at: int, kinds: Text) -> tuple[int, int]:
    code, after = char_at(text, at)
    return _MARKER if text[at] >= FIRST_MARKER else int(np.int64(kinds[Word(code)])), after
