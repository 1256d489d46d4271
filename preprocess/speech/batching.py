"""One epoch's cuts, packed into batches and dealt to the ranks. Only arithmetic."""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dprep.formats.speech.catalog import SetSettings
from dprep.preprocess.speech.lengths import Floats, Ints, costs

_SORTED_TOGETHER = 2
"""This many batches' worth of a bucket are sorted before packing. More would pad less, but
would bring the same cuts together epoch after epoch."""
_MOST_UNEVEN = 2
"""A rank may draw this many times another's cuts, to keep the repeats of each to one rank."""


class Epoch(NamedTuple):
    cuts: Ints
    sizes: Ints
    """Of the batches: step after step, and within a step rank after rank."""
    splits: int
    deferred: Ints


class _PackedCuts(NamedTuple):
    arrivals: Ints
    """Positions among the epoch's cuts, batch after batch."""
    sizes: Ints
    splits: int

    def epoch(self, cuts: Ints, order: Ints) -> Epoch:
        starts, sizes = (np.cumsum(self.sizes) - self.sizes)[order], self.sizes[order]
        places = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
        places += np.arange(len(places))
        deferred = np.delete(cuts, self.arrivals)
        return Epoch(cuts[self.arrivals[places]], sizes, self.splits, deferred)


def bucket_edges(durations: Floats, weights: Floats, buckets: int) -> list[float]:
    """Edges, in whole milliseconds, that give every bucket the same weighted duration."""
    order = np.argsort(durations, kind="stable")
    totals = np.cumsum((durations * weights)[order])
    at = np.searchsorted(totals, totals[-1] * np.arange(1, buckets) / buckets)
    edges: list[float] = np.unique(np.ceil(np.round(durations[order[at]] * 1e3, 6)) / 1e3).tolist()
    return edges


@dataclass(frozen=True)
class Batcher:
    lengths: Floats
    settings: SetSettings
    edges: list[float]
    world_size: int
    training: bool
    """Training needs a batch for every rank at every step. Evaluation needs every cut."""
    buckets: Ints | None = None
    """Each cut's, if its length alone does not decide it."""

    def epoch(
        self, cuts: Ints, sat_out: Ints, random: np.random.RandomState, *, whole: bool = False
    ) -> Epoch:
        """`sat_out` were deferred by the epoch before, and so are the last to be deferred again.

        With `whole`, the ranks share a repeated cut rather than defer one.
        """
        if self.training and len(cuts) < self.world_size:
            return Epoch(cuts[:0], cuts[:0], 0, cuts)
        if self.world_size > 1 and np.bincount(cuts).max() > 1:
            ranks = _assign_ranks(cuts, self.lengths, self.world_size, random)
            epoch = self._rank_by_rank(cuts, ranks, sat_out, random)
            if epoch and not (whole and len(epoch.deferred)):
                return epoch
        return self._all_together(cuts, sat_out, random)

    def _all_together(self, cuts: Ints, sat_out: Ints, random: np.random.RandomState) -> Epoch:
        """Neighbouring batches take about as long, so they make a step."""
        arrivals, sizes = self._pack(cuts)
        count = len(sizes) + -len(sizes) % self.world_size
        if self.settings.drop_last:
            count = len(sizes) - len(sizes) % self.world_size
        elif count > len(cuts):
            count = count - self.world_size if self.training else len(sizes)
        batches = _fit_to_count(count, cuts, arrivals, sizes, sat_out)
        whole = count - count % self.world_size
        steps = self._in_order(np.arange(whole).reshape(-1, self.world_size), batches, random)
        if self.settings.shuffle:
            steps = np.take_along_axis(steps, random.rand(*steps.shape).argsort(1), 1)
        return batches.epoch(cuts, np.concatenate([steps.ravel(), np.arange(whole, count)]))

    def _rank_by_rank(
        self, cuts: Ints, ranks: Ints, sat_out: Ints, random: np.random.RandomState
    ) -> Epoch | None:
        """Each rank packs its own cuts. None if so few repeat so often that it would be uneven."""
        loads = np.bincount(ranks, minlength=self.world_size)
        if loads.max() > _MOST_UNEVEN * loads.min():
            return None
        packed = []
        for own in np.split(np.argsort(ranks, kind="stable"), np.cumsum(loads)[:-1]):
            arrivals, sizes = self._pack(cuts[own])
            packed.append((own[arrivals], sizes))
        count = min(max(len(sizes) for _, sizes in packed), int(loads.min()))
        if self.settings.drop_last and not (count := min(len(sizes) for _, sizes in packed)):
            return None
        each = [_fit_to_count(count, cuts, *own, sat_out) for own in packed]
        batches = _PackedCuts(
            np.concatenate([own.arrivals for own in each]),
            np.concatenate([own.sizes for own in each]),
            sum(own.splits for own in each),
        )
        if len(cuts) - len(batches.arrivals) >= self.world_size and not self.settings.drop_last:
            return None
        steps = np.arange(len(batches.sizes)).reshape(self.world_size, -1)
        if self.settings.shuffle:  # so that the buckets' half-empty last batches share steps
            steps = np.take_along_axis(
                steps, self._fullness(cuts, batches)[steps].argsort(kind="stable"), 1
            )
        return batches.epoch(cuts, self._in_order(steps.T, batches, random).ravel())

    def _fullness(self, cuts: Ints, batches: _PackedCuts) -> Floats:
        """In eighths of the fullest: coarse, so that full batches keep to their buckets."""
        starts = np.cumsum(batches.sizes) - batches.sizes
        longest = np.maximum.reduceat(self.lengths[cuts[batches.arrivals]], starts)
        cost = costs(longest, self.settings) * batches.sizes
        eighths: Floats = np.ceil(8 * cost / cost.max())
        return eighths

    def _pack(self, cuts: Ints) -> tuple[Ints, Ints]:
        """Places in `cuts`, bucket after bucket, and the sizes of the batches they make."""
        lengths = self.lengths[cuts]
        found = np.searchsorted(self.edges, lengths) if self.buckets is None else self.buckets[cuts]
        arrivals = np.argsort(buckets := found.astype(np.int16), kind="stable")
        sizes: list[int] = []
        cap, by_bucket = self.settings.batch_length or math.inf, self.settings.bucket_batch_size
        for bucket, places in enumerate(np.split(arrivals, np.cumsum(np.bincount(buckets))[:-1])):
            if not len(places):
                continue
            most = by_bucket[bucket] if by_bucket else self.settings.batch_size or len(places) + 1
            cost = costs(lengths[places], self.settings)
            if self.edges and self.settings.shuffle:
                usual = int(min(most, len(places), cap / cost.max()))
                order = _sort_windows(cost, _SORTED_TOGETHER * max(1, usual))
                places[:], cost = places[order], cost[order]
            sizes += _fill(cost, most, cap)
            if self.settings.drop_last and _has_room(cost[-sizes[-1] :], most, cap):
                places[-sizes.pop() :] = -1
        return arrivals[arrivals >= 0], np.array(sizes, np.int64)

    def _in_order(self, steps: Ints, batches: _PackedCuts, random: np.random.RandomState) -> Ints:
        if self.settings.shuffle:
            return steps[random.permutation(len(steps))]
        return steps[np.argsort(_first_arrivals(batches.arrivals, batches.sizes)[steps].min(1))]


