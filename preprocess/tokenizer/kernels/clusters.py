"""Normalizers that look only at a character and its combining marks: a cluster.

The clusters that may change are found, and the reference normalizes each the first time that it is
seen. A cluster that is too long only costs time, so a character joins its neighbour if in doubt.
"""

import unicodedata
from collections.abc import Callable

import numpy as np

from dprep.formats.base.instructions import WINDOW, trailing_zeros, within
from dprep.formats.base.jit import kernel
from dprep.formats.base.simd import Text, Word
from dprep.formats.corpus.packed import END, PADDING, PackedTexts
from dprep.preprocess.tokenizer.kernels.added import AddedTokens
from dprep.preprocess.tokenizer.kernels.classes import sampled_codes
from dprep.preprocess.tokenizer.kernels.tables import Arrays, saved_arrays
from dprep.preprocess.tokenizer.kernels.text import (
    CODE_POINTS,
    FIRST_MARKER,
    Ids,
    Ints,
    Places,
    Spans,
    char_at,
    char_before,
    new_places,
    splice,
)
from dprep.preprocess.tokenizer.kernels.word_cache import WordCache
from dprep.preprocess.tokenizer.structure import NoFastEngine

_STAYS, _CHANGES, _JOINS_PREVIOUS, _JOINS_BOTH = range(4)
_MAX_CLUSTERS = 1 << 16
_VIRAMA = 9
_JOINING_BLOCKS = (
    range(0x0D, 0x0E),  # CR LF is one grapheme
    range(0x0D4E, 0x0D4F),  # a letter that is written before its grapheme
    range(0x1100, 0x1200),  # Hangul jamo
    range(0xA960, 0xA980),
    range(0xD7B0, 0xD800),
    range(0x10000, 0x1D400),  # scripts whose rules still change from release to release
    range(0x1F3FB, 0x1F400),  # skin tones
)


class ClusterNormalizer:
    def __init__(
        self, normalize: Callable[[str], str], key: str, spared: AddedTokens | None = None
    ) -> None:
        """`key` tells which normalizer it is. That leaves alone the text of `spared` tokens."""
        self._normalize, self._spared = normalize, spared
        self._classes, self._bytes = saved_arrays(self._tables, "clusters", key)
        self._maps_bytes = (self._bytes != np.arange(256)).any()
        self._cache = WordCache(self._normalize_clusters, _MAX_CLUSTERS)

    def __call__(self, text: Text) -> Text:
        starts, ends = new_places(text), new_places(text)
        count = _find_clusters(text, starts, ends, self._classes)
        clusters, mapped = Spans(starts[:count], ends[:count]), text
        if self._spared:
            tokens = self._spared.find(text)[0]
            before = np.searchsorted(clusters.ends, tokens.starts, "right")
            if (before != np.searchsorted(clusters.starts, tokens.ends)).any():
                raise NoFastEngine("a combining mark follows a user-defined symbol")
        if self._maps_bytes:
            _map_bytes(text, self._bytes, mapped := np.empty_like(text))
        normal = self._cache.look_up(text, clusters)[0].astype(np.uint8)
        edges = np.insert(np.flatnonzero(normal == END) + 1, 0, 0)
        forms = PackedTexts(np.append(normal, text[-PADDING:]), edges)
        return splice(mapped, clusters, forms, np.arange(count, dtype=np.int32))

    def _normalize_clusters(self, clusters: PackedTexts) -> tuple[Ids, Ints]:
        """To the cache, a cluster is a word, and the bytes of its normal form are its ids."""
        normal = PackedTexts.of(list(map(self._normalize, clusters)))
        return normal.text[:-PADDING].astype(np.uint32), normal.edges

    def _tables(self) -> Arrays:
        """The class of each code point, and what each byte becomes that is no cluster's."""
        codes, normal_bytes = sampled_codes(), np.arange(256, dtype=np.uint8)
        classes = list(map(_joining, map(chr, codes.tolist())))
        for number, char in enumerate(map(chr, codes.tolist())):
            if classes[number] == _STAYS and (normal := self._normalize(char)) != char:
                if not char.isascii() or (char in "\t\n" and len(normal.encode()) != 1):
                    classes[number] = _CHANGES
                elif len(normal.encode()) == 1:
                    normal_bytes[ord(char)] = ord(normal)
                else:
                    raise NoFastEngine(f"its normalizer turns {char!r} into {normal!r}")
        return np.repeat(
            np.array(classes, np.uint8), np.diff(codes, append=CODE_POINTS)
        ), normal_bytes


def _joining(char: str) -> int:
    code, category = ord(char), unicodedata.category(char)
    if category in ("Cf", "Cn") or unicodedata.combining(char) == _VIRAMA:
        return _JOINS_BOTH
    if any(code in block for block in _JOINING_BLOCKS):
        return _JOINS_BOTH
    # BERT drops these, and the marks on either side then meet.
    if char not in "\t\n" and (category[0] == "C" or char == "\ufffd"):
        return _JOINS_PREVIOUS
    first = unicodedata.normalize("NFKD", char)[0]
    is_mark = "M" in (category[0], unicodedata.category(first)[0])
    return _JOINS_PREVIOUS if is_mark or "\u1160" <= first <= "\u11ff" else _STAYS


@kernel
def _map_bytes(text: Text, table: Text, mapped: Text) -> None:
    for at in range(len(text)):
        mapped[at] = table[text[at]]


@kernel
def _find_clusters(text: Text, starts: Places, ends: Places, classes: Text) -> int:
    count = end = 0
    for at in range(0, len(text) - PADDING, WINDOW):
        unusual = within(text, at, 0xC0, FIRST_MARKER - 1) | within(text, at, 0x7F, 0x7F)
        unusual |= within(text, at, 0, 0x1F)
        if not classes[0x09] | classes[0x0A]:
            unusual &= ~within(text, at, 0x09, 0x0A)
        while unusual:
            start = at + trailing_zeros(unusual)
            unusual &= unusual - Word(1)
            code, after = char_at(text, start)
            kind = classes[Word(code)]
            if kind == _STAYS or start < end:
                continue
            if kind != _CHANGES and start and text[char_before(text, start)] < FIRST_MARKER:
                start = char_before(text, start)
            end, linked = after, kind == _JOINS_BOTH
            while text[end] < FIRST_MARKER:
                code, after = char_at(text, end)
                kind = classes[Word(code)]
                if kind < _JOINS_PREVIOUS and not linked:
                    break
                end, linked = after, kind == _JOINS_BOTH or (linked and kind == _JOINS_PREVIOUS)
            starts[count], ends[count] = start, end
            count += 1
    return count
