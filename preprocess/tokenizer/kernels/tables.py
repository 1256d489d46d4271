"""Saving tables between runs; a hash table of numbers, and a trie that lives in one."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import tokenizers

from dprep.formats.base import saved
from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text, Word
from dprep.formats.tokens.store import offsets_of
from dprep.preprocess.tokenizer.kernels.text import NO_ID, Ints

Table = npt.NDArray[np.int64]
"""A slot holds a key in its high 40 bits, and its value plus 1 in the rest. An empty slot is 0."""

ID_BITS, VALUE_BITS = 20, 23
NO_NODE, ROOT = 0, 1
MIXER = Word(0x9E3779B97F4A7C15)
_VALUE = (1 << VALUE_BITS) - 1

_MAKERS = saved.digest(
    tokenizers.__version__,
    unicodedata.unidata_version,
    *(path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("**/*.py"))),
)

Arrays = Sequence[npt.NDArray[Any]]


def saved_arrays(make: Callable[[], Arrays], *key: str) -> Arrays:
    """`key` must tell all that they depend on, besides this package and the versions of Unicode."""

    def as_bytes() -> bytes:
        return msgspec.msgpack.encode([(a.dtype.str, a.shape, a.tobytes()) for a in make()])

    data = saved.load_or_make(f"{saved.digest(_MAKERS, *key)}.tables", as_bytes)
    return [np.ndarray(shape, dtype, own) for dtype, shape, own in msgspec.msgpack.decode(data)]


def new_table(keys: int) -> Table:
    return np.zeros(2 << keys.bit_length(), np.int64)


def trie_of(tokens: Collection[bytes], ids: Iterable[int]) -> Table:
    """Of two equal tokens, the later one counts."""
    edges = offsets_of(np.fromiter(map(len, tokens), np.int64, len(tokens)))
    trie = new_table(int(edges[-1]) * 2 // 3)  # bytes are a generous bound on nodes
    text = np.frombuffer(bytearray().join(tokens), np.uint8)
    _fill_trie(trie, text, edges, np.fromiter(ids, np.int64, len(tokens)))
    return trie


@helper
def slot_of(table: Table, key: int) -> int:
    """Where the key is, or where it would go."""
    mask = len(table) - 1
    slot = int(np.int64(Word(key) * MIXER >> Word(32))) & mask
    while table[slot] and table[slot] >> VALUE_BITS != key:
        slot = (slot + 1) & mask
    return slot


@helper
def value_in(table: Table, slot: int) -> int:
    """-1 if there is none."""
    return (int(table[slot]) & _VALUE) - 1


@helper
def put(table: Table, slot: int, key: int, value: int) -> None:
    table[slot] = key << VALUE_BITS | value + 1


@helper
def descend(trie: Table, node: int, byte: int) -> tuple[int, int]:
    """A node's child, and the id of the token that ends there. Its slot gives a node's number."""
    slot = slot_of(trie, node << 8 | byte)
    return slot + ROOT + 1 if trie[slot] else NO_NODE, value_in(trie, slot)


@helper
def longest(trie: Table, node: int, text: Text, start: int, end: int) -> tuple[int, int]:
    """The id and the end of the longest token that starts here."""
    found, stop = NO_ID, start
    while node != NO_NODE and start < end:
        node, token = descend(trie, node, text[start])
        start += 1
        if token != NO_ID:
            found, stop = token, start
    return found, stop


@kernel
def _fill_trie(trie: Table, text: Text, edges: Ints, ids: Ints) -> None:
    for token in range(len(ids)):
        node = ROOT
        for at in range(edges[token], edges[token + 1]):
            key = node << 8 | text[at]
            slot = slot_of(trie, key)
            put(trie, slot, key, ids[token] if at + 1 == edges[token + 1] else value_in(trie, slot))
            node = slot + ROOT + 1
