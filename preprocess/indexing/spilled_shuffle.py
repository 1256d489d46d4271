"""A shuffle of any length in flat memory."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from dprep.formats import storage
from dprep.formats.tokens.store import Counts
from dprep.preprocess.indexing.shuffle import shuffle

_LEAST_BLOCK = 1 << 17


def shuffled(
    values: Callable[[int, int], Counts],
    count: int,
    state: np.random.RandomState,
    spill: storage.Spill,
) -> Iterator[Counts]:
    """`values(0, count)` in blocks, in an order that depends only on `count` and `state`.

    Each block is shuffled and dealt evenly into as many hands as there are blocks. Then each
    hand is shuffled. So any value may land anywhere, and every hand draws on the whole input.
    """
    size = max(_LEAST_BLOCK, 64 * math.isqrt(count))  # which keeps the reads from getting tiny
    blocks = [(start, min(start + size, count)) for start in range(0, count, size)]
    spill.rewind()
    for start, end in blocks:
        shuffle(block := values(start, end), state)
        if len(blocks) == 1:
            yield block
            return
        spill.write(block)
    for hand in range(len(blocks)):
        dealt = bytearray()
        for start, end in blocks:
            low, high = (start + (end - start) * cut // len(blocks) for cut in (hand, hand + 1))
            dealt += spill.read(8 * low, 8 * (high - low))
        shuffle(block := np.frombuffer(dealt, np.int64), state)
        yield block
