"""Normalizers that look only at a character and its combining marks: a cluster.

The text is cut into clusters, and `tokenizers` normalizes each the first time that it is seen.
A cluster that is too long only costs time, so a character joins its neighbour if in doubt.
"""

import unicodedata
from itertools import pairwise
from typing import Any

import numpy as np

from dprep.formats.base.jit import kernel
from dprep.formats.base.simd import Text
from dprep.preprocess.tokenizer.kernels.classes import CharClasses, ClassTable, tokenizer_with
from dprep.preprocess.tokenizer.kernels.spans import (
    CutArrays,
    Ids,
    Ints,
    RewriteArrays,
    Spans,
    char_at,
)
from dprep.preprocess.tokenizer.kernels.word_cache import WordCache

_STANDS_ALONE, _JOINS_PREVIOUS, _JOINS_BOTH = 1, 2, 3
_NOT_A_BYTE = 0xFF
_MAX_CLUSTERS = 1 << 17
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
    def __init__(self, step: dict[str, Any]) -> None:
        self._normalize = tokenizer_with(normalizer=step).normalizer.normalize_str
        self._classes = CharClasses(_joining)
        self._cache = WordCache(self._normalize_clusters, _MAX_CLUSTERS)
        self._bytes = np.full(256, _NOT_A_BYTE, np.uint8)
        for byte in range(0x80):
            if len(normal := self._normalize(chr(byte)).encode()) == 1:
                self._bytes[byte] = normal[0]

    def __call__(self, spans: Spans) -> Spans:
        clusters = spans.cut(_find_clusters, self._classes.table_for(spans.text), self._bytes)
        normal, offsets = self._cache.look_up(clusters)
        room = len(spans.text) + len(normal)
        found = clusters.starts, clusters.ends, normal, offsets
        return spans.rewritten(room, _splice, *found, self._bytes)

    def _normalize_clusters(self, text: Text, edges: Ints) -> tuple[Ids, Ints]:
        """To the cache, a cluster is a word, and the bytes of its normal form are its ids."""
        clusters = (text[start:end].tobytes().decode() for start, end in pairwise(edges.tolist()))
        normal = [self._normalize(cluster).encode() for cluster in clusters]
        lengths = np.fromiter(map(len, normal), np.int64, len(normal))
        return np.frombuffer(b"".join(normal), np.uint8).astype(np.uint32), lengths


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
    return _JOINS_PREVIOUS if is_mark or "\u1160" <= first <= "\u11ff" else _STANDS_ALONE


@kernel
def _find_clusters(arrays: CutArrays, classes: ClassTable, normal_bytes: Text) -> None:
    """Leaves out single bytes that normalize to a single byte, which `normal_bytes` handles."""
    text, starts, ends, new_starts, new_ends, firsts = arrays
    count = 0
    for span in range(len(starts)):
        firsts[span] = count
        start = at = starts[span]
        end = ends[span]
        linked = True
        while start < end:
            code, after = char_at(text, at) if at < end else (0, end)
            if at == end or (classes[code] == _STANDS_ALONE and not linked):
                if at - start > 1 or normal_bytes[text[start]] == _NOT_A_BYTE:
                    new_starts[count], new_ends[count] = start, at
                    count += 1
                start = at
            linked = classes[code] == _JOINS_BOTH or (linked and classes[code] == _JOINS_PREVIOUS)
            at = after
    firsts[len(starts)] = count


@kernel
def _splice(
    arrays: RewriteArrays,
    cluster_starts: Ints,
    cluster_ends: Ints,
    normal: Ids,
    normal_edges: Ints,
    normal_bytes: Text,
) -> None:
    text, starts, ends, new_text, new_starts = arrays
    size = cluster = 0
    for span in range(len(starts)):
        new_starts[span] = size
        start, end = starts[span], ends[span]
        while start < end:
            stop = min(end, cluster_starts[cluster]) if cluster < len(cluster_starts) else end
            for at in range(start, stop):
                new_text[size] = normal_bytes[text[at]]
                size += 1
            if stop == end:
                break
            for at in range(normal_edges[cluster], normal_edges[cluster + 1]):
                new_text[size] = normal[at]
                size += 1
            start = cluster_ends[cluster]
            cluster += 1
    new_starts[len(starts)] = size
