"""Text as machine words: find bytes 64 at a time, and read numbers without a branch."""

from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.base.instructions import WINDOW as WINDOW
from dprep.formats.base.instructions import count_bits as count_bits
from dprep.formats.base.instructions import load_word, within
from dprep.formats.base.instructions import trailing_zeros as trailing_zeros
from dprep.formats.base.jit import inlined

Text = npt.NDArray[np.uint8]
Word = np.uint64

NOT_PLAIN = -1

_ZERO, _NINE, _A, _F = b"09af"
_ONES = Word(0x0101010101010101)
_HIGH_BITS, _LOW_NIBBLES, _LOWER_CASE = (Word(byte) * _ONES for byte in (0x80, 0x0F, 0x20))
_EVEN_BYTES, _EVEN_PAIRS, _LOW_HALF = map(Word, (0x00FF00FF00FF00FF, 0xFFFF0000FFFF, 0xFFFFFFFF))


@inlined
def places_of(byte: int, text: Text, at: int) -> Word:
    """A bit for each of the next 64 bytes that equals `byte`."""
    if at + WINDOW <= len(text):
        return Word(within(text, at, byte, byte))
    places = Word(0)
    for place in range(len(text) - at):
        places |= Word(text[at + place] == byte) << Word(place)
    return places


@inlined
def word_at(text: Text, at: int) -> Word:
    """Eight bytes, the first lowest. Those past the end are 0."""
    if at + 8 <= len(text):
        return Word(load_word(text, at))
    word = Word(0)
    for place in range(len(text) - at):
        word |= Word(text[at + place]) << Word(8 * place)
    return word


@inlined
def hexadecimal(word: Word, width: int) -> int:
    """The number in the first `width` bytes, or NOT_PLAIN if they are not up to 8 digits."""
    letters = _between(word | _LOWER_CASE, _A, _F)
    digits = (word & _LOW_NIBBLES) + (letters >> Word(7)) * Word(9)
    return _number(digits, letters | _between(word, _ZERO, _NINE), width, 16)


@inlined
def decimal(word: Word, width: int) -> int:
    """The same, in base 10."""
    return _number(word & _LOW_NIBBLES, _between(word, _ZERO, _NINE), width, 10)


@inlined
def _between(word: Word, low: int, high: int) -> Word:
    """The high bit of each byte that is from `low` to `high`."""
    seven_bits = word & ~_HIGH_BITS
    not_below = seven_bits + Word(0x80 - low) * _ONES
    above = seven_bits + Word(0x7F - high) * _ONES
    return not_below & ~above & ~word & _HIGH_BITS


@inlined
def _number(digits: Word, are_digits: Word, width: int, base: int) -> int:
    """Shift out the bytes past `width`, then join the digits in pairs, three times."""
    half = Word(32 - 4 * min(width, 8))  # one shift by 64 would be undefined
    not_digits = (_HIGH_BITS & ~are_digits) << half << half
    digits = digits << half << half
    digits = (digits * Word(base) + (digits >> Word(8))) & _EVEN_BYTES
    digits = (digits * Word(base * base) + (digits >> Word(16))) & _EVEN_PAIRS
    digits = (digits * Word(base * base * base * base) + (digits >> Word(32))) & _LOW_HALF
    value: Any = np.int64(digits)
    return NOT_PLAIN if (not_digits != Word(0)) | (width > 8) else int(value)