def shared_cuts(cuts: Ints, sizes: Ints, world_size: int) -> int:
    """How many of an epoch's cuts go to more than one rank."""
    if np.bincount(cuts).max(initial=1) == 1:
        return 0
    ranks = np.repeat(np.arange(len(sizes)) % world_size, sizes)
    last_rank = np.empty(int(cuts.max()) + 1, np.int64)
    last_rank[cuts] = ranks
    return len(np.unique(cuts[last_rank[cuts] != ranks]))


def _assign_ranks(
    cuts: Ints, durations: Floats, world_size: int, random: np.random.RandomState
) -> Ints:
    """A rank for each draw, the same for all of a cut's. The ranks get similar loads."""
    repeats = np.bincount(cuts)
    drawn = np.flatnonzero(repeats)
    drawn = drawn[np.lexsort((durations[drawn], -repeats[drawn]))]
    rounds = np.arange(len(drawn)) // world_size + random.rand(len(drawn))
    drawn = drawn[np.lexsort((rounds, -repeats[drawn]))]
    # Each goes to the rank with the fewest draws. An entry is its draws * world_size + rank.
    heap = list(range(world_size))
    taken = (heapq.heapreplace(heap, heap[0] + n * world_size) for n in repeats[drawn].data)
    owners = np.empty_like(repeats)
    owners[drawn] = np.fromiter(taken, np.int64, len(drawn)) % world_size
    return owners[cuts]


def _fit_to_count(
    count: int, cuts: Ints, arrivals: Ints, sizes: Ints, sat_out: Ints
) -> _PackedCuts:
    """Split batches, or defer the smallest, until there are `count`."""
    if (more := count - len(sizes)) >= 0:
        return _PackedCuts(arrivals, _split(sizes, more), more)
    firsts = _first_arrivals(arrivals, sizes)
    kept = np.ones(len(sizes), np.bool_)
    kept[np.lexsort((-firsts, np.isin(cuts[firsts], sat_out), sizes))[:-more]] = False
    return _PackedCuts(arrivals[np.repeat(kept, sizes)], sizes[kept], 0)


def _first_arrivals(arrivals: Ints, sizes: Ints) -> Ints:
    return np.minimum.reduceat(arrivals, np.cumsum(sizes) - sizes)


def _sort_windows(cost: Floats, width: int) -> Ints:
    """Up and down in turn, so that a batch across two windows holds similar lengths too."""
    windows = np.arange(len(cost)) // width
    return np.lexsort((np.where(windows % 2, -cost, cost), windows))


def _fill(cost: Floats, most: int, cap: float) -> list[int]:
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


def _has_room(cost: Floats, most: int, cap: float) -> bool:
    """Whether a batch could take another cut as long as its longest."""
    return bool(len(cost) < most and (len(cost) + 1) * cost.max() <= cap)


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
