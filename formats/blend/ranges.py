"""Sets of steps, lines or documents, as sorted half-open ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import numpy as np
import numpy.typing as npt

Ranges = list[tuple[int, int]]


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    found: Ranges = []
    for start, end in sorted(ranges):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        elif start < end:
            found.append((start, end))
    return found


def without(span: tuple[int, int], ranges: Ranges) -> Ranges:
    edges = [span[0], *(min(max(at, span[0]), span[1]) for pair in ranges for at in pair), span[1]]
    return merged(zip(edges[::2], edges[1::2], strict=True))


def intersect(spans: Iterable[tuple[int, int]], ranges: Ranges) -> Ranges:
    found = []
    for start, end in spans:
        first = bisect_right(ranges, start, key=itemgetter(1))
        last = bisect_left(ranges, end, key=itemgetter(0))
        found += [(max(a, start), min(b, end)) for a, b in ranges[first:last]]
    return merged(found)


def subtract(spans: Iterable[tuple[int, int]], ranges: Ranges) -> Ranges:
    return intersect(spans, without((0, 2**62), ranges))


def count(ranges: Ranges) -> int:
    return sum(end - start for start, end in ranges)


def within(numbers: npt.NDArray[Any], ranges: npt.ArrayLike) -> npt.NDArray[np.bool_]:
    edges = np.asarray(ranges, np.int64).reshape(-1)
    inside: npt.NDArray[np.bool_] = np.searchsorted(edges, numbers, "right") % 2 == 1
    return inside


def ranges_where(flags: npt.NDArray[np.bool_], first: int = 0) -> Ranges:
    """Where the flags are set, counted from `first`."""
    edges = (first + np.flatnonzero(np.diff(flags, prepend=False, append=False))).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def format_ranges(ranges: Ranges) -> str:
    """As a user writes them: `3, 7-9`."""
    return ", ".join(str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in ranges)
