"""How a run's samples fall into steps, whose size may change along the way."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter


class Steps:
    """Steps count from 1, and samples from 0. The last size goes on for ever."""

    def __init__(self, sizes: Iterable[tuple[int, int]]) -> None:
        """`sizes` has each global batch size after the first step that it holds for, in order."""
        self.sizes: list[tuple[int, int]] = []
        self._starts: list[int] = []
        for step, size in sizes:
            if not self.sizes or size != self.sizes[-1][1]:
                self._starts.append(self.consumed_by(step - 1) if self.sizes else 0)
                self.sizes.append((step, size))

    @classmethod
    def of(cls, size: int) -> "Steps":
        return cls([(1, size)])

    @property
    def ramps(self) -> bool:
        return len(self.sizes) > 1

    def size_of(self, step: int) -> int:
        return self.sizes[self._stage(step)][1]

    def consumed_by(self, step: int) -> int:
        """The samples up to the end of a step."""
        first, size = self.sizes[stage := self._stage(step)]
        return self._starts[stage] + (step + 1 - first) * size

    def step_of(self, sample: int) -> int:
        stage = max(0, bisect_right(self._starts, sample) - 1)
        first, size = self.sizes[stage]
        return first + (sample - self._starts[stage]) // size

    def count(self, samples: int) -> int:
        """The steps that this many samples take, with a last one that is not full."""
        return self.step_of(samples - 1)

    def position(self, samples: int) -> float:
        """The same, with that last step as a fraction."""
        whole = self.step_of(samples) - 1
        return whole + (samples - self.consumed_by(whole)) / self.size_of(whole + 1)

    def _stage(self, step: int) -> int:
        return max(0, bisect_right(self.sizes, step, key=itemgetter(0)) - 1)
