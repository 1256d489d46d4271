"""A bounded cache of each word's ids, since nearly every word has been seen before."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dprep.formats.base.jit import helper, instruction, kernel
from dprep.formats.base.simd import Text, Word, word_at
from dprep.formats.tokens.store import offsets_of
from dprep.preprocess.tokenizer.kernels.spans import Ids, Ints, Spans, shrunk
from dprep.preprocess.tokenizer.kernels.tables import MIXER

Slots = npt.NDArray[np.uint64]
Numbers = npt.NDArray[np.uint32]
WordEncoder = Callable[[Text, Ints], tuple[Ids, Ints]]
"""From a text and the offsets of its words, to their ids and how many each has."""

MAX_WORDS = 1 << 19
_BYTES_PER_WORD = 16

# A slot is two machine words: 13 bytes of text, then its length and the word's number.
# A longer word leaves its hash there instead, and is compared with its copy.
_INLINE = 13
_LENGTH_SHIFT, _NUMBER_SHIFT = Word(40), Word(44)
_KEY = Word((1 << 44) - 1)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], Word)
_ALWAYS_COPIED = 8
_AHEAD = 16  # a word's memory is prefetched this many words early


class WordCache:
    """Threads share it. Each borrows a hash table of its own, so none needs a lock."""

    def __init__(self, encode: WordEncoder, max_words: int = MAX_WORDS) -> None:
        self._encode, self._max_words = encode, min(max_words, MAX_WORDS)
        self._idle_tables: list[_WordTable] = []

    def look_up(self, words: Spans) -> tuple[Ids, Ints]:
        """The ids of all the words, and the offset of each word's first."""
        try:
            table = self._idle_tables.pop()
        except IndexError:
            table = _WordTable(self._max_words)
        ids, offsets = table.look_up(words.text, words.starts, words.ends, self._encode)
        parts = [(ids, offsets)]
        done = len(offsets) - 1
        while done < len(words.starts):  # it is full, so start afresh
            starts, ends = words.starts[done:], words.ends[done:]
            table = _WordTable(self._max_words, ends[0] - starts[0])
            parts.append(table.look_up(words.text, starts, ends, self._encode))
            done += len(parts[-1][1]) - 1
        self._idle_tables.append(table)
        if len(parts) > 1:
            ids = np.concatenate([ids for ids, _ in parts])
            offsets = offsets_of(np.concatenate([np.diff(offsets) for _, offsets in parts]))
        return ids, offsets


class _WordTable:
    """Words are numbered as they arrive, so that the common ones are close in memory."""

    def __init__(self, max_words: int, first_width: int = 0) -> None:
        self._slots = np.zeros((2 << (max_words - 1).bit_length(), 2), Word)
        self._keys = np.empty((_AHEAD, 3), Word)
        self._count = 0
        self._words = np.empty(max(max_words * _BYTES_PER_WORD, first_width), np.uint8)
        self._word_edges = np.zeros(max_words + 1, np.int64)
        self._ids = np.empty(_ALWAYS_COPIED, np.uint32)
        self._id_edges = np.zeros(max_words + 1, np.int64)
        self._ids_per_byte = 1

    def look_up(
        self, text: Text, starts: Ints, ends: Ints, encode: WordEncoder
    ) -> tuple[Ids, Ints]:
        """Stops before the first word for which there is no room."""
        numbers = np.empty(len(starts), np.uint32)
        known = self._slots, self._words, self._word_edges, self._count
        taken, count = _number_words(text, starts, ends, numbers, self._keys, *known)
        if count > self._count:
            self._encode_new(count, encode)
        ids = np.empty(len(text) * self._ids_per_byte + _ALWAYS_COPIED, np.uint32)
        offsets = np.empty(taken + 1, np.int64)
        _gather(numbers[:taken], self._ids, self._id_edges, ids, offsets)
        return shrunk(ids, offsets[-1]), offsets

    def _encode_new(self, count: int, encode: WordEncoder) -> None:
        edges = self._word_edges[self._count : count + 1]
        ids, lengths = encode(self._words, edges)
        start = self._id_edges[self._count]
        end = start + len(ids)
        if end + _ALWAYS_COPIED > len(self._ids):
            grown = np.empty(2 * end + _ALWAYS_COPIED, np.uint32)
            grown[:start] = self._ids[:start]
            self._ids = grown
        self._ids[start:end] = ids
        self._id_edges[self._count : count + 1] = start + offsets_of(lengths)
        growth = np.ceil(lengths / np.maximum(1, np.diff(edges))).max()
        self._ids_per_byte, self._count = max(self._ids_per_byte, int(growth)), count


