"""BPE: a word's characters become symbols, which are then merged."""

from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text, Word
from dprep.formats.corpus.packed import PackedTexts
from dprep.preprocess.tokenizer.kernels.merging import (
    ABSORBED,
    BOUNDARY,
    NO_RANK,
    Merges,
    Pairs,
    Seeds,
)
from dprep.preprocess.tokenizer.kernels.text import NO_ID, Flags, Ids, Ints, Places, char_at
from dprep.preprocess.tokenizer.kernels.trie import ROOT, Trie, longest, trie_of
from dprep.preprocess.tokenizer.structure import (
    BYTE_ALPHABET,
    NoFastEngine,
    SavedBpe,
    fallback_ids,
    require_plain_bpe,
)


class Bpe(NamedTuple):
    char_ids: Places
    """Empty at byte level."""
    byte_ids: Places
    unknown: Ints
    """The unknown token's id, and whether a run of them is one."""
    whole_words: Trie
    """Tokens that count as a whole word, though the merges would not make them."""
    pairs: Pairs
    seeds: Seeds
    results: Ids
    joints: Text
    cuts: Flags
    """`[after, before]`: whether a text may be cut between two bytes, and keep its ids."""

    @classmethod
    def of(cls, saved: SavedBpe, *, byte_level: bool) -> "Bpe":
        vocab = saved.vocab
        require_plain_bpe(saved, byte_level=byte_level)
        if saved.unk_token is not None and saved.unk_token not in vocab:
            raise NoFastEngine("its vocabulary lacks its unknown token")
        if len(saved.merges) >= NO_RANK:
            raise NoFastEngine("it has millions of merges")
        chars = {} if byte_level else {ord(t): id_ for t, id_ in vocab.items() if len(t) == 1}
        char_ids = np.full(0 if byte_level else max(chars, default=0) + 2, NO_ID, np.int32)
        char_ids[list(chars)] = list(chars.values())
        byte_ids = [vocab.get(char, NO_ID) if byte_level else NO_ID for char in BYTE_ALPHABET]
        byte_ids = fallback_ids(vocab) if saved.byte_fallback else byte_ids
        unknown = NO_ID if saved.unk_token is None else vocab[saved.unk_token]

        ranks = saved.ranks or range(len(saved.merges))
        rows = [
            (vocab[left], vocab[right], rank, vocab[left + right])
            for (left, right), rank in zip(saved.merges, ranks, strict=True)
        ]
        merges = np.array(rows, np.int64).reshape(-1, 4)
        # These stand for other text than their own.
        spelt_out = not np.isin([unknown, *byte_ids * saved.byte_fallback], merges[:, :2]).any()
        ends = chain.from_iterable((a[-2:-1], a[-1:], b[:1], b[1:2]) for a, b in saved.merges)
        joints = np.array([vocab.get(end, BOUNDARY) if end else BOUNDARY for end in ends], np.int64)
        bpe = cls(
            char_ids,
            np.array(byte_ids, np.int32),
            np.array([unknown, saved.fuse_unk], np.int64),
            trie_of({}),
            *Merges.of(merges, joints.reshape(-1, 4) if spelt_out else None),
            _cuts(saved) & (spelt_out and not byte_level and not saved.ignore_merges),
        )
        return bpe._with_whole_words(vocab, byte_level) if saved.ignore_merges else bpe

    def _with_whole_words(self, vocab: dict[str, int], byte_level: bool) -> "Bpe":
        to_latin, alphabet = str.maketrans(BYTE_ALPHABET, _LATIN), set(BYTE_ALPHABET)
        words = {
            token.translate(to_latin).encode("latin-1") if byte_level else token.encode(): id_
            for token, id_ in vocab.items()
            if token and (not byte_level or alphabet.issuperset(token))
        }
        ids, offsets = self(PackedTexts.of_bytes(list(words)))
        firsts = np.append(ids, BOUNDARY)[offsets[:-1]]
        made = (np.diff(offsets) == 1) & (firsts == list(words.values()))
        return self._replace(whole_words=trie_of(dict(compress(words.items(), ~made))))

    def __call__(self, words: PackedTexts) -> tuple[Ids, Ints]:
        symbols = np.empty(len(words.text), np.uint32)
        alphabets = self.char_ids, self.byte_ids, self.unknown, self.whole_words
        symbols = symbols[: _spell(words.text, words.edges, symbols, *alphabets)]
        Merges(self.pairs, self.seeds, self.results, self.joints).apply(symbols)
        offsets = np.zeros(len(words.edges), np.int64)
        _close_up(symbols, offsets)
        return symbols[: offsets[-1]], offsets


_LATIN = "".join(map(chr, range(256)))


def _cuts(saved: SavedBpe) -> Flags:
    """A character with no token of its own may fuse with the one before, or vanish."""
    cuts = np.full((256, 256), saved.byte_fallback)
    cuts[[byte for byte in range(0x80) if saved.unk_token and chr(byte) in saved.vocab]] = True
    for left, right in saved.merges:
        if left and right:
            cuts[right.encode()[0], left.encode()[-1]] = False
    return cuts


@kernel
def _spell(
    text: Text,
    edges: Ints,
    symbols: Ids,
    char_ids: Places,
    byte_ids: Places,
    unknown: Ints,
    whole_words: Trie,
) -> int:
    """A character without an id becomes the unknown token, or is dropped if there is none."""
    symbols[0] = symbols[1] = BOUNDARY
    size = 2
    for word in range(len(edges) - 1):
        at, end = edges[word], edges[word + 1] - 1
        symbols[size], stop = longest(whole_words, ROOT, text, at, end)
        if at < stop == end:
            at, size = end, size + 1
        was_unknown = False
        while at < end:
            symbol, after = _symbol_at(text, at, char_ids, byte_ids)
            is_unknown = symbol == NO_ID and byte_ids[text[Word(at)]] == NO_ID
            if symbol != NO_ID:
                symbols[Word(size)] = symbol
                size += 1
            elif not is_unknown:
                for byte in text[at:after]:
                    symbols[Word(size)] = byte_ids[byte]
                    size += 1
            elif unknown[0] != NO_ID and not (unknown[1] and was_unknown):
                symbols[size] = unknown[0]
                size += 1
            at, was_unknown = after, is_unknown
        symbols[size] = BOUNDARY
        size += 1
    symbols[size] = BOUNDARY
    return size + 1


@helper
def _symbol_at(text: Text, at: int, char_ids: Places, byte_ids: Places) -> tuple[int, int]:
    if not len(char_ids):
        return byte_ids[text[Word(at)]], at + 1
    code, after = char_at(text, at)
    return char_ids[Word(min(code, len(char_ids) - 1))], after


@kernel
def _close_up(symbols: Ids, offsets: Ints) -> None:
    count = word = 0
    for at in range(2, len(symbols) - 1):
        symbols[Word(count)] = symbol = symbols[at]
        offsets[Word(word + 1)] = count
        word += symbol == BOUNDARY
        count += symbol < ABSORBED
