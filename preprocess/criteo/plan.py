"""Which files make which day, and which part of them each parsing task reads."""

import os
import re
import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats.corpus.reader import cut
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.source import Piece
from dprep.formats.criteo.catalog import JOB, Day
from dprep.formats.criteo.columns import ClickFile
from dprep.formats.criteo.sniff import sniff
from dprep.formats.errors import InputError
from dprep.formats.manifest import Output
from dprep.formats.storage.inputs import examine, natural_key
from dprep.preprocess.criteo.settings import NUMBERED_DAY
from dprep.preprocess.runner.inputs import find_inputs, input_warnings

PART_BYTES = 1_000_000_000
"""The input of one parsing task, and so the most that an interruption loses."""

_EXTENSIONS = re.compile(r"(?<=.)(\.[A-Za-z][A-Za-z0-9]*)+$")


class DayPart(Struct, frozen=True):
    """What one parse task reads: pieces of one day's files."""

    name: str
    day: int
    pieces: list[tuple[ClickFile, Piece]]

    @property
    def size(self) -> int:
        return sum(piece.size for _, piece in self.pieces)

    @property
    def estimated_rows(self) -> int:
        return sum(
            table.rows * piece.size // table.source.file.size for table, piece in self.pieces
        )


@dataclass(frozen=True)
class InputDay:
    name: str
    tables: list[ClickFile]

    @property
    def labelled(self) -> bool:
        return self.tables[0].labelled

    @property
    def path(self) -> str:
        """Of its first file."""
        return self.tables[0].source.file.path

    @property
    def estimate(self) -> Day:
        return Day(
            self.name, sum(table.rows for table in self.tables), self.labelled, shuffled=False
        )


def find_days(
    inputs: Iterable[str | os.PathLike[str]], output: Output, first_day: int
) -> tuple[list[InputDay], list[str]]:
    """The days in order, and a warning for anything about them that may surprise.

    `day=` folders are numbered from `first_day`.
    """
    found, warnings = find_inputs(inputs, output, JOB)
    data = [file for file in found if not file.is_documentation]
    paths = [file.path for file in data]
    if not paths:
        raise InputError(
            f"there are no click logs, only files like {found[0].path}", "Check the path."
        )
    warnings += input_warnings(data, [file.path for file in found if file.is_documentation])
    if paths == sorted(paths) != (natural := sorted(paths, key=natural_key)):
        # A shell puts day_10 before day_2, which would make day_9 the one that is held out.
        paths = natural
        warnings.append("the inputs were in alphabetical order, and are taken in natural order")
    tables = {table.source.file.path: table for table in examine(data, sniff)}
    days: list[InputDay] = []
    folders = first_day
    for folder, members in groupby(paths, _day_folder):
        if folder:
            days.append(_day(f"day_{folders}", [tables[path] for path in members]))
            folders += 1
        else:
            days += [_day(_EXTENSIONS.sub("", os.path.basename(p)), [tables[p]]) for p in members]
    _check_day_names(days)
    numbered = [day.name for day in days if NUMBERED_DAY.fullmatch(day.name)]
    if numbered != sorted(numbered, key=natural_key):
        warnings.append(f"the days are taken in the order given, so {numbered[-1]} is the last")
    return days, warnings


def plan_parts(days: list[InputDay], whole: Container[int], stem: str) -> list[DayPart]:
    """Split each day into parts of about `PART_BYTES`, except the days numbered in `whole`."""
    groups: list[tuple[int, list[tuple[ClickFile, Piece]]]] = []
    number = 0
    for day_number, day in enumerate(days):
        room, size = 0, sys.maxsize if day_number in whole else PART_BYTES
        for table in day.tables:
            for piece in cut(table.whole(number), ReadOptions(), size, size):
                if piece.size > room:
                    groups.append((day_number, []))
                    room = size
                groups[-1][1].append((table, piece))
                room -= piece.size
            number += 1
    return [DayPart(f"{stem}-{at:05d}", day, pieces) for at, (day, pieces) in enumerate(groups)]


def _day_folder(path: str) -> str | None:
    folder = os.path.dirname(path)
    return folder if os.path.basename(folder).startswith("day=") else None


def _day(name: str, sniffed: list[ClickFile]) -> InputDay:
    tables = []
    for table in sniffed:
        # The name decides the output's, so a renamed input makes another job.
        file = replace(table.source.file, read_as=f"{name} ({table.source})")
        tables.append(replace(table, source=replace(table.source, file=file)))
    if len({table.labelled for table in tables}) > 1:
        unlabelled = next(table for table in tables if not table.labelled)
        raise InputError(
            f"{unlabelled.source.file.path} has no labels, but other files of its day have",
            "Move it out of that folder.",
        )
    return InputDay(name, tables)


def _check_day_names(days: list[InputDay]) -> None:
    named: dict[str, InputDay] = {}
    folders: set[str] = set()
    for day in days:
        if (other := named.setdefault(day.name.casefold(), day)) is not day:
            raise InputError(
                f"{other.path} and {day.path} would both be written as {day.name}_dense.npy",
                "Rename one of them, or leave it out.",
            )
        if folder := _day_folder(day.path):
            if folder in folders:
                raise InputError(
                    f"the files of {folder} are not next to each other among the inputs",
                    "Name the folder instead of its files.",
                )
            folders.add(folder)
