"""WordPiece: greedy longest match, or one unknown token for the whole word."""

import numpy as np

from dprep.formats.base.jit import kernel
from dprep.formats.base.simd import Text
from dprep.preprocess.tokenizer.kernels.spans import NO_ID, Ids, Ints, as_text
from dprep.preprocess.tokenizer.kernels.tables import (
    NO_NODE,
    ROOT,
    Table,
    descend,
    longest,
    trie_of,
)
from dprep.preprocess.tokenizer.structure import NoFastEngine, SavedWordPiece


class WordPiece:
    def __init__(self, saved: SavedWordPiece) -> None:
        if saved.unk_token not in saved.vocab:
            raise NoFastEngine("its vocabulary lacks its unknown token")
        self._trie = trie_of([token.encode() for token in saved.vocab], saved.vocab.values())
        self._prefix = as_text(saved.continuing_subword_prefix)
        self._unknown = saved.vocab[saved.unk_token]
        self._max_chars = min(saved.max_input_chars_per_word, 1 << 62)

    def __call__(self, text: Text, edges: Ints) -> tuple[Ids, Ints]:
        ids = np.empty(edges[-1] - edges[0], np.uint32)
        lengths = np.empty(len(edges) - 1, np.int64)
        settings = self._trie, self._prefix, self._unknown, self._max_chars
        return ids[: _encode(text, edges, ids, lengths, *settings)], lengths


@kernel
def _encode(
    text: Text,
    edges: Ints,
    ids: Ids,
    lengths: Ints,
    trie: Table,
    prefix: Text,
    unknown: int,
    max_chars: int,
) -> int:
    within_word = ROOT
    for byte in prefix:
        if within_word != NO_NODE:
            within_word = descend(trie, within_word, byte)[0]
    count = 0
    for word in range(len(lengths)):
        first, start, end = count, edges[word], edges[word + 1]
        chars = 0
        for at in range(start, end):
            chars += text[at] & 0xC0 != 0x80
        while start < end:
            node = ROOT if count == first else within_word
            token, start = longest(trie, node, text, start, end)
            if token == NO_ID or chars > max_chars:
                count, token, start = first, unknown, end
            ids[count] = token
            count += 1
        lengths[word] = count - first
    return count
