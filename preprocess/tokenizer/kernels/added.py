"""Added tokens, which are taken out of a text before anything else sees it."""

from collections.abc import Mapping

import numpy as np

from dprep.formats.base.instructions import WINDOW, trailing_zeros, within
from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text, Word
from dprep.formats.corpus.packed import PADDING, PackedTexts
from dprep.preprocess.tokenizer.kernels.classes import WORD, members
from dprep.preprocess.tokenizer.kernels.text import (
    CODE_POINTS,
    FIRST_MARKER,
    NO_ID,
    Flags,
    Places,
    Spans,
    char_at,
    char_before,
    new_places,
    splice,
    token_marker,
)
from dprep.preprocess.tokenizer.kernels.trie import ROOT, Trie, longest, trie_of
from dprep.preprocess.tokenizer.structure import AddedToken

_STRIPS_LEFT, _STRIPS_RIGHT, _SINGLE_WORD, _STAYS_TEXT = range(4)


class AddedTokens:
    def __init__(self, tokens: Mapping[str, AddedToken], parse_special: bool = True) -> None:
        """`tokens` is keyed by what to look for."""
        self.tokens, patterns = tokens, [pattern.encode() for pattern in tokens]
        self._markers = PackedTexts.of_bytes([token_marker(t.id) for t in tokens.values()])
        flags = [
            (t.lstrip, t.rstrip, t.single_word, t.special and not parse_special)
            for t in tokens.values()
        ]
        seconds: dict[int, set[int]] = {}
        for pattern in patterns:
            seconds.setdefault(pattern[0], set()).update(pattern[1:2] or (0, 0xFF))
        openings = np.array([(first, min(s), max(s)) for first, s in seconds.items()], np.uint8)
        in_words = np.zeros(CODE_POINTS, np.bool_)
        if any(token.single_word for token in tokens.values()):
            for start, stop in members(WORD).reshape(-1, 2).tolist():
                in_words[start:stop] = True
        self._settings = (
            trie_of({text: n for n, text in enumerate(patterns)}),
            openings,
            np.array(flags),
            in_words,
        )

    def __call__(self, text: Text) -> Text:
        spans, which = self.find(text)
        return splice(text, spans, self._markers, which)

    def find(self, text: Text) -> tuple[Spans, Places]:
        """Where tokens are, and their numbers. The leftmost wins, and then the longest."""
        starts, ends, which = new_places(text), new_places(text), new_places(text)
        count = _find(text, starts, ends, which, *self._settings)
        return Spans(starts[:count], ends[:count]), which[:count]


@kernel
def _find(
    text: Text,
    starts: Places,
    ends: Places,
    which: Places,
    trie: Trie,
    openings: Text,
    flags: Flags,
    in_words: Flags,
) -> int:
    """An opening is a token's first byte, and the range of the bytes that follow that one."""
    count = taken = searched = 0
    for at in range(0, len(text) - PADDING, WINDOW):
        likely = Word(0)
        for first, low, high in openings:
            likely |= within(text, at, first, first) & within(text, at + 1, low, high)
        while likely:
            start = at + trailing_zeros(likely)
            likely &= likely - Word(1)
            if start < searched:
                continue
            token, searched = longest(trie, ROOT, text, start, len(text))
            if token == NO_ID or flags[token, _STAYS_TEXT]:
                continue
            if flags[token, _SINGLE_WORD]:
                before = _code(text, char_before(text, start)) if start else 0
                if in_words[before] or in_words[_code(text, searched)]:
                    continue
            while flags[token, _STRIPS_LEFT] and start > taken:
                if not _is_space(text, char_before(text, start)):
                    break
                start = char_before(text, start)
            while flags[token, _STRIPS_RIGHT] and _is_space(text, searched):
                searched = char_at(text, searched)[1]
            starts[count], ends[count], which[count], taken = start, searched, token, searched
            count += 1
    return count


@helper
def _code(text: Text, at: int) -> int:
    return char_at(text, at)[0] if text[at] < FIRST_MARKER else 0


@helper
def _is_space(text: Text, at: int) -> bool:
    """Unicode's White_Space."""
    code = _code(text, at)
    singles = 0x20, 0x85, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000
    return 0x09 <= code <= 0x0D or 0x2000 <= code <= 0x200A or code in singles
