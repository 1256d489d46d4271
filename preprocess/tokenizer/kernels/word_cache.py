"""A bounded cache of each word's ids, since nearly every word has been seen before.

One pass copies the ids of the words that it knows, and leaves a reference for each of the others.
Those are encoded together, and a second pass puts their ids in.
"""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from dprep.formats.base.instructions import (
    WINDOW,
    copy_window,
    load_word,
    prefetch,
    store_word,
    trailing_zeros,
    within,
)
from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text, Word
from dprep.formats.corpus.packed import END, PADDING, PackedTexts
from dprep.preprocess.tokenizer.kernels.text import (
    CUT,
    FIRST_MARKER,
    MIXER,
    Ids,
    Ints,
    Places,
    Spans,
)

Entries = npt.NDArray[np.uint64]
Encode = Callable[[PackedTexts], tuple[Ids, Ints]]
"""Gives the ids, and the offset of each text's first, and of the end."""

_BYTES_PER_WORD = 16
_BATCH = 256

# An entry is four machine words. Two hold up to 15 bytes of text, filled up with 0xFF. Two hold up
# to four ids, and their count in the last byte. A longer word leaves its hash and its length there
# instead, and is compared with its copy.
_ENTRY, _INLINE_BYTES, _INLINE_IDS = 4, 15, 4
_HEAD, _TAIL, _IDS, _LAST_IDS = map(Word, range(_ENTRY))
_COUNT_SHIFT, _BELOW_COUNT = Word(56), Word((1 << 56) - 1)
_LONG = Word(1 << 40)
"""Set in a long word's entry but not in its key, so that the two never seem equal at a glance."""
_FILLING = np.array([[0] * width + [0xFF] * (16 - width) for width in range(16)], np.uint8).view(
    Word
)
_REFERENCE = 1 << 31
"""In the place of an id, and with a word's number."""
_END_OF_TEXT = 0xFFFFFFFF
_IDS_PER_WINDOW = WINDOW // 4


class WordCache:
    """Threads share it. Each borrows a hash table of its own, so none needs a lock."""

    def __init__(self, encode: Encode, max_words: int = 1 << 20) -> None:
        self._encode, self._max_words = encode, max_words
        self._idle_tables: list[_WordTable] = []

    def look_up(self, text: Text, words: Spans) -> tuple[Ids, Ints]:
        """The ids of all the words, and 0 and then the offset of each END among them."""
        try:
            table = self._idle_tables.pop()
        except IndexError:
            table = _WordTable(self._max_words)
        parts, offsets, size = [], [np.zeros(1, np.int64)], 0
        while True:
            taken, ids, ends = table.look_up(text, words, self._encode)
            parts.append(ids)
            offsets.append(ends + size)
            words, size = Spans(words.starts[taken:], words.ends[taken:]), size + len(ids)
            if not len(words.starts):
                break
            table.clear(int(words.ends[0] - words.starts[0]))
        self._idle_tables.append(table)
        return np.concatenate(parts) if parts[1:] else ids, np.concatenate(offsets)


