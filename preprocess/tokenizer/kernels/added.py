"""Added tokens, which are taken out of a text before anything else sees it."""

from collections.abc import Callable, Mapping

import numpy as np
from tokenizers import AddedToken

from dprep.formats.base.jit import kernel
from dprep.formats.tokens.store import offsets_of
from dprep.preprocess.tokenizer.kernels.spans import (
    NO_ID,
    CutArrays,
    Flags,
    Ids,
    Ints,
    Spans,
    after_spaces,
    before_spaces,
)
from dprep.preprocess.tokenizer.kernels.tables import ROOT, Table, longest, trie_of

Encode = Callable[[Spans], tuple[Ids, Ints]]
"""Gives the ids, and the offset of each document's first."""

_STRIPS_LEFT, _STRIPS_RIGHT, _STAYS_TEXT = range(3)


class AddedTokens:
    def __init__(
        self, tokens: Mapping[str, tuple[int, AddedToken]], parse_special: bool, rest: Encode
    ) -> None:
        """`tokens` is keyed by what to look for, and `rest` encodes what lies between them."""
        patterns = [pattern.encode() for pattern in tokens]
        self._rest = rest
        self._trie = trie_of(patterns, range(len(tokens)))
        self._ids = np.array([token_id for token_id, _ in tokens.values()], np.uint32)
        self._flags = np.array(
            [(t.lstrip, t.rstrip, t.special and not parse_special) for _, t in tokens.values()]
        )
        self._first_bytes = np.zeros(256, np.bool_)
        self._first_bytes[[pattern[0] for pattern in patterns]] = True

    def __call__(self, spans: Spans) -> tuple[Ids, Ints]:
        following = np.empty(len(spans.text) + len(spans.starts), np.int32)
        between = spans.cut(_cut, following, self._trie, self._first_bytes, self._flags)
        count = len(between.starts)
        if count == len(spans.starts):
            return self._rest(spans)
        ids, offsets = self._rest(between._replace(edges=np.arange(count + 1)))
        followed = following[:count] != NO_ID
        ids = np.insert(ids, offsets[1:][followed], self._ids[following[:count][followed]])
        return ids, (offsets + offsets_of(followed))[between.edges]


@kernel
def _cut(arrays: CutArrays, following: Ints, trie: Table, first_bytes: Flags, flags: Flags) -> None:
    """The leftmost token wins, and then the longest. `following` is the token after each span."""
    text, starts, ends, new_starts, new_ends, firsts = arrays
    count = 0
    for span in range(len(starts)):
        firsts[span] = count
        start = at = starts[span]
        end = ends[span]
        while True:
            while at < end and not first_bytes[text[np.uint64(at)]]:
                at += 1
            if at == end:
                break
            token, stop = longest(trie, ROOT, text, at, end)
            if token != NO_ID and not flags[token, _STAYS_TEXT]:
                if flags[token, _STRIPS_LEFT]:
                    at = before_spaces(text, start, at)
                if flags[token, _STRIPS_RIGHT]:
                    stop = after_spaces(text, stop, end)
                new_starts[count], new_ends[count], following[count] = start, at, token
                count += 1
                start = stop
            at = max(stop, at + 1)
        new_starts[count], new_ends[count], following[count] = start, end, NO_ID
        count += 1
    firsts[len(starts)] = count
