"""The keys of a config that steer a run: `phases`, `continue`, `skip_steps` and `exclude`."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from dprep.formats.blend.ranges import Ranges, merged
from dprep.formats.blend.timeline import PhaseConfig, read_phases
from dprep.formats.config.values import Section, Value
from dprep.formats.errors import excerpt

KEYS = "phases", "continue", "skip_steps", "exclude"
EVERY_LINE = [(1, 2**62)]

_RANGE = re.compile(r"(\d[\d_]{0,17})(?:\s*(?:[-:\u2013]|\.\.)\s*(\d[\d_]{0,17}))?")
_FILE_AND_LINES = re.compile(r"(.+?)(?::\s*(\d[\d_,\s\u2013-]*))?", re.DOTALL)


@dataclass(frozen=True)
class Exclusion:
    """Lines of a file, or else documents of a source."""

    place: Value
    file: str | None
    source: str | None
    numbers: Ranges


@dataclass(frozen=True)
class Steering:
    phases: list[PhaseConfig] = field(default_factory=list)
    origin: Value | None = None
    """Names the blend that this one continues."""
    after_step: int = 0
    skip_steps: Ranges = field(default_factory=list)
    exclude: list[Exclusion] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.phases or self.origin or self.exclude)


def read_steering(top: Section, sources: Collection[str]) -> Steering:
    section = top.get("continue", lambda v: v.mapping(("from", "after_step", *KEYS[2:])))
    after_step = section["after_step"].count(0) if section else 0

    def listed(key: str, items: Callable[[Value], list[Value]]) -> list[Value]:
        places = (place for place in (top, section) if place and key in place.entries)
        return [item for place in places for item in items(place[key])]

    for item in (skipped := listed("skip_steps", _numbers)):
        if not section:
            raise item.error(
                "there is no blend whose steps these are",
                "Name the one that was trained on, and a step before them, as in "
                f"`continue: {{from: cache/<md5>, after_step: {_ranges(item, 1)[0][0] - 1}}}`.",
            )
        if (first := _ranges(item, 1)[0][0]) <= after_step:
            raise item.error(
                f"step {first:,} is in the past, which stays as it was",
                "Continue from an earlier `after_step`. If the old blend skipped it already, "
                "leave it out here.",
            )
    return Steering(
        top.get("phases", lambda value: read_phases(value, sources)) or [],
        section["from"] if section else None,
        after_step,
        merged(steps for item in skipped for steps in _ranges(item, 1)),
        [_exclusion(item, sources) for item in listed("exclude", Value.items)],
    )


def _exclusion(item: Value, sources: Collection[str]) -> Exclusion:
    if not item.is_mapping:
        match = _FILE_AND_LINES.fullmatch(item.text().strip())
        if not match:
            raise item.error("expected FILE:LINE")
        return Exclusion(
            item, match[1], None, _ranges(item, 1, match[2]) if match[2] else EVERY_LINE
        )
    entries = item.mapping().entries
    if len(entries) == 1 and "." in (file := next(iter(entries))):  # `FILE: LINE`, with a space
        return Exclusion(item, file, None, _all_ranges(entries[file], 1))
    if "source" in entries:
        section = item.mapping(("source", "documents"))
        name = section["source"].among(sources, "source")
        return Exclusion(item, None, name, _all_ranges(section["documents"], 0))
    section = item.mapping(("file", "line", "lines"))
    given = section.entries.get("line") or section["lines"]
    if len(section.entries) > 2:
        raise item.error("expected one of line and lines, found both")
    return Exclusion(item, section["file"].text(), None, _all_ranges(given, 1))


def _all_ranges(value: Value, least: int) -> Ranges:
    return [found for item in _numbers(value) for found in _ranges(item, least)]


def _numbers(value: Value) -> list[Value]:
    """A list's items. YAML takes `[12,034]` for two."""
    for item in (items := value.items())[1:]:
        if re.match(r"0\d\d(?!\d)", item.text()) and not items[0].text().startswith("0"):
            raise item.error(
                f"the comma before {excerpt(item.text())} could group digits or separate numbers",
                "Leave out the comma, or the zeros.",
            )
    return items


def _ranges(value: Value, least: int, text: str | None = None) -> Ranges:
    """`7`, `7-9` with both ends included, or several of those between commas."""
    text = text or value.text()
    if re.search(r"\d,\d{3}(?!\d)", text):
        raise value.error(
            f"in {excerpt(text)}, a comma could group digits or separate numbers",
            "Leave it out, or put a space after it.",
        )
    found = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        first, last = (
            (int(n.replace("_", "")) for n in match.groups(match[1])) if match else (-1, -1)
        )
        if not least <= first <= last:
            raise value.error(
                f"expected a number from {least} up, or a range such as 7-9, found {excerpt(part)}"
            )
        found.append((first, last + 1))
    return sorted(found)
