"""A trie of byte strings as a double array: a node's child for a byte lies that far after it."""

from collections.abc import Mapping

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text, Word
from dprep.formats.corpus.packed import PackedTexts
from dprep.preprocess.tokenizer.kernels.text import NO_ID, Flags, Ints

Trie = npt.NDArray[np.int64]
"""From the top, a slot holds a node, the id of the token that ends there plus 1, and the byte that
leads there plus 1."""

NO_NODE, ROOT = 0, 1
_ID_SHIFT, _NODE_SHIFT = 9, 32
_LOOKED_BACK = 400
"""For a gap. Further back there are few, and a child should lie near its parent."""


def trie_of(ids: Mapping[bytes, int]) -> Trie:
    tokens = PackedTexts.of_bytes(in_order := sorted(filter(None, ids)))
    values, size = np.array([ids[token] for token in in_order], np.int64), len(tokens.text) + 1024
    waiting = np.empty((len(tokens) + 1, 4), np.int64)
    while not (
        used := _fill(
            trie := np.zeros(size, np.int64),
            np.zeros(size, np.bool_),
            tokens.text,
            tokens.edges,
            values,
            waiting,
        )
    ):
        size *= 2
    return trie[:used].copy()


@helper
def descend(trie: Trie, node: int, byte: int) -> tuple[int, int]:
    """A node's child, and the id of the token that ends there."""
    slot = int(trie[Word(node + byte)])
    slot = slot if slot & (1 << _ID_SHIFT) - 1 == byte + 1 else 0
    return slot >> _NODE_SHIFT, ((slot & (1 << _NODE_SHIFT) - 1) >> _ID_SHIFT) - 1


@helper
def longest(trie: Trie, node: int, text: Text, start: int, end: int) -> tuple[int, int]:
    """The id and the end of the longest token that starts here."""
    found, stop = NO_ID, start
    while node != NO_NODE and start < end:
        node, token = descend(trie, node, text[Word(start)])
        start += 1
        if token != NO_ID:
            found, stop = token, start
    return found, stop


@kernel
def _fill(trie: Trie, is_node: Flags, text: Text, edges: Ints, ids: Ints, waiting: Ints) -> int:
    """Returns how much of the array it took, or 0 if that is too small.

    A node waits as its range of the sorted tokens, its depth, and its parent's slot for it.
    """
    waiting[0, 0], waiting[0, 1], waiting[0, 2], waiting[0, 3] = 0, len(ids), 0, 0
    count, top = 1, ROOT
    while count:
        count -= 1
        first, last, depth, parent = waiting[count]
        node, token = max(ROOT, top - _LOOKED_BACK), first
        while token < last:
            if is_node[node] or trie[node + text[edges[token] + depth]]:
                node, token = node + 1, first
            else:
                token += 1
        if node + 1024 > len(trie):
            return 0
        is_node[node], trie[parent] = True, trie[parent] | node << _NODE_SHIFT
        while first < last:
            byte, end = int(np.int64(text[edges[first] + depth])), first + 1
            while end < last and text[edges[end] + depth] == byte:
                end += 1
            trie[node + byte], top = byte + 1, max(top, node + byte)
            if edges[first] + depth + 2 == edges[first + 1]:
                trie[node + byte] |= ids[first] + 1 << _ID_SHIFT
                first += 1
            if first < end:
                waiting[count, 0], waiting[count, 1] = first, end
                waiting[count, 2], waiting[count, 3] = depth + 1, node + byte
                count += 1
            first = end
    return top + 256
