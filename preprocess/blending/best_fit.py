"""Best-fit decreasing, in O(n log capacity)."""

import numpy as np

from dprep.formats.base.jit import compiled, inlined
from dprep.formats.tokens.store import Counts, Mask


def pack(lengths: Counts, capacity: int) -> tuple[Counts, Counts]:
    """The items bin by bin, and how many each bin has. Lengths run from 1 to `capacity`.

    Items of equal length are placed in the order given, which cannot change the bins' number.
    """
    longest_first, _ = _grouped(capacity - lengths, capacity)
    bins, count = _place(lengths[longest_first], capacity)
    by_bin, sizes = _grouped(bins, count)
    return longest_first[by_bin], sizes


@compiled
def _grouped(keys: Counts, count: int) -> tuple[Counts, Counts]:
    """A stable counting sort: the order, and how often each key occurs."""
    sizes = np.zeros(count, np.int64)
    for key in keys:
        sizes[key] += 1
    free = np.cumsum(sizes) - sizes
    order = np.empty(len(keys), np.int64)
    for item, key in enumerate(keys):
        order[free[key]] = item
        free[key] += 1
    return order, sizes


@compiled
def _place(lengths: Counts, capacity: int) -> tuple[Counts, int]:
    """Each item's bin, and the number of bins.

    Bins with equal room form a stack. A binary tree over the rooms marks where any stack is in
    use, and the room `capacity` is always marked: it stands for a new bin.
    """
    leaves = 1
    while leaves <= capacity:
        leaves *= 2
    marked = np.zeros(2 * leaves, np.bool_)
    top, below = np.full(capacity + 1, -1, np.int32), np.empty(len(lengths), np.int32)
    bins, count = np.empty(len(lengths), np.int64), 0
    _mark(marked, leaves + capacity, True)
    for item, length in enumerate(lengths):
        room = _next_marked(marked, leaves + length) - leaves
        if room == capacity:
            chosen = count
            count += 1
        else:
            chosen = top[room]
            top[room] = below[chosen]
            _mark(marked, leaves + room, top[room] >= 0)
        bins[item], left = chosen, room - length
        below[chosen], top[left] = top[left], chosen
        _mark(marked, leaves + left, True)
    return bins, count


@inlined
def _mark(marked: Mask, node: int, value: bool) -> None:
    while node and marked[node] != value:
        marked[node] = value
        value = value or marked[node ^ 1]
        node //= 2


@inlined
def _next_marked(marked: Mask, node: int) -> int:
    """The first marked leaf from this one on."""
    while not marked[node]:
        node += 1
        while node % 2 == 0:
            node //= 2
    while 2 * node < len(marked):
        node = 2 * node if marked[2 * node] else 2 * node + 1
    return node
