"""Unigram: the pieces with the highest sum of scores.

Ties are common, so the scores are added and compared in the same order as in `tokenizers`.
"""

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text
from dprep.preprocess.tokenizer.kernels.spans import NO_ID, Ids, Ints, char_at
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

    def __call__(self, text: Text, edges: Ints) -> tuple[Ids, Ints]:
        ids = np.empty(edges[-1] - edges[0], np.uint32)
        lengths = np.diff(edges)
        room = lengths.max() + 1
        totals, (starts, pieces) = np.empty(room, np.float64), np.empty((2, room), np.int64)
        count = _encode(text, edges, ids, lengths, totals, starts, pieces, *self._settings)
        return ids[:count], lengths


@kernel
def _encode(
    text: Text,
    edges: Ints,
    ids: Ids,
    lengths: Ints,
    totals: Scores,
    starts: Ints,
    pieces: Ints,
    trie: Table,
    scores: Scores,
    unknown: int,
    unknown_score: float,
    byte_ids: Ints,
) -> int:
    """Viterbi: each offset keeps the best path's total, its last piece and where that starts."""
    count = 0
    for number in range(len(lengths)):
        word = text[edges[number] : edges[number + 1]]
        for at in range(len(word) + 1):
            totals[at], starts[at] = 0.0, _UNREACHED
        start = 0
        while start < len(word):
            after_char = char_at(word, start)[1]
            node, end, is_known = ROOT, start, False
            while node != NO_NODE and end < len(word):
                node, piece = descend(trie, node, word[end])
                end += 1
                if piece != NO_ID:
                    _keep_if_better(totals, starts, pieces, start, end, piece, scores[piece])
                    is_known |= end == after_char
            if not is_known:
                _keep_if_better(totals, starts, pieces, start, after_char, unknown, unknown_score)
            start = after_char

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
        lengths[number] = count - first
        for at in range((count - first) // 2):
            ids[first + at], ids[count - 1 - at] = ids[count - 1 - at], ids[first + at]
    return count


@helper
def _keep_if_better(
    totals: Scores, starts: Ints, pieces: Ints, start: int, end: int, piece: int, score: float
) -> None:
    total = score + totals[start]
    if starts[end] == _UNREACHED or total > totals[end]:
        totals[end], starts[end], pieces[end] = total, start, piece
