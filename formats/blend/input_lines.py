"""From lines of an input file to the documents that came from them."""

import os
import unicodedata
from collections.abc import Iterable
from itertools import takewhile
from operator import eq
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from dprep.formats import storage
from dprep.formats.blend.ranges import Ranges, merged, ranges_where, within
from dprep.formats.errors import InputError, list_choices
from dprep.formats.manifest import Output
from dprep.formats.storage.inputs import identify
from dprep.formats.tokens.collection import Provenance
from dprep.formats.tokens.origins import LINE_BITS

_LINES = 1 << LINE_BITS


class LineRange(NamedTuple):
    file: str
    start: int
    end: int
    """The line after the last."""


def _path_parts(path: str) -> tuple[str, ...]:
    """macOS stores an accent apart from its letter, and keyboards do not."""
    return PurePath(unicodedata.normalize("NFC", path)).parts or ("",)


def _common_suffix(path: str, other: str) -> int:
    return sum(takewhile(bool, map(eq, reversed(_path_parts(path)), reversed(_path_parts(other)))))


class InputLines:
    """The input files behind some shards, each given as its prefix and its provenance."""

    def __init__(self, shards: Iterable[tuple[str, Provenance | None]]) -> None:
        self._jobs: dict[Output, tuple[Provenance, list[str]]] = {}
        for prefix, job in dict(shards).items():
            if job and job.shards[prefix].origins:
                self._jobs.setdefault(job.output, (job, []))[1].append(prefix)
        self._paths = {file.path for job, _ in self._jobs.values() for file in job.origin_files}
        self._by_name: dict[str, list[str]] = {}
        for path in sorted(self._paths):
            self._by_name.setdefault(_path_parts(path)[-1], []).append(path)

    def file(self, typed: str, folder: str) -> str:
        """The input at that path from `folder`, or else the only one whose path ends so.

        The file need not exist any more, and the tree may have moved since it was tokenized.
        """
        exact = os.path.normpath(os.path.join(folder, os.path.expanduser(typed)))
        if (whole := typed if typed in self._paths else exact) in self._paths:
            return whole
        tail = tuple(part for part in _path_parts(typed) if part != "..") or ("",)
        named = self._by_name.get(tail[-1], [])
        found = [path for path in named if _path_parts(path)[-len(tail) :] == tail]
        if len(found) != 1:
            found = self._moved_to(exact, found or named) or found
        if len(found) > 1:
            raise InputError(
                f"{typed} could be {' or '.join(found[:5])}", "Give more of its path, as shown."
            )
        if not found:
            known = " or ".join(named[:5]) or list_choices(os.path.basename(typed), self._by_name)
            raise InputError(
                f"no document is known to come from {typed}", f"The input files are: {known}"
            )
        return found[0]

    def _moved_to(self, place: str, named: list[str]) -> list[str]:
        """Which of the inputs now lies at `place`. Of copies, those whose paths end most alike."""
        if not named or storage.file_size(place) is None:
            return []
        now = identify(place)
        recorded = [file for job, _ in self._jobs.values() for file in job.inputs]
        same = {f.path for f in recorded if f.content == now.content}
        # Converted shards keep only their inputs' paths, so there the folder's name must agree.
        unrecorded = set(named) - {file.path for file in recorded}
        same |= {p for p in unrecorded if _common_suffix(p, place) > 1 and not os.path.exists(p)}
        ends = {path: _common_suffix(path, place) for path in named if path in same}
        longest = max(ends.values(), default=0)
        return [path for path, end in ends.items() if end == longest]

    def documents(self, wanted: list[LineRange]) -> tuple[dict[str, Ranges], list[bool]]:
        """The documents that start in these lines, by shard, and whether each entry has any."""
        found: dict[str, Ranges] = {}
        matched = np.zeros(len(wanted), bool)
        for job, prefixes in self._jobs.values():
            numbers: dict[str, list[int]] = {}
            for number, file in enumerate(job.origin_files):
                numbers.setdefault(file.path, []).append(number)
            rows = [
                (entry, number * _LINES + min(start, _LINES), number * _LINES + min(end, _LINES))
                for entry, (file, start, end) in enumerate(wanted)
                for number in numbers.get(file, ())
            ]
            files = {start >> LINE_BITS for _, start, _ in rows}
            entries, starts, ends = np.array(rows, np.int64).reshape(-1, 3).T
            edges = np.array(merged(row[1:] for row in rows))
            for prefix in prefixes if rows else ():
                stretches, first, ranges = job.shards[prefix].stretches, 0, []
                if stretches and files.isdisjoint(stretch.input for stretch in stretches):
                    continue
                for places in job.places(prefix):
                    if (hits := within(places, edges)).any():
                        ranges += ranges_where(hits, first)
                        met = np.sort(places[hits])
                        matched[entries[met.searchsorted(starts) < met.searchsorted(ends)]] = True
                    first += len(places)
                found |= {prefix: merged(ranges)} if ranges else {}
        return found, matched.tolist()
