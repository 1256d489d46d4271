"""Unigram: the pieces with the highest sum of scores.

Ties are common, so the scores are added and compared in the same order as in the reference.
sentencepiece adds them in single precision, and starts again from 0 when the sum grows large.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text, Word
from dprep.formats.corpus.packed import PackedTexts
from dprep.preprocess.tokenizer.kernels.text import NO_ID, Ids, Ints, Places, char_at
from dprep.preprocess.tokenizer.kernels.trie import (
    NO_NODE,
    ROOT,
    Trie,
    descend,
    longest,
    trie_of,
)
from dprep.preprocess.tokenizer.structure import NoFastEngine, SavedUnigram, fallback_ids

Scores = npt.NDArray[np.floating[Any]]

_UNKNOWN_PENALTY = 10.0
_LARGEST_SINGLE_SUM = 100_000.0


class Unigram(NamedTuple):
    trie: Trie
    scores: Scores
    """That of no piece, those of the pieces, that of an unknown character, and the largest sum."""
    unknown_ids: Ints
    """The unknown token's, and then the bytes' if it falls back to those."""

    @classmethod
    def of(cls, saved: SavedUnigram) -> "Unigram":
        if saved.unk_id is None:
            raise NoFastEngine("it has no unknown token")
        ids = {piece: id_ for id_, (piece, _) in enumerate(saved.vocab)}
        found = {piece.encode(): id_ for piece, id_ in ids.items() if id_ not in saved.reserved}
        scores = [score for _, score in saved.vocab]
        largest = _LARGEST_SINGLE_SUM if saved.single_precision else np.inf
        scores = [-np.inf, *scores, min(scores) - _UNKNOWN_PENALTY, largest]
        return cls(
            trie_of(found),
            np.array(scores, np.float32 if saved.single_precision else np.float64),
            np.array([saved.unk_id, *(fallback_ids(ids) if saved.byte_fallback else [])]),
        )

    def __call__(self, words: PackedTexts) -> tuple[Ids, Ints]:
        ids, offsets = np.empty(len(words.text), np.uint32), np.zeros_like(words.edges)
        room = np.diff(words.edges).max()
        totals, (starts, pieces) = np.empty(room, self.scores.dtype), np.empty((2, room), np.int32)
        _encode(words.text, words.edges, ids, offsets, totals, starts, pieces, *self)
        return ids[: offsets[-1]], offsets


@kernel
def _encode(
    text: Text,
    edges: Ints,
    ids: Ids,
    offsets: Ints,
    totals: Scores,
    starts: Places,
    pieces: Places,
    trie: Trie,
    scores: Scores,
    unknown_ids: Ints,
) -> None:
    """Viterbi: each offset keeps the best path's total, its last piece and where that starts."""
    count, unknown, byte_ids = 0, unknown_ids[0], unknown_ids[1:]
    for number in range(len(edges) - 1):
        word = text[edges[number] : edges[number + 1] - 1]
        totals[0] = 0.0
        for at in range(len(word)):
            totals[at + 1] = -np.inf
        start = furthest = 0
        while start < len(word):
            so_far = totals[Word(start)]
            if abs(so_far) > scores[-1]:
                for at in range(start, furthest + 1):
                    totals[at] -= so_far
            after_char = char_at(text, edges[number] + start)[1] - edges[number]
            node, end, is_known = ROOT, start, False
            while node != NO_NODE and end < len(word):
                node, piece = descend(trie, node, word[Word(end)])
                end += 1
                _keep_if_better(totals, starts, pieces, start, end, piece, scores[Word(piece + 1)])
                is_known |= (end == after_char) & (piece != NO_ID)
            if not is_known:
                _keep_if_better(totals, starts, pieces, start, after_char, unknown, scores[-2])
            start, furthest = after_char, max(furthest, max(end, after_char))

        first, end = count, len(word)
        while end:
            start, piece = starts[end], pieces[end]
            is_known = piece != unknown
            if not is_known:  # a run of unknowns is one, unless it happens to be a piece
                while start and pieces[start] == unknown:
                    start = starts[start]
                whole, stop = longest(trie, ROOT, word, start, end)
                is_known = stop == end
                piece = whole if is_known else unknown
            if is_known or not len(byte_ids):
                ids[count] = piece
                count += 1
            else:
                for at in range(end - start):
                    ids[count] = byte_ids[word[end - 1 - at]]
                    count += 1
            end = start
        offsets[number + 1] = count
        for at in range((count - first) // 2):
            ids[first + at], ids[count - 1 - at] = ids[count - 1 - at], ids[first + at]


@helper
def _keep_if_better(
    totals: Scores, starts: Places, pieces: Places, start: int, end: int, piece: int, score: float
) -> None:
    total, at = score + totals[Word(start)], Word(end)
    better = -int(total > totals[at])  # a branch would go either way
    totals[at] = max(total, totals[at])
    starts[at] ^= (starts[at] ^ start) & better
    pieces[at] ^= (pieces[at] ^ piece) & better
