"""BPE: merge the pair of the lowest rank, the leftmost first, until none is left."""

from itertools import chain

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text
from dprep.preprocess.tokenizer.kernels.spans import CODE_POINTS, NO_ID, Ids, Ints, char_at
from dprep.preprocess.tokenizer.kernels.tables import (
    ID_BITS,
    ROOT,
    VALUE_BITS,
    Table,
    longest,
    new_table,
    put,
    slot_of,
    trie_of,
    value_in,
)
from dprep.preprocess.tokenizer.structure import (
    NoFastEngine,
    SavedBpe,
    fallback_ids,
    require_plain_bpe,
)

Alphabets = tuple[npt.NDArray[np.int32], Ints, int, bool]
"""The ids of characters (none at byte level), of bytes and of the unknown token; and `fuse_unk`."""

_PLACE_BITS = 36
_NO_MERGE = 1 << 62


def _byte_alphabet() -> list[str]:
    """Byte-level tokens write the unprintable bytes as the characters from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


class Bpe:
    def __init__(self, saved: SavedBpe, *, byte_level: bool) -> None:
        vocab, merges = saved.vocab, saved.merges
        require_plain_bpe(saved, byte_level=byte_level)
        if saved.unk_token is not None and saved.unk_token not in vocab:
            raise NoFastEngine("its vocabulary lacks its unknown token")
        if len(merges) >> VALUE_BITS - 1:
            raise NoFastEngine("it has millions of merges")
        unknown = NO_ID if saved.unk_token is None else vocab[saved.unk_token]
        whole = vocab if saved.ignore_merges else {}
        if byte_level:
            alphabet = {char: byte for byte, char in enumerate(_byte_alphabet())}
            char_ids = np.empty(0, np.int32)
            byte_ids = [vocab.get(char, NO_ID) for char in alphabet]
            words = {
                bytes(map(alphabet.__getitem__, token)): token_id
                for token, token_id in whole.items()
                if alphabet.keys() >= set(token)
            }
        else:
            chars = [token for token in vocab if len(token) == 1]
            char_ids = np.full(CODE_POINTS, NO_ID, np.int32)
            char_ids[list(map(ord, chars))] = [vocab[char] for char in chars]
            byte_ids = fallback_ids(vocab) if saved.byte_fallback else [NO_ID] * 256
            words = {token.encode(): token_id for token, token_id in whole.items()}
        pairs = np.fromiter(map(vocab.__getitem__, chain.from_iterable(merges)), np.int64)
        merged = np.fromiter(map(vocab.__getitem__, map("".join, merges)), np.int64)
        ranks = new_table(len(merges))
        _rank_pairs(ranks, pairs)
        alphabets: Alphabets = char_ids, np.array(byte_ids, np.int64), unknown, saved.fuse_unk
        self._settings = trie_of(words, words.values()), alphabets, ranks, merged

    def __call__(self, text: Text, edges: Ints) -> tuple[Ids, Ints]:
        ids = np.empty(edges[-1] - edges[0], np.uint32)
        lengths = np.diff(edges)
        room = int(lengths.max()) + 1
        (symbols, lefts, rights), tree = np.empty((3, room), np.int64), np.empty(4 * room, np.int64)
        count = _encode(text, edges, ids, lengths, symbols, lefts, rights, tree, *self._settings)
        return ids[:count], lengths


def mergeable_pairs(saved: SavedBpe) -> list[tuple[str, str]] | None:
    """The pairs of characters that a merge can join. A cut between any others changes no id.

    None if that may not hold: whole words skip merging, byte tokens merge, or some text is unknown.
    """
    if saved.ignore_merges or not saved.byte_fallback:
        return None
    if not {f"<0x{byte:02X}>" for byte in range(256)}.isdisjoint(chain.from_iterable(saved.merges)):
        return None
    return [(left[-1], right[0]) for left, right in saved.merges if left and right]


@kernel
def _rank_pairs(ranks: Table, pairs: Ints) -> None:
    for rank in range(len(pairs) // 2):
        key = pairs[2 * rank] << ID_BITS | pairs[2 * rank + 1]
        put(ranks, slot_of(ranks, key), key, rank)


@kernel
def _encode(
    text: Text,
    edges: Ints,
    ids: Ids,
    lengths: Ints,
    symbols: Ints,
    lefts: Ints,
    rights: Ints,
    tree: Ints,
    whole_words: Table,
    alphabets: Alphabets,
    ranks: Table,
    merged: Ints,
) -> int:
    """Symbols form a linked list. A tournament tree holds the lowest (rank, place) of any pair."""
    count = 0
    for number in range(len(lengths)):
        word = text[edges[number] : edges[number + 1]]
        symbols[0], stop = longest(whole_words, ROOT, word, 0, len(word))
        size = 1 if 0 < stop == len(word) else _first_symbols(word, symbols, alphabets)
        leaves = 1
        while leaves < size:
            leaves *= 2
        for at in range(size):
            lefts[at], rights[at] = at - 1, at + 1
            tree[leaves + at] = _priority(ranks, symbols, at, at + 1, size)
        for at in range(size, leaves):
            tree[leaves + at] = _NO_MERGE
        for node in range(leaves - 1, 0, -1):
            tree[node] = min(tree[2 * node], tree[2 * node + 1])

        while tree[1] != _NO_MERGE:
            at = tree[1] & (1 << _PLACE_BITS) - 1
            left, absorbed = lefts[at], rights[at]
            right = rights[at] = rights[absorbed]
            symbols[at], lefts[right] = merged[tree[1] >> _PLACE_BITS], at
            _update(tree, leaves + absorbed, _NO_MERGE)
            _update(tree, leaves + at, _priority(ranks, symbols, at, right, size))
            if left >= 0:
                _update(tree, leaves + left, _priority(ranks, symbols, left, at, size))

        first, at = count, 0
        while at < size:
            ids[count], at = symbols[at], rights[at]
            count += 1
        lengths[number] = count - first
    return count


@helper
def _first_symbols(word: Text, symbols: Ints, alphabets: Alphabets) -> int:
    """A character without an id becomes the unknown token, or is dropped if there is none."""
    char_ids, byte_ids, unknown, fuse = alphabets
    size = at = 0
    was_unknown = False
    while at < len(word):
        symbol, after = NO_ID, at + 1
        if len(char_ids):
            code, after = char_at(word, at)
            symbol = char_ids[code]
        is_unknown = symbol == NO_ID and byte_ids[word[at]] == NO_ID
        if symbol == NO_ID and not is_unknown:
            for byte in range(at, after):
                symbols[size] = byte_ids[word[byte]]
                size += 1
        elif not is_unknown or (unknown != NO_ID and not (fuse and was_unknown)):
            symbols[size] = unknown if is_unknown else symbol
            size += 1
        at, was_unknown = after, is_unknown
    return size


@helper
def _priority(ranks: Table, symbols: Ints, left: int, right: int, size: int) -> int:
    if right >= size:
        return _NO_MERGE
    rank = value_in(ranks, slot_of(ranks, symbols[left] << ID_BITS | symbols[right]))
    return _NO_MERGE if rank < 0 else rank << _PLACE_BITS | left


@helper
def _update(tree: Ints, leaf: int, priority: int) -> None:
    node, one = np.uint64(leaf), np.uint64(1)
    while node > one:
        tree[node] = priority
        priority = min(priority, tree[node ^ one])
        node >>= one
    tree[1] = priority
