"""Long runs in which a few tokens repeat, such as padding, zeroed blocks or a looping scraper.

Tokens are cut into rows of 128, and only the start of each row is tested at first, since any long
run covers a whole row.
"""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from dprep.formats.findings import PLACES_KEPT, Finding, Rule, Violations
from dprep.formats.tokens.store import Counts, Tokens, TokenStore

SHORTEST_RUN = 256
LONGEST_PERIOD = 32

_ROW = SHORTEST_RUN // 2
_PROBE = 3
_RULE = Rule(
    "repeated-runs",
    "document",
    "long repeated runs: {count:,}. The first is in document {position}: {found}",
    "warning",
)


class RunCheck:
    """Each window must begin with the last `SHORTEST_RUN` tokens of the one before."""

    def __init__(self, store: TokenStore) -> None:
        self._store = store
        self._count = 0
        self._kept: list[tuple[range, list[int]]] = []
        self._unfinished = False

    def add(self, window: Tokens, start: int) -> None:
        runs = repeated_runs(window)
        continued, self._unfinished = self._unfinished, len(window) in runs[:, 1]
        if continued and len(runs):
            if self._count == len(self._kept):
                span, ids = self._kept.pop()
                self._kept.append((range(span.start, start + int(runs[0, 1])), ids))
            runs = runs[1:]
        self._count += len(runs)
        for low, high, period in runs[: PLACES_KEPT - len(self._kept)].tolist():
            self._kept.append((range(start + low, start + high), window[low:][:period].tolist()))

    def __iter__(self) -> Iterator[Finding]:
        store = self._store
        breaches = Violations(_RULE, store.data_path)
        for span, ids in self._kept:
            after = bisect_right(range(store.documents), span.start, key=store.tokens_before)
            breaches.add(after - 1, f"{len(span)} tokens from token {span.start} repeat {ids}")
        breaches.count = self._count
        return iter(breaches)


def repeated_runs(tokens: Tokens) -> Counts:
    """The start, end and period of each run, in order."""
    rows = tokens[: len(tokens) // _ROW * _ROW].reshape(-1, _ROW)
    heads = rows[:, : LONGEST_PERIOD + _PROBE].T.copy()
    recurs = heads[1 : 1 + LONGEST_PERIOD] == heads[0]
    for at in range(1, _PROBE):
        recurs &= heads[at + 1 : at + 1 + LONGEST_PERIOD] == heads[at]
    suspects = np.flatnonzero(recurs.any(0))
    tails = rows[suspects, : -LONGEST_PERIOD - 2 : -1].T
    recurs = recurs[:, suspects] & (tails[1:] == tails[0])
    found = [np.empty((0, 3), np.int64)]
    for period in (np.flatnonzero(recurs.any(1)) + 1).tolist():
        if len(tried := np.flatnonzero(recurs[period - 1])):
            whole = rows[suspects[tried]]
            periodic = tried[(whole[:, period:] == whole[:, :-period]).all(1)]
            recurs[:, periodic] = False  # its multiples are periods too
            if len(periodic):
                found.append(_extents(tokens, rows, suspects[periodic], period))
    runs = np.concatenate(found)
    runs = runs[runs[:, 1] - runs[:, 0] >= SHORTEST_RUN]
    return runs[np.argsort(runs[:, 0])]


def _extents(tokens: Tokens, rows: Tokens, numbers: Counts, period: int) -> Counts:
    """Join neighbouring rows that have the same pattern, and extend each run to its true ends."""
    joined = np.diff(numbers) == 1
    joined &= (rows[numbers[1:], :period] == rows[numbers[:-1], -period:]).all(1)
    starts = numbers[np.append(True, ~joined)] * _ROW
    ends = (numbers[np.append(~joined, True)] + 1) * _ROW

    def reach(places: Counts, towards: int) -> Counts:
        same = tokens.take(places, mode="clip") == tokens.take(places + towards, mode="clip")
        same &= (places >= 0) & (places < len(tokens))
        steps: Counts = np.logical_and.accumulate(same, 1).sum(1)
        return steps

    starts -= reach(starts[:, None] - 1 - np.arange(_ROW), period)
    ends += reach(ends[:, None] + np.arange(_ROW), -period)
    return np.column_stack([starts, ends, np.full(len(starts), period)])