@instruction
def _prefetch(typing: Any, array: Any, byte: Any) -> Any:
    """Start to bring this byte of an array into the CPU's cache, without waiting for it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.gep(builder.bitcast(data, ir.IntType(8).as_pointer()), [arguments[1]])
        for_reading, keep_near, is_data = map(ir.IntType(32), (0, 3, 1))
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[ir.IntType(32)] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, for_reading, keep_near, is_data])

    return types.void(array, types.int64), generate


@kernel
def _number_words(
    text: Text,
    starts: Ints,
    ends: Ints,
    numbers: Numbers,
    keys: Slots,
    slots: Slots,
    words: Text,
    edges: Ints,
    count: int,
) -> tuple[int, int]:
    """Returns how many of the words were given a number, and how many the table holds now."""
    mask = Word(len(slots) - 1)
    for word in range(-_AHEAD, len(starts)):
        ring = Word(word & _AHEAD - 1)
        head, tail, slot = keys[ring, 0], keys[ring, 1], keys[ring, 2]
        if word + _AHEAD < len(starts):
            coming = Word(word + _AHEAD)
            keys[ring, 0], keys[ring, 1] = _key(text, starts[coming], ends[coming] - starts[coming])
            keys[ring, 2] = ((keys[ring, 0] ^ keys[ring, 1] * MIXER) * MIXER >> Word(40)) & mask
            _prefetch(slots, np.int64(keys[ring, 2]) * slots.strides[0])
        if word < 0:
            continue
        start, width = starts[word], ends[word] - starts[word]
        while slots[slot, 1]:
            if slots[slot, 0] == head and slots[slot, 1] & _KEY == tail:
                known = slots[slot, 1] >> _NUMBER_SHIFT
                if width <= _INLINE or _same(text, start, width, words, edges[known:]):
                    break
            slot = (slot + Word(1)) & mask
        else:
            if count + 1 == len(edges) or edges[count] + width > len(words):
                return word, count
            for at in range(width):
                words[edges[count] + at] = text[start + at]
            edges[count + 1] = edges[count] + width
            slots[slot, 0], slots[slot, 1] = head, tail | Word(count) << _NUMBER_SHIFT
            count += 1
        numbers[word] = slots[slot, 1] >> _NUMBER_SHIFT
    return len(starts), count


@helper
def _key(text: Text, start: int, width: int) -> tuple[Word, Word]:
    if width <= _INLINE:
        head = word_at(text, start) & _FIRST_BYTES[min(width, 8)]
        tail = word_at(text, start + 8) & _FIRST_BYTES[max(width - 8, 0)]
        return head, tail | Word(width + 1) << _LENGTH_SHIFT
    head = word_at(text, start + width - 8)
    for at in range(start, start + width - 8, 8):
        head *= MIXER
        head = (head ^ head >> Word(32)) + word_at(text, at)
    return head, Word(_INLINE + 2) << _LENGTH_SHIFT | Word(width & 0xFFFFFFFF)


@helper
def _same(text: Text, start: int, width: int, words: Text, edges: Ints) -> bool:
    if edges[1] - edges[0] != width:
        return False
    difference = word_at(text, start + width - 8) ^ word_at(words, edges[1] - 8)
    for at in range(0, width - 8, 8):
        difference |= word_at(text, start + at) ^ word_at(words, edges[0] + at)
    return not difference


@kernel
def _gather(numbers: Numbers, ids: Ids, edges: Ints, gathered: Ids, offsets: Ints) -> None:
    place = 0
    for word in range(len(numbers)):
        if word + _AHEAD < len(numbers):
            _prefetch(edges, numbers[word + _AHEAD] * edges.itemsize)
            _prefetch(ids, edges[numbers[word + _AHEAD // 2]] * ids.itemsize)
        start, end = edges[numbers[word]], edges[numbers[word] + 1]
        offsets[word] = place
        # A fixed count needs no branch, and the next word overwrites what was too much.
        for step in range(_ALWAYS_COPIED):
            gathered[Word(place + step)] = ids[Word(start + step)]
        for step in range(_ALWAYS_COPIED, end - start):
            gathered[place + step] = ids[start + step]
        place += end - start
    offsets[len(numbers)] = place
