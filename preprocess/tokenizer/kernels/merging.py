"""BPE's merges on a run of symbols: the pair of the lowest rank, the leftmost first, until none.

The run is cut into short stretches, at places that no merge can cross. Several of those take one
merge each in turn, so that no merge waits for the one before, and none needs a branch.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats.base.instructions import leading_zeros, lowest_of_64
from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text, Word
from dprep.preprocess.tokenizer.kernels.text import ID_BITS, MIXER, Ids, Ints

Pairs = npt.NDArray[np.uint64]
Seeds = npt.NDArray[np.uint16]

BOUNDARY, ABSORBED = (1 << ID_BITS) - 1, (1 << ID_BITS) - 2
"""Symbols that merge with nothing. A run starts and ends with two boundaries."""

_VALUE_BITS, NO_RANK = Word(24), (1 << 24) - 1
_LANE_BITS, _LANES, _SIDE_BY_SIDE = 6, 64, 16
_SHORT = _LANES - 2  # its neighbours take a lane each
_ALL_LANES = _SIDE_BY_SIDE * _LANES
_SYMBOLS, _LEFTS, _RIGHTS, _RANKS, _SLOTS, _BUSY, _FIELDS_END = (
    n * (_ALL_LANES + 16) for n in range(7)
)
_DONE = NO_RANK << _LANE_BITS
_PLACE_BITS = 36
_NO_MERGE = NO_RANK << _PLACE_BITS
_HASH_SHIFT = Word(40)


class Merges(NamedTuple):
    pairs: Pairs
    """A perfect hash table, in which a slot holds a pair above its rank."""
    seeds: Seeds
    """Pairs fall into groups, and each group's seed sends all of its pairs to free slots."""
    results: Ids
    """Of each slot."""
    joints: Text
    """A bit for the hash of each merge's middle: up to two symbols from either side."""

    @classmethod
    def of(cls, merges: Ints, joints: Ints | None) -> "Merges":
        """Rows of left, right, rank and result; and of four symbols, or None if any may join."""
        size, keys = max(4, 1 << int(len(merges) * 1.02).bit_length()), merges[:, :2].astype(Word)
        mixed = (keys[:, 0] << Word(ID_BITS) | keys[:, 1]) * MIXER
        while True:
            table = np.full(size, ~Word(0)), np.zeros(size // 4, np.uint16), np.zeros(size, "u4")
            groups = (mixed >> _HASH_SHIFT).astype(np.int64) % (size // 4)
            largest_first = np.lexsort([groups, -np.bincount(groups)[groups]])
            if _fill(*table, merges[largest_first], groups[largest_first]):
                break
            size *= 2
        bits = np.full(2 * size, 0xFF if joints is None else 0, np.uint8)
        if joints is not None:
            _fill_joints(bits, joints)
        return cls(*table, bits)

    def apply(self, symbols: Ids) -> None:
        """A pair's left symbol becomes the result, and its right one ABSORBED."""
        edges = np.empty(len(symbols), np.int64)
        edges = edges[: _find_stretches(symbols, self.joints, edges)]
        _merge_short(
            symbols, edges, self.pairs, self.seeds, self.results, np.empty(_FIELDS_END, np.uint32)
        )
        if (room := int(np.diff(edges).max(initial=0)) + 1) > _SHORT + 1:
            links, tree = np.empty((2, room), np.int64), np.empty(4 * room, np.int64)
            _merge_long(
                symbols, edges, self.pairs, self.seeds, self.results, links[0], links[1], tree
            )


@helper
def _key(left: int, right: int) -> Word:
    return Word(left) << Word(ID_BITS) | Word(right)


@helper
def _slot(seeds: Seeds, key: Word) -> Word:
    mixed, mask = key * MIXER, Word(len(seeds) - 1)
    seeded = (mixed ^ Word(seeds[mixed >> _HASH_SHIFT & mask])) * MIXER
    return Word(seeded >> _HASH_SHIFT & (mask << Word(2) | Word(3)))


@helper
def _find(pairs: Pairs, seeds: Seeds, left: int, right: int) -> tuple[int, Word]:
    """Its rank or NO_RANK, and its slot."""
    slot = _slot(seeds, _key(left, right))
    rank = pairs[slot] ^ _key(left, right) << _VALUE_BITS
    rank |= -(rank >> _VALUE_BITS) >> Word(40)  # LLVM would make a branch of `min`
    return int(np.int64(rank)) & NO_RANK, slot


@kernel
def _fill(pairs: Pairs, seeds: Seeds, results: Ids, merges: Ints, groups: Ints) -> bool:
    first = row = 0
    while row < len(merges):
        first = first if groups[row] == groups[first] else row
        key = _key(merges[row, 0], merges[row, 1])
        slot = _slot(seeds, key)
        if not ~pairs[slot]:
            pairs[slot], results[slot] = key << _VALUE_BITS | Word(merges[row, 2]), merges[row, 3]
            row += 1
            continue
        while row > first:  # take the group out again, and try its next seed
            row -= 1
            pairs[_slot(seeds, _key(merges[row, 0], merges[row, 1]))] = ~Word(0)
        seeds[groups[row]] += 1
        if not seeds[groups[row]]:
            return False
    return True


@helper
def _joint(joints: Text, far_left: int, left: int, right: int, far_right: int) -> tuple[Word, int]:
    mixed = (_key(far_left, left) * MIXER >> Word(8) ^ _key(right, far_right)) * MIXER
    return mixed >> Word(40) & Word(len(joints) - 1), 1 << int(np.int64(mixed >> Word(37)) & 7)


@kernel
def _fill_joints(joints: Text, symbols: Ints) -> None:
    for far_left, left, right, far_right in symbols:
        byte, bit = _joint(joints, far_left, left, right, far_right)
        joints[byte] |= bit


@helper
def _may_join(joints: Text, symbols: Ids, at: int) -> bool:
    """Whether a merge might cross the place before this symbol."""
    found = 0
    for far_left in int(np.int64(symbols[at - 2])), BOUNDARY:
        for far_right in int(np.int64(symbols[at + 1])), BOUNDARY:
            byte, bit = _joint(joints, far_left, symbols[at - 1], symbols[at], far_right)
            found |= joints[byte] & bit
    return found != 0


@kernel
def _find_stretches(symbols: Ids, joints: Text, edges: Ints) -> int:
    start = edges[0] = 2
    count, last = 1, len(symbols) - 2
    while start < last:
        end = min(start + _SHORT, last)
        while start < end < last and _may_join(joints, symbols, end):
            end -= 1
        if end == start:
            end += _SHORT + 1
            while end < last and symbols[end] != BOUNDARY and _may_join(joints, symbols, end):
                end += 1
        start = edges[count] = end
        count += 1
    return count


@kernel
def _merge_short(
    symbols: Ids, edges: Ints, pairs: Pairs, seeds: Seeds, results: Ids, lanes: Ids
) -> None:
    """A stretch has a lane for each symbol. All their fields are in one array: it is quicker."""
    for first in range(0, len(edges) - 1, _SIDE_BY_SIDE):
        count, own_edges = 0, edges[first : first + _SIDE_BY_SIDE + 1]
        lanes[_RANKS : _RANKS + _ALL_LANES] = _DONE
        for stretch in range(len(own_edges) - 1):
            own = symbols[own_edges[stretch] : own_edges[stretch + 1]]
            if len(own) <= _SHORT:
                _lay_out(own, lanes, stretch * _LANES, pairs, seeds)
                lanes[_BUSY + count] = stretch * _LANES
                count += 1
        while count:
            count = _merge_once(lanes, count, pairs, seeds, results)
        for stretch in range(len(own_edges) - 1):
            own = symbols[own_edges[stretch] : own_edges[stretch + 1]]
            for at in range(len(own) if len(own) <= _SHORT else 0):
                own[at] = lanes[Word(_SYMBOLS + stretch * _LANES + 1 + at)]


@helper
def _lay_out(symbols: Ids, lanes: Ids, first: int, pairs: Pairs, seeds: Seeds) -> None:
    for at in range(len(symbols)):
        lanes[Word(_SYMBOLS + first + 1 + at)] = symbols[at]
    lanes[_SYMBOLS + first] = lanes[_SYMBOLS + first + 1 + len(symbols)] = BOUNDARY
    for at in range(first, first + _LANES):
        lanes[Word(_LEFTS + at)], lanes[Word(_RIGHTS + at)] = at - 1, at + 1
    for at in range(first + 1, first + len(symbols)):
        _rank(pairs, seeds, lanes, at, at + 1)


@helper
def _merge_once(lanes: Ids, busy: int, pairs: Pairs, seeds: Seeds, results: Ids) -> int:
    """In each busy stretch. Returns how many had a merge left."""
    count = 0
    for turn in range(busy):
        first = lanes[_BUSY + turn] & -_LANES
        best = lowest_of_64(lanes, _RANKS + first)
        lanes[Word(_BUSY + count)] = first | best & _LANES - 1
        count += best < _DONE
    for at in lanes[_BUSY : _BUSY + count]:
        absorbed = lanes[_RIGHTS + at]
        right = lanes[_RIGHTS + at] = lanes[_RIGHTS + absorbed]
        lanes[_SYMBOLS + at], lanes[_LEFTS + right] = results[lanes[_SLOTS + at]], at
        lanes[_SYMBOLS + absorbed], lanes[_RANKS + absorbed] = ABSORBED, _DONE
    for at in lanes[_BUSY : _BUSY + count]:
        _rank(pairs, seeds, lanes, at, lanes[_RIGHTS + at])
        _rank(pairs, seeds, lanes, lanes[_LEFTS + at], at)
    return count


@helper
def _rank(pairs: Pairs, seeds: Seeds, lanes: Ids, left: int, right: int) -> None:
    rank, slot = _find(pairs, seeds, lanes[Word(_SYMBOLS + left)], lanes[Word(_SYMBOLS + right)])
    lanes[Word(_RANKS + left)] = rank << _LANE_BITS | left & _LANES - 1
    lanes[Word(_SLOTS + left)] = slot


@kernel
def _merge_long(
    all_symbols: Ids,
    edges: Ints,
    pairs: Pairs,
    seeds: Seeds,
    results: Ids,
    lefts: Ints,
    rights: Ints,
    tree: Ints,
) -> None:
    """Symbols form a linked list. A tournament tree holds the lowest (rank, place) of any pair."""
    for stretch in range(len(edges) - 1):
        symbols = all_symbols[edges[stretch] : edges[stretch + 1]]
        if len(symbols) <= _SHORT:
            continue
        leaves = 1 << 64 - leading_zeros(Word(len(symbols) - 1))
        tree[leaves : 2 * leaves] = _NO_MERGE
        for at in range(len(symbols)):
            lefts[at], rights[at] = at - 1, at + 1
            tree[leaves + at] = _priority(pairs, seeds, symbols, at, at + 1)
        for node in range(leaves - 1, 0, -1):
            tree[node] = min(tree[2 * node], tree[2 * node + 1])
        while tree[1] < _NO_MERGE:
            at = tree[1] & (1 << _PLACE_BITS) - 1
            left, absorbed = lefts[at], rights[at]
            right = rights[at] = rights[absorbed]
            symbols[at] = results[_find(pairs, seeds, symbols[at], symbols[absorbed])[1]]
            symbols[absorbed], lefts[right] = ABSORBED, at
            _update(tree, leaves + absorbed, _NO_MERGE)
            _update(tree, leaves + at, _priority(pairs, seeds, symbols, at, right))
            if left >= 0:
                _update(tree, leaves + left, _priority(pairs, seeds, symbols, left, at))


@helper
def _priority(pairs: Pairs, seeds: Seeds, symbols: Ids, left: int, right: int) -> int:
    if right == len(symbols):
        return _NO_MERGE
    return _find(pairs, seeds, symbols[left], symbols[right])[0] << _PLACE_BITS | left


@helper
def _update(tree: Ints, leaf: int, priority: int) -> None:
    node, one = Word(leaf), Word(1)
    while node > one:
        tree[node] = priority
        priority = min(priority, tree[node ^ one])
        node >>= one
    tree[1] = priority
