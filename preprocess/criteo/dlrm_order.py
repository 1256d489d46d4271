"""The order that the original trainer's `--data-randomize total` gives its training days.

Each row draws a day, and draws again while that day is full. Then each day is shuffled.
"""

from itertools import accumulate, pairwise

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import kernel
from dprep.formats.criteo.rows import Hashes
from dprep.preprocess.criteo.scratch import spans
from dprep.preprocess.indexing.shuffle import shuffle

Int64s = npt.NDArray[np.int64]

_BLOCK = 1 << 16


def dlrm_order(day_rows: list[int], state: np.random.RandomState) -> Hashes:
    """For each place in all days but the last, the row that goes there."""
    edges, days = [0, *accumulate(day_rows[:-1])], len(day_rows) - 1
    order, free, ends = np.empty(edges[-1], np.uint32), np.array(edges[:-1]), np.array(edges[1:])

    def skip(draws: int) -> None:
        for span in spans(range(draws), _BLOCK):
            state.randint(0, days, len(span))

    for start, stop in pairwise(edges):
        # dlrm makes a whole day's first draws before any of its second ones.
        (firsts := np.random.RandomState()).set_state(state.get_state())
        skip(stop - start)
        for rows in spans(range(start, stop), _BLOCK):
            picks, dealt = firsts.randint(0, days, len(rows)), 0
            while dealt < len(rows):
                before, spare = state.get_state(), state.randint(0, days, _BLOCK)
                dealt, used = _deal(rows.start, dealt, picks, spare, free, ends, order)
                if used < len(spare):
                    state.set_state(before)
                    skip(used)
    skip(day_rows[-1])  # it draws for the last day too, and leaves that in place
    for start, stop in pairwise(edges):
        shuffle(order[start:stop], state)
    return order


@kernel
def _deal(
    first: int, dealt: int, picks: Int64s, spare: Int64s, free: Int64s, ends: Int64s, order: Hashes
) -> tuple[int, int]:
    """Deal until the rows or the spare draws run out, and say how many of each are used."""
    used = 0
    for row in range(dealt, len(picks)):
        while free[picks[row]] == ends[picks[row]]:
            if used == len(spare):
                return row, used
            picks[row] = spare[used]
            used += 1
        order[free[picks[row]]] = first + row
        free[picks[row]] += 1
    return len(picks), used
