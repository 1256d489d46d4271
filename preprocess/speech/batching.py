"""One epoch's cuts, packed into batches and dealt to the ranks. Only arithmetic."""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats.speech.catalog import Settings

Ints = npt.NDArray[np.int64]
Seconds = npt.NDArray[np.float64]

_SORTED_TOGETHER = 2
"""This many batches' worth of a bucket are sorted before packing. More would pad less, but
would bring the same cuts together epoch after epoch."""


class Epoch(NamedTuple):
    cuts: Ints
    sizes: Ints
    """Of the batches: step after step, and within a step rank after rank."""
    splits: int
    deferred: Ints


def costs(durations: Seconds, settings: Settings) -> Seconds:
    """What each cut counts as against `batch_duration`."""
    if settings.quadratic_duration is None:
        return durations
    return durations + durations**2 / settings.quadratic_duration


def bucket_edges(durations: Seconds, weights: Seconds, buckets: int) -> list[float]:
    """Edges, in whole milliseconds, that give every bucket the same weighted duration."""
    order = np.argsort(durations, kind="stable")
    totals = np.cumsum((durations * weights)[order])
    at = np.searchsorted(totals, totals[-1] * np.arange(1, buckets) / buckets)
    edges: list[float] = np.unique(np.ceil(np.round(durations[order[at]] * 1e3, 6)) / 1e3).tolist()
    return edges


@dataclass(frozen=True)
class Batcher:
    durations: Seconds
    settings: Settings
    edges: list[float]
    world_size: int
    training: bool
    """Training needs a batch for every rank at every step. Evaluation needs every cut."""

    def epoch(self, cuts: Ints, owed: Ints, random: np.random.RandomState) -> Epoch:
        """`owed` were deferred by the epoch before, and so are the last to be deferred again."""
        arrivals, sizes = self._pack(self.durations[cuts])
        spare = len(sizes) % self.world_size
        missing = -len(sizes) % self.world_size
        if splits := missing if len(sizes) + missing <= len(cuts) else 0:
            sizes = _split(sizes, splits)
        starts = np.cumsum(sizes) - sizes
        first_arrivals = np.minimum.reduceat(arrivals, starts)
        cuts = cuts[arrivals]
        batches, deferred = np.arange(len(sizes)), cuts[:0]
        if spare and not splits and self.training:
            # With so few cuts to split, there are sure to be enough batches of one.
            left = np.lexsort((-first_arrivals, np.isin(cuts[starts], owed), sizes))[:spare]
            batches, deferred = np.delete(batches, left), cuts[starts[left]]
        batches = self._order(batches, first_arrivals, random)
        starts, sizes = starts[batches], sizes[batches]
        places = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
        places += np.arange(len(places))
        return Epoch(cuts[places], sizes, splits, deferred)

    def _pack(self, durations: Seconds) -> tuple[Ints, Ints]:
        """Places in `durations`, bucket after bucket, and the sizes of the batches they make."""
        buckets = np.searchsorted(self.edges, durations).astype(np.int16)
        arrivals = np.argsort(buckets, kind="stable")
        sizes: list[int] = []
        cap, by_bucket = self.settings.batch_duration or math.inf, self.settings.bucket_batch_size
        for bucket, places in enumerate(np.split(arrivals, np.cumsum(np.bincount(buckets))[:-1])):
            if not len(places):
                continue
            most = by_bucket[bucket] if by_bucket else self.settings.batch_size or len(places)
            cost = costs(durations[places], self.settings)
            if self.edges and self.settings.shuffle:
                usual = int(min(most, cap / cost.max()))
                order = _sort_windows(cost, _SORTED_TOGETHER * max(1, usual))
                places[:], cost = places[order], cost[order]
            sizes += _fill(cost, most, cap)
        return arrivals, np.array(sizes)

    def _order(self, batches: Ints, first_arrivals: Ints, random: np.random.RandomState) -> Ints:
        """Neighbours take about as long, so they make a step. An incomplete one goes last."""
        whole = len(batches) - len(batches) % self.world_size
        steps = batches[:whole].reshape(-1, self.world_size)
        if self.settings.shuffle:
            steps = steps[random.permutation(len(steps))]
            steps = np.take_along_axis(steps, random.rand(*steps.shape).argsort(1), 1)
        else:
            steps = steps[np.argsort(first_arrivals[steps].min(1))]
        return np.concatenate([steps.ravel(), batches[whole:]])


def _sort_windows(cost: Seconds, width: int) -> Ints:
    """Up and down in turn, so that a batch across two windows holds like lengths too."""
    windows = np.arange(len(cost)) // width
    return np.lexsort((np.where(windows % 2, -cost, cost), windows))


def _fill(cost: Seconds, most: int, cap: float) -> list[int]:
    """Each batch takes the next cuts for as long as its count times its longest fits."""
    sizes, count, longest = [], 0, 0.0
    for length in cost.data:
        if length > longest:
            longest = length
        if count == most or (count + 1) * longest > cap:
            sizes.append(count)
            count, longest = 0, length
        count += 1
    return [*sizes, count]


def _split(sizes: Ints, more: int) -> Ints:
    """Make `more` batches out of the fullest, so that the smallest piece is as large as can be."""
    pieces = np.ones_like(sizes)
    fullest = len(sizes) - 1 - np.argsort(-sizes[::-1], kind="stable")[:more]
    heap = sorted((-sizes[batch] / 2, -batch) for batch in fullest.tolist())
    for _ in range(more):
        pieces[batch := -heap[0][1]] += 1
        heapq.heapreplace(heap, (-sizes[batch] / (pieces[batch] + 1), -batch))
    nth = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
    return np.repeat(sizes // pieces, pieces) + (nth < np.repeat(sizes % pieces, pieces))
