"""What the steps hand each other: packed texts, with markers in bytes that UTF-8 never uses.

END follows each document, CUT parts two words, and an added token is written as its id, in the
shape of a four-byte character. No step looks across a marker.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats.base.instructions import WINDOW, copy_window, load_word
from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text
from dprep.formats.corpus.packed import PADDING, PackedTexts
from dprep.preprocess.tokenizer.structure import NoFastEngine

Ints = npt.NDArray[np.int64]
Places = npt.NDArray[np.int32]
Ids = npt.NDArray[np.uint32]
Flags = npt.NDArray[np.bool_]

Step = Callable[[Text], Text]

CODE_POINTS = 0x110000
NO_ID, ID_BITS = -1, 20
MIXER = np.uint64(0x9E3779B97F4A7C15)
FIRST_MARKER, CUT = 0xF8, 0xFE
_MAX_BYTES = (1 << 31) - 2 * PADDING


class Spans(NamedTuple):
    starts: Places
    ends: Places


def new_places(text: Text) -> Places:
    """Room for a place at each byte."""
    if len(text) > _MAX_BYTES:
        raise NoFastEngine("a text is over 2 GiB")
    return np.empty(len(text), np.int32)


def token_marker(token_id: int) -> bytes:
    return bytes([FIRST_MARKER | token_id >> 18, *(0x80 | token_id >> n & 63 for n in (12, 6, 0))])


def splice(text: Text, spans: Spans, new: PackedTexts, which: Places | None = None) -> Text:
    """Replace each span by one of the new texts, or without `which` by the first."""
    if not len(spans.starts):
        return text
    which = np.zeros_like(spans.starts) if which is None else which
    growth = np.diff(new.edges)[which].sum() - len(which) - (spans.ends - spans.starts).sum()
    spliced = np.empty(len(text) + growth, np.uint8)
    _splice(text, *spans, new.text, new.edges, which, spliced)
    spliced[-PADDING:] = text[-PADDING:]
    return spliced


@kernel
def _splice(
    text: Text, starts: Places, ends: Places, new: Text, edges: Ints, which: Places, spliced: Text
) -> None:
    at = size = 0
    for span in range(len(starts)):
        size = _copy(text, at, starts[span], spliced, size)
        size = _copy(new, edges[which[span]], edges[which[span] + 1] - 1, spliced, size)
        at = ends[span]
    _copy(text, at, len(text) - PADDING, spliced, size)


@helper
def _copy(source: Text, start: int, end: int, target: Text, size: int) -> int:
    copy_window(source, start, target, size)
    for done in range(WINDOW, end - start, WINDOW):
        copy_window(source, start + done, target, size + done)
    return size + end - start


@helper
def char_at(text: Text, at: int) -> tuple[int, int]:
    """The code point that starts here, and where the next one starts. Not for markers."""
    word = int(np.int64(load_word(text, at)))
    lead = word & 0xFF
    if lead < 0x80:
        return lead, at + 1
    more = 1 + (lead >= 0xE0) + (lead >= 0xF0)
    bits = (lead & 0x3F >> more) << 18 | word << 4 & 0x3F000 | word >> 10 & 0xFC0 | word >> 24 & 63
    return bits >> 18 - 6 * more, at + 1 + more


@helper
def char_before(text: Text, at: int) -> int:
    at -= 1
    while text[at] & 0xC0 == 0x80:
        at -= 1
    return at
