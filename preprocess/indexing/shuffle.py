"""Shuffles: NumPy's in memory, and one of any length in flat memory."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.base.jit import helper, kernel
from dprep.formats.tokens.store import Counts

_WORDS, _TWIST = 624, 397
_BATCH = 8 * _WORDS
KERNEL_SIZES = range(1 << 14, (1 << 32) + 1)
"""NumPy is quicker on shorter arrays, and on longer ones it draws in another way."""
MIN_SPILLED_BLOCK = 1 << 17
"""The values that are shuffled in memory together, at least. It is part of a blend's order."""

Words = npt.NDArray[np.uint32]


def shuffle(array: npt.NDArray[Any], state: np.random.RandomState) -> None:
    """`state.shuffle` of a one-dimensional array, with the same result and several times its speed.

    NumPy draws a number and swaps, and so waits for memory at every step. Drawing a batch first
    lets the swaps overlap.
    """
    if len(array) not in KERNEL_SIZES:
        state.shuffle(array)
        return
    saved: Any = state.get_state()
    name, key, position, has_gauss, gauss = saved
    words, partners = np.empty(_WORDS, np.uint32), np.empty(_BATCH + _WORDS, np.uint32)
    position = _shuffle(array.view(f"u{array.itemsize}"), key, position, words, partners)
    state.set_state((name, key, position, has_gauss, gauss))


def spilled_shuffle(
    values: Callable[[int, int], Counts],
    count: int,
    state: np.random.RandomState,
    spill: storage.Spill,
) -> Iterator[Counts]:
    """`values(0, count)` in blocks, in an order that depends only on `count` and `state`.

    Each block is shuffled and cut evenly into as many buckets as there are blocks. Then each
    bucket is shuffled. So any value may land anywhere, and every bucket draws on the whole input.
    """
    size = max(MIN_SPILLED_BLOCK, 64 * math.isqrt(count))  # or the reads would get tiny
    blocks = [(start, min(start + size, count)) for start in range(0, count, size)]
    spill.rewind()
    for start, end in blocks:
        shuffle(block := values(start, end), state)
        if len(blocks) == 1:
            yield block
            return
        spill.write(block)
    for bucket in range(len(blocks)):
        gathered = bytearray()
        for start, end in blocks:
            low, high = (start + (end - start) * at // len(blocks) for at in (bucket, bucket + 1))
            gathered += spill.read(8 * low, 8 * (high - low))
        shuffle(block := np.frombuffer(gathered, np.int64), state)
        yield block


@kernel
def _shuffle(
    array: npt.NDArray[Any], key: Words, position: int, words: Words, partners: Words
) -> int:
    _temper(key, words)
    top = len(array) - 1
    mask = 1
    while mask < top:
        mask = 2 * mask + 1
    while top > 0:
        drawn = 0
        while drawn < _BATCH and drawn < top:
            if position == _WORDS:
                _twist(key)
                _temper(key, words)
                position = 0
            if top - drawn <= mask // 2:
                mask //= 2
            # Within this many draws the mask cannot change, so the loop needs no branch.
            run = min(_WORDS - position, top - drawn - mask // 2)
            for word in words[position : position + run]:
                partners[np.uint64(drawn)] = word & mask
                drawn += (word & mask) <= top - drawn
            position += run
        for step in range(drawn):
            here, there = np.uint64(top - step), partners[step]
            array[here], array[there] = array[there], array[here]
        top -= drawn
    return position


@kernel
def _twist(key: Words) -> None:
    """MT19937's next block of state."""
    for at in range(_WORDS - _TWIST):
        key[at] = _mix(key[at], key[at + 1], key[at + _TWIST])
    for at in range(_TWIST - 1):
        key[at + _WORDS - _TWIST] = _mix(
            key[at + _WORDS - _TWIST], key[at + _WORDS - _TWIST + 1], key[at]
        )
    key[_WORDS - 1] = _mix(key[_WORDS - 1], key[0], key[_TWIST - 1])


@helper
def _mix(word: int, following: int, far: int) -> int:
    joined = (word & 0x80000000) | (following & 0x7FFFFFFF)
    return far ^ (joined >> 1) ^ ((joined & 1) * 0x9908B0DF)


@kernel
def _temper(key: Words, words: Words) -> None:
    for at in range(_WORDS):
        word = key[at] ^ (key[at] >> 11)
        word ^= (word << 7) & 0x9D2C5680
        word ^= (word << 15) & 0xEFC60000
        words[at] = word ^ (word >> 18)
