"""Steps that add or replace fixed text."""

from collections.abc import Sequence

import numpy as np

from dprep.formats.base.simd import Text
from dprep.formats.corpus.packed import END, PADDING, PackedTexts
from dprep.preprocess.tokenizer.kernels.splits import RegexSplitter
from dprep.preprocess.tokenizer.kernels.text import CUT, FIRST_MARKER, Places, Spans, splice
from dprep.preprocess.tokenizer.structure import BYTE_ALPHABET

_ALPHABET = PackedTexts.of(BYTE_ALPHABET)


class Replace:
    def __init__(self, pattern: str, new: str, old: str | None = None) -> None:
        """`old` is the one text that the pattern matches, if that is known."""
        self.old, self.new = old, new
        self._matches = RegexSplitter(pattern, "Removed", invert=True)
        self._content = PackedTexts.of([new])

    def __call__(self, text: Text) -> Text:
        if self.old and len(self.old.encode()) == 1:
            starts = np.flatnonzero(text == ord(self.old)).astype(np.int32)
            return splice(text, Spans(starts, starts + 1), self._content)
        starts, ends = self._matches.words(text)
        is_match = text[starts] < FIRST_MARKER
        return splice(text, Spans(starts[is_match], ends[is_match]), self._content)


class Prepend:
    def __init__(self, prefix: str, unless: Sequence[str] = (), first_only: bool = False) -> None:
        """To each text between markers that starts with none of `unless`, or to each document."""
        self._prefix, self._unless, self._first_only = PackedTexts.of([prefix]), unless, first_only

    def __call__(self, text: Text) -> Text:
        markers = _markers(text)
        markers = markers[text[markers] == END] if self._first_only else markers
        starts = np.insert(markers + np.where(text[markers] < CUT, 4, 1), 0, 0).astype(np.int32)
        starts = starts[text[starts] < FIRST_MARKER]
        for present in map(str.encode, self._unless):
            differs = [text[starts + offset] != byte for offset, byte in enumerate(present)]
            starts = starts[np.any(differs, axis=0)]
        return splice(text, Spans(starts, starts), self._prefix)


def to_byte_alphabet(text: Text) -> Text:
    """What steps after ByteLevel see: a character for each byte."""
    changes = ((text <= 0x20) | (text >= 0x7F)) & (text < FIRST_MARKER)
    markers = _markers(text)
    changes[markers[text[markers] < CUT, None] + np.arange(4)] = False
    places = np.flatnonzero(changes).astype(np.int32)
    return splice(text, Spans(places, places + 1), _ALPHABET, text[places].astype(np.int32))


def _markers(text: Text) -> Places:
    return np.flatnonzero(text[:-PADDING] >= FIRST_MARKER).astype(np.int32)