class _WordTable:
    """Words are numbered as they arrive, so that the common ones are close in memory."""

    def __init__(self, max_words: int) -> None:
        size = _ENTRY * (2 << (max_words - 1).bit_length())
        unaligned = np.zeros(size + WINDOW // 8, Word)
        self._entries = unaligned[-unaligned.ctypes.data % WINDOW // 8 :][:size]
        self._keys = np.empty(3 * _BATCH, Word)
        self._slots = np.empty(max_words, np.int32)
        self._word_edges, self._id_edges = np.zeros((2, max_words + 1), np.int64)
        self._words = np.empty(max_words * _BYTES_PER_WORD + PADDING, np.uint8)
        self._ids = np.empty(len(self._words), np.uint32)
        self._count = 0

    def clear(self, first_width: int) -> None:
        self._entries[:], self._count = 0, 0
        if first_width + PADDING >= len(self._words):
            self._words = np.empty(first_width + 1 + PADDING, np.uint8)

    def look_up(self, text: Text, words: Spans, encode: Encode) -> tuple[int, Ids, Ints]:
        """Stops before the first word for which there is no room, and says how many it took."""
        found = np.empty(_INLINE_IDS * len(words.starts) + _IDS_PER_WINDOW, np.uint32)
        known = self._entries, self._words, self._word_edges, self._slots, self._count
        taken, size, count = _look_up(text, words.starts, words.ends, found, self._keys, *known)
        if count > self._count:
            self._encode_new(count, encode)
        ends, room = np.empty(taken, np.int64), len(text)
        while True:
            ids = np.empty(room := max(room, size) + _IDS_PER_WINDOW, np.uint32)
            total, texts = _resolve(found, size, self._ids, self._id_edges, ids, ends)
            if total >= 0:
                return taken, ids[:total], ends[:texts]
            room *= 2

    def _encode_new(self, count: int, encode: Encode) -> None:
        edges = self._word_edges[self._count : count + 1]
        ids, offsets = encode(PackedTexts(self._words[edges[0] :], edges - edges[0]))
        start = self._id_edges[self._count]
        if (room := start + len(ids) + _IDS_PER_WINDOW) > len(self._ids):
            self._ids = np.concatenate([self._ids[:start], np.empty(2 * room - start, np.uint32)])
        self._ids[start : start + len(ids)] = ids
        self._id_edges[self._count : count + 1] = start + offsets
        _inline(self._entries, self._slots, self._ids, self._id_edges, self._count, count)
        self._count = count


@kernel
def _look_up(
    text: Text,
    starts: Places,
    ends: Places,
    found: Ids,
    keys: Entries,
    entries: Entries,
    words: Text,
    edges: Ints,
    slots: Places,
    count: int,
) -> tuple[int, int, int]:
    """Returns how many words it took, how much it found, and how many words the table holds."""
    size = 0
    for first in range(0, len(starts), _BATCH):
        batch, n = min(_BATCH, len(starts) - first), 0
        _make_keys(text, starts[first : first + batch], ends[first:], keys, entries)
        while True:
            n, size = _copy_known(keys, n, batch, entries, found, size)
            if n == batch:
                break
            head, tail, slot = keys[n], keys[_BATCH + n], keys[2 * _BATCH + n]
            word, width = text[starts[first + n] :], ends[first + n] - starts[first + n]
            tail |= _LONG * Word(width > _INLINE_BYTES)
            slot = _probe(entries, slot, head, tail, word[:width], words, edges)
            if not entries[slot + _TAIL]:
                if count == len(slots) or edges[count] + width >= len(words) - PADDING:
                    return first + n, size, count
                entries[slot + _HEAD], entries[slot + _TAIL], slots[count] = head, tail, slot
                _add(entries, slot, word, width, words, edges, count)
                count += 1
            n, size = n + 1, _copy_ids(entries, slot, found, size)
    return len(starts), size, count


@kernel
def _make_keys(text: Text, starts: Places, ends: Places, keys: Entries, entries: Entries) -> None:
    for n in range(len(starts)):
        start, width = np.int64(starts[n]), Word(ends[n] - starts[n])
        if width <= _INLINE_BYTES:
            head = load_word(text, start) | _FILLING[width, 0]
            tail = load_word(text, start + 8) | _FILLING[width, 1]
        else:
            head, tail = load_word(text, ends[n] - 8), width
            for at in range(start, ends[n] - 8, 8):
                head *= MIXER
                head = (head ^ head >> Word(32)) + load_word(text, at)
        slot = (head ^ tail * MIXER) * MIXER >> Word(40) & Word(len(entries) - _ENTRY)
        keys[n], keys[_BATCH + n], keys[2 * _BATCH + n] = head, tail, slot
        prefetch(entries, np.int64(slot))


@helper
def _copy_known(
    keys: Entries, first: int, last: int, entries: Entries, found: Ids, size: int
) -> tuple[int, int]:
    """Up to the first word that is not in the first place where it might be."""
    for n in range(first, last):
        slot = keys[Word(2 * _BATCH + n)]
        if (
            entries[slot + _HEAD] != keys[Word(n)]
            or entries[slot + _TAIL] != keys[Word(_BATCH + n)]
        ):
            return n, size
        size = _copy_ids(entries, slot, found, size)
    return last, size


@helper
def _copy_ids(entries: Entries, slot: Word, found: Ids, size: int) -> int:
    """Always four, since a branch would cost more. The next word overwrites what was too much."""
    some, others = entries[slot + _IDS], entries[slot + _LAST_IDS]
    store_word(found, size, some)
    store_word(found, size + 2, others & _BELOW_COUNT)
    return size + int(np.int64(others >> _COUNT_SHIFT))


@helper
def _probe(
    entries: Entries, slot: Word, head: Word, tail: Word, word: Text, words: Text, edges: Ints
) -> Word:
    """Where the word is, or where it would go."""
    while entries[slot + _TAIL]:
        if entries[slot + _HEAD] == head and entries[slot + _TAIL] == tail:
            if len(word) <= _INLINE_BYTES:
                break
            copy = edges[np.int64(entries[slot + _IDS]) - _REFERENCE]
            difference = load_word(word, len(word) - 8) ^ load_word(words, copy + len(word) - 8)
            for at in range(0, len(word) - 8, 8):
                difference |= load_word(word, at) ^ load_word(words, copy + at)
            if not difference:
                break
        slot = (slot + Word(_ENTRY)) & Word(len(entries) - 1)
    return slot


@helper
def _add(
    entries: Entries, slot: Word, word: Text, width: int, words: Text, edges: Ints, number: int
) -> None:
    """A marker needs no encoding, so its copy is empty."""
    value, lead = _REFERENCE | number, int(np.int64(word[0]))
    if lead >= FIRST_MARKER:
        value = _END_OF_TEXT if lead == END else lead & 3
        for byte in word[1:width]:
            value = value << 6 | byte & 63
        width = 0
    entries[slot + _IDS], entries[slot + _LAST_IDS] = value, Word(lead != CUT) << _COUNT_SHIFT
    start = edges[number]
    for done in range(0, width, WINDOW):
        copy_window(word, done, words, start + done)
    words[start + width], edges[number + 1] = END, start + width + 1


@kernel
def _inline(entries: Entries, slots: Places, ids: Ids, edges: Ints, first: int, last: int) -> None:
    for number in range(first, last):
        prefetch(entries, slots[min(number + 16, last - 1)])
        slot, start, count = Word(slots[number]), edges[number], edges[number + 1] - edges[number]
        is_short = entries[slot + _TAIL] > _BELOW_COUNT
        if is_short & (entries[slot + _IDS] == _REFERENCE | number) & (count <= _INLINE_IDS):
            entries[slot + _IDS] = load_word(ids, start)
            entries[slot + _LAST_IDS] = (
                load_word(ids, start + 2) & _BELOW_COUNT | Word(count) << _COUNT_SHIFT
            )


@kernel
def _resolve(
    found: Ids, count: int, known: Ids, edges: Ints, ids: Ids, ends: Ints
) -> tuple[int, int]:
    """Returns how many ids there are, or -1 if they do not fit; and how many texts."""
    at = size = texts = 0
    while at < count:
        copy_window(found, at, ids, size)
        high_bits = within(found, at, 0x80, 0xFF) & Word(0x8888888888888888)
        plain = min(trailing_zeros(high_bits) >> 2, count - at)
        at, size = at + plain, size + plain
        if plain == _IDS_PER_WINDOW or at == count:
            continue
        value, at = found[Word(at)], at + 1
        if value == _END_OF_TEXT:
            ends[texts] = size
            texts += 1
            continue
        start, end = edges[Word(value - _REFERENCE)], edges[Word(value - _REFERENCE + 1)]
        if size + end - start + count - at + _IDS_PER_WINDOW > len(ids):
            return -1, 0
        for done in range(0, end - start, _IDS_PER_WINDOW):
            copy_window(known, start + done, ids, size + done)
        size += end - start
    return size, texts
