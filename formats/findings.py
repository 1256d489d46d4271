"""What is wrong with a file, or doubtful: the rule, the places, and the values there."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats.errors import DamagedError, DprepError

PLACES_KEPT = 20
"""How many places a finding lists. The rest are only counted."""

_FILES_SHOWN = 5

Severity = Literal["error", "warning"]
Value = int | str | None


class Location(Struct, frozen=True):
    position: int
    """In the finding's unit. Lines and rows of text count from 1, and all else from 0."""
    found: Value = None
    expected: Value = None
    column: int | None = None
    file: str | None = None
    """Set only if the finding spans several files."""


class Finding(Struct, frozen=True, kw_only=True):
    """One rule that one file breaks. `position`, `found` and `expected` are of the first place."""

    rule: str
    file: str
    message: str
    """The whole finding in words, starting with the file."""
    severity: Severity = "error"
    count: int = 1
    unit: str | None = None
    position: int | None = None
    found: Value = None
    expected: Value = None
    places: list[Location] = []

    @classmethod
    def of(cls, rule: str, file: str, problem: str, **facts: Any) -> "Finding":
        return cls(rule=rule, file=file, message=f"{file}: {problem}", **facts)

    @classmethod
    def of_size(cls, file: str, size: int, expected: int, claim: str) -> "Finding":
        problem = f"its size is {size:,} bytes, but {claim}"
        place = {"unit": "byte", "position": max(0, min(size, expected))}
        return cls.of("size", file, problem, found=size, expected=expected, **place)

    @classmethod
    def from_error(cls, error: DprepError, file: str) -> "Sequence[Finding]":
        """The findings that the error carries, or else one that says the file is unreadable."""
        known = error.findings if isinstance(error, DamagedError) else ()
        return known or [cls(rule="unreadable", file=file, message=error.message)]

    def error(self, cure: str = "", others: "Sequence[Finding]" = ()) -> "DamagedError":
        error = DamagedError(self.message, cure)
        error.findings = [self, *others]
        return error


class Rule(NamedTuple):
    name: str
    unit: str
    wording: str
    """A template of {count} and the first place's {position}, {found}, {expected} and {column}."""
    severity: Severity = "error"


class Violations:
    """The places at which a file breaks a rule, in bounded memory. Iterating gives the finding."""

    def __init__(self, rule: Rule, file: str) -> None:
        self.count = 0
        self.places: list[Location] = []
        self._rule, self._file = rule, file

    def check(
        self, broken: npt.NDArray[np.bool_], start: int, found: Any = None, expected: Any = None
    ) -> None:
        """Record where `broken` is true, in a block whose first row is at position `start`.

        `found` and `expected` are scalars, or arrays of the same shape.
        """
        if not (count := int(np.count_nonzero(broken))):
            return
        self.count += count
        if (room := PLACES_KEPT - len(self.places)) <= 0:
            return
        found, expected = (np.broadcast_to(values, broken.shape) for values in (found, expected))
        for flat in np.flatnonzero(broken)[:room]:
            at = np.unravel_index(flat, broken.shape)
            column = int(at[1]) if len(at) > 1 else None
            values = _json_value(found[at]), _json_value(expected[at])
            self.places.append(Location(start + int(at[0]), *values, column))

    def add(self, position: int, found: Value = None, expected: Value = None) -> None:
        self.count += 1
        if len(self.places) < PLACES_KEPT:
            self.places.append(Location(position, found, expected))

    def __iter__(self) -> Iterator[Finding]:
        if not self.places:
            return
        rule, (first, *others) = self._rule, self.places
        facts = {name: getattr(first, name) for name in ("position", "found", "expected")}
        problem = rule.wording.format(count=self.count, column=first.column, **facts)
        if others:
            problem += f". Also at {rule.unit} {', '.join(map(_describe, others))}"
        if self.count > len(self.places):
            problem += f", and {self.count - len(self.places):,} more"
        facts |= {"severity": rule.severity, "unit": rule.unit, "places": self.places}
        yield Finding.of(rule.name, self._file, problem, count=self.count, **facts)


class Verdict(Struct, frozen=True):
    """The result of `--verify`."""

    ok: bool
    checked: list[str]
    findings: list[str]
    """The message of each error."""
    details: list[Finding] = []
    """The errors and then the warnings, each with its file, places and values."""

    @classmethod
    def of(cls, checked: Iterable[str], found: Iterable[Finding]) -> "Verdict":
        unique = {finding.message: finding for finding in found}.values()
        details = sorted(unique, key=lambda finding: finding.severity)
        errors = [finding.message for finding in details if finding.severity == "error"]
        return cls(not errors, list(dict.fromkeys(checked)), errors, details)

    @property
    def warnings(self) -> list[str]:
        """For the report's `warnings`: the first few files' messages for each rule."""
        by_rule: dict[str, list[str]] = {}
        for finding in self.details:
            if finding.severity == "warning":
                by_rule.setdefault(finding.rule, []).append(finding.message)
        for rule, messages in by_rule.items():
            if (more := len(messages) - _FILES_SHOWN) > 1:
                messages[_FILES_SHOWN:] = [f"{rule} in {more:,} more files, which --json lists"]
        return [message for messages in by_rule.values() for message in messages]


def _json_value(value: object) -> Value:
    """JSON has no NaN, so a float becomes a string."""
    if isinstance(value, int | np.integer):
        return int(value)
    return None if value is None else str(value)


def _describe(place: Location) -> str:
    where = place.position if place.column is None else [place.position, place.column]
    if place.found is None:
        return str(where)
    return f"{where} ({place.found}{'' if place.expected is None else f', not {place.expected}'})"
