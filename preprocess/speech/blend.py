"""Which cuts each epoch draws, in what order."""

from collections import Counter
from fractions import Fraction

import numpy as np

from dprep.formats.speech.catalog import SetSettings, SpeechSource
from dprep.preprocess.indexing.interleave import apportion, interleave
from dprep.preprocess.speech.lengths import Ints


def weights_of(sources: list[SpeechSource], sizes: list[int]) -> list[Fraction]:
    pools: Counter[int] = Counter()
    for source, size in zip(sources, sizes, strict=True):
        pools[source.pool] += size
    return [
        Fraction(source.weight) * (Fraction(size, pools[source.pool]) if pools[source.pool] else 1)
        for source, size in zip(sources, sizes, strict=True)
    ]


class Blend:
    """Every epoch is as long as its sources together, and takes each one's share of that.

    A source is read pass after pass across the epochs, so none of its cuts comes again before
    all the others have come.
    """

    def __init__(self, kept: list[Ints], weights: list[Fraction] | None, settings: SetSettings):
        """Without weights, an epoch holds every cut once."""
        self.quotas = [len(cuts) for cuts in kept]
        if weights:
            total = sum(size for size, weight in zip(self.quotas, weights, strict=True) if weight)
            self.quotas = apportion(total, weights)
        self._streams = [
            _SourceCycle(cuts, [settings.seed, 1, number] if settings.shuffle else None)
            for number, cuts in enumerate(kept)
        ]
        self._places: Ints | None = None
        if np.count_nonzero(self.quotas) > 1 and (weights or settings.shuffle):
            self._places = _interleaved(self.quotas)

    def next_epoch(self) -> Ints:
        drawn = np.concatenate(list(map(_SourceCycle.take, self._streams, self.quotas)))
        return drawn if self._places is None else drawn[self._places]


def _interleaved(quotas: list[int]) -> Ints:
    """An order of the sources' draws, laid end to end, that keeps to their shares throughout."""
    total, firsts = sum(quotas), np.cumsum([0, *quotas])
    blocks = interleave([quota / total for quota in quotas], total, quotas)
    return np.concatenate([firsts[sources] + draws for sources, draws in blocks])


class _SourceCycle:
    def __init__(self, cuts: Ints, seed: list[int] | None) -> None:
        self._cuts, self._rest = cuts, cuts[:0]
        self._random = np.random.RandomState(seed) if seed else None

    def take(self, count: int) -> Ints:
        if (short := count - len(self._rest)) > 0:
            passes = np.tile(self._cuts, (-(-short // len(self._cuts)), 1))
            if self._random:
                for row in passes:
                    self._random.shuffle(row)
                passes[-1] = _undrawn_first(passes[-1], self._rest, short % len(self._cuts))
            self._rest = np.concatenate([self._rest, passes.ravel()])
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken


def _undrawn_first(cuts: Ints, drawn: Ints, count: int) -> Ints:
    """Begin a pass with `count` cuts that the epoch has not drawn from the pass before."""
    later = np.ones(len(cuts), np.bool_)
    later[np.argsort(np.isin(cuts, drawn), kind="stable")[:count]] = False
    return np.concatenate([cuts[~later], cuts[later]])
