"""A run's length and its phases: as a config states them, and worked out in samples."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from dprep.formats.blend.steps import Steps
from dprep.formats.config.values import Section, Value

LENGTHS = "steps", "samples", "tokens", "epochs"
MAX_PHASES = 10_000

_ENDS = "until_step", "until_tokens"
_LONGEST = 2**62

Weights = dict[str, Fraction]
"""The shares above 0, out of 1."""


class Length(NamedTuple):
    """From the start of the run. Tokens are rounded up to whole steps, and samples are not."""

    unit: str
    amount: int | Fraction
    of_run: bool = False
    """Whether the amount is a share of the whole run's."""

    def __str__(self) -> str:
        return f"{self.amount} {'of the ' * self.of_run}{self.unit}"


@dataclass(frozen=True)
class PhaseConfig:
    place: Value
    until: Length | None
    global_batch_size: int | None
    weights: Weights | None
    """None where the sources' own hold."""


class Phase(NamedTuple):
    end: int
    """The samples from the start of the run to its end."""
    weights: Weights


@dataclass(frozen=True)
class Timeline:
    samples: int
    steps: Steps
    ends: list[int]
    """The last step of each phase."""


def read_length(section: Section, keys: Collection[str]) -> Length | None:
    if (key := section.one_of(keys)) is None:
        return None
    return Length(key, section[key].positive_number() if key == "epochs" else section[key].count())


def read_phases(value: Value, sources: Collection[str]) -> list[PhaseConfig]:
    if not 1 <= len(items := value.items()) <= MAX_PHASES:
        raise value.error(f"expected 1 to {MAX_PHASES:,} phases, found {len(items):,}")
    phases = []
    for item in items:
        section, until = item.mapping((*_ENDS, "global_batch_size", "weights")), None
        if (key := section.one_of(_ENDS)) or item is not items[-1]:
            end, unit = section[key or _ENDS[0]], "tokens" if key == _ENDS[1] else "steps"
            of_run = "%" in end.text()
            until = Length(unit, end.positive_number() if of_run else end.count(), of_run)
        weights = section.get("weights", lambda value: _weights(value, sources))
        phases.append(
            PhaseConfig(item, until, section.get("global_batch_size", Value.count), weights)
        )
    return phases


def _weights(value: Value, sources: Collection[str]) -> Weights:
    entries = value.mapping(sources).entries
    return {name: share for name, share in read_weights(value, entries).items() if share}


def read_weights(place: Value, weights: Mapping[str, Value]) -> dict[str, Fraction]:
    """As shares out of 1."""
    numbers = place.shares(weights.values())
    if not (total := sum(numbers)):
        raise place.error("every weight is 0")
    return {name: number / total for name, number in zip(weights, numbers, strict=True)}


@dataclass(frozen=True)
class RunShape:
    """All that decides where the steps and phases fall."""

    length: Length
    phases: list[PhaseConfig]
    global_batch_size: int
    sequence_length: int
    past: Steps
    """Those of the continued blend, which hold up to `after_step`."""
    after_step: int

    def last_step(self) -> int:
        return self._given(self._other_total()).ends[-1]

    def timeline(self) -> Timeline:
        timeline = self._given(total := self._other_total())
        before, steps = 0, timeline.ends[-1]
        for phase, end in zip(self.phases, self._ends(total, as_stated=True), strict=False):
            if end <= before:
                raise phase.place.error(f"until_step must rise, and {end:,} follows {before:,}")
            if (end != steps) if (last := phase is self.phases[-1]) else (end >= steps):
                raise phase.place.error(
                    f"{'the last phase' if last else 'a phase before the last'} ends at step "
                    f"{end:,}, and the run at step {steps:,}",
                    "End each phase within the run, and leave out the last one's until_step.",
                )
            before = end
        return timeline

    def _other_total(self) -> int:
        """The run's samples if its length is in steps, and otherwise its steps.

        A percentage needs it, and under a ramp it depends in turn on where the phases end.
        """

        def suffices(total: int) -> bool:
            timeline = self._given(total)
            steps = timeline.steps.count(timeline.samples)
            return (timeline.samples if self.length.unit == "steps" else steps) <= total

        wanted = any(phase.until and phase.until.of_run for phase in self.phases)
        return bisect_left(range(_LONGEST), True, key=suffices) if wanted else 0

    @property
    def _sizes(self) -> list[int]:
        default = self.global_batch_size
        return [phase.global_batch_size or default for phase in self.phases] or [default]

    def _given(self, total: int) -> Timeline:
        ends, step = list(self._ends(total)), self.after_step
        sizes = [(first, size) for first, size in self.past.sizes if first <= step]
        for end, size in zip(ends, self._sizes, strict=True):
            if end > step:
                sizes.append((step + 1, size))
                step = end
        steps, (unit, amount, _) = Steps(sizes), self.length
        if unit != "steps":  # a phase may have run past the end
            ends[-1] = steps.count(self._samples_in(unit, amount))
        samples = int(amount) if unit == "samples" else steps.consumed_by(ends[-1])
        return Timeline(samples, steps, ends)

    def _ends(self, total: int, *, as_stated: bool = False) -> Iterator[int]:
        """The last phase ends with the run, unless it is taken `as_stated`."""
        whole = self._samples_in(self.length.unit, self.length.amount)
        steps, samples = (whole, total) if self.length.unit == "steps" else (total, whole)
        untils = [phase.until or self.length for phase in self.phases] or [self.length]
        untils[-1] = untils[-1] if as_stated and untils[-1][1:] != (1, True) else self.length
        step, consumed = self.after_step, (past := self.past.consumed_by(self.after_step))
        for (unit, amount, of_run), size in zip(untils, self._sizes, strict=True):
            if of_run:
                amount *= steps if unit == "steps" else samples * self.sequence_length
            end = self._samples_in(unit, amount)
            if unit != "steps":
                ahead = max(0, -((consumed - end) // size))
                end = self.past.count(end) if end <= past else step + ahead
            yield end
            step, consumed = max(step, end), consumed + max(0, end - step) * size

    def _samples_in(self, unit: str, amount: int | Fraction) -> int:
        """Steps stay steps."""
        return math.ceil(Fraction(amount, self.sequence_length if unit == "tokens" else 1))
