"""WordPiece: greedy longest match, or one unknown token for the whole word."""

from typing import NamedTuple

import numpy as np

from dprep.formats.base.jit import kernel
from dprep.formats.base.simd import Text
from dprep.formats.corpus.packed import PackedTexts
from dprep.preprocess.tokenizer.kernels.text import NO_ID, Ids, Ints
from dprep.preprocess.tokenizer.kernels.trie import (
    NO_NODE,
    ROOT,
    Trie,
    descend,
    longest,
    trie_of,
)
from dprep.preprocess.tokenizer.structure import NoFastEngine, SavedWordPiece


class WordPiece(NamedTuple):
    trie: Trie
    prefix: Text
    limits: Ints
    """The unknown token's id, and the most characters in a word that is not unknown."""

    @classmethod
    def of(cls, saved: SavedWordPiece) -> "WordPiece":
        if saved.unk_token not in saved.vocab:
            raise NoFastEngine("its vocabulary lacks its unknown token")
        trie = trie_of({token.encode(): id_ for token, id_ in saved.vocab.items()})
        prefix = np.frombuffer(saved.continuing_subword_prefix.encode(), np.uint8)
        max_chars = min(saved.max_input_chars_per_word, 1 << 62)
        return cls(trie, prefix, np.array([saved.vocab[saved.unk_token], max_chars]))

    def __call__(self, words: PackedTexts) -> tuple[Ids, Ints]:
        ids, offsets = np.empty(len(words.text), np.uint32), np.zeros_like(words.edges)
        _encode(words.text, words.edges, ids, offsets, *self)
        return ids[: offsets[-1]], offsets


@kernel
def _encode(
    text: Text, edges: Ints, ids: Ids, offsets: Ints, trie: Trie, prefix: Text, limits: Ints
) -> None:
    unknown, max_chars = limits
    within_word = ROOT
    for byte in prefix:
        if within_word != NO_NODE:
            within_word = descend(trie, within_word, byte)[0]
    count = 0
    for word in range(len(edges) - 1):
        first, start, end = count, edges[word], edges[word + 1] - 1
        chars = 0
        for at in range(start, end if end - start > max_chars else start):
            chars += text[at] & 0xC0 != 0x80
        while start < end:
            node = ROOT if count == first else within_word
            token, start = longest(trie, node, text, start, end)
            if token == NO_ID or chars > max_chars:
                count, token, start = first, unknown, end
            ids[count] = token
            count += 1
        offsets[word + 1] = count
