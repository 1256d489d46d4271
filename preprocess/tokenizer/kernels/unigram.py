"""Unigram: the pieces with the highest sum of scores.

Ties are common, so the scores are added and compared in the same order as in `tokenizers`.
"""

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text
from dprep.preprocess.tokenizer.kernels.spans import NO_ID, Ids, Places, char_at
from dprep.preprocess.tokenizer.kernels.tables import (
    NO_NODE,
    ROOT,
    Table,
    descend,
    longest,
    trie_of,
)
from dprep.preprocess.tokenizer.structure import NoFastEngine, SavedUnigram, fallback_ids

Scores = npt.NDArray[np.float64]

_UNKNOWN_PENALTY = 10.0
_UNREACHED = -1


class Unigram:
    def __init__(self, saved: SavedUnigram) -> None:
        if saved.unk_id is None:
            raise NoFastEngine("it has no unknown token")
        pieces = [piece for piece, _ in saved.vocab]
        trie = trie_of([piece.encode() for piece in pieces], range(len(pieces)))
        scores = np.array([score for _, score in saved.vocab], np.float64)
        unknown_score = float(scores.min()) - _UNKNOWN_PENALTY
        fallback = fallback_ids({p: n for n, p in enumerate(pieces)}) if saved.byte_fallback else []
        self._settings = trie, scores, saved.unk_id, unknown_score, np.array(fallback, np.int64)

    def __call__(self, text: Text, edges: Places) -> tuple[Ids, Places]:
        ids = np.empty(edges[-1] - edges[0], np.uint32)
        lengths = np.diff(edges)
        room = lengths.max() + 1
        totals, (sources, pieces) = np.empty(room, np.float64), np.empty((2, room), np.int64)
        count = _encode(text, edges, ids, lengths, totals, sources, pieces, *self._settings)
        return ids[:count], lengths


@kernel
def _encode(
    text: Text,
    edges: Places,
    ids: Ids,
    lengths: Places,
    totals: Scores,
    sources: Places,
    pieces: Places,
    trie: Table,
    scores: Scores,
    unknown: int,
    unknown_score: float,
    byte_ids: Places,
) -> int:
    """For each place in a word, the best path there has a total, a last piece and its source."""
    count = 0
    for number in range(len(lengths)):
        word = text[edges[number] : edges[number + 1]]
        for at in range(len(word) + 1):
            totals[at], sources[at] = 0.0, _UNREACHED
        start = 0
        while start < len(word):
            after_char = char_at(word, start)[1]
            node, end, spelt = ROOT, start, False
            while node != NO_NODE and end < len(word):
                node, piece = descend(trie, node, word[end])
                end += 1
                if piece != NO_ID:
                    _offer(totals, sources, pieces, start, end, piece, scores[piece])
                    spelt |= end == after_char
            if not spelt:
                _offer(totals, sources, pieces, start, after_char, unknown, unknown_score)
            start = after_char

        first, end = count, len(word)
        while end:
            start, piece = sources[end], pieces[end]
            spelt = piece != unknown
            if not spelt:  # a run of unknowns is one, unless it happens to be a piece
                while start and pieces[start] == unknown:
                    start = sources[start]
                whole, stop = longest(trie, ROOT, word, start, end)
                spelt = stop == end
                piece = whole if spelt else unknown
            if spelt or not len(byte_ids):
                ids[count] = piece
                count += 1
            else:
                for at in range(end - start):
                    ids[count] = byte_ids[word[end - 1 - at]]
                    count += 1
            end = start
        lengths[number] = count - first
        for at in range((count - first) // 2):
            ids[first + at], ids[count - 1 - at] = ids[count - 1 - at], ids[first + at]
    return count


@helper
def _offer(
    totals: Scores, sources: Places, pieces: Places, start: int, end: int, piece: int, score: float
) -> None:
    total = score + totals[start]
    if sources[end] == _UNREACHED or total > totals[end]:
        totals[end], sources[end], pieces[end] = total, start, piece
