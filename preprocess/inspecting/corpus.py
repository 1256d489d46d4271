"""Describe a raw corpus by its first record, or verify that all its records can be read."""

import csv
import math
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from msgspec.structs import replace

from dprep.formats.base.units import KIB
from dprep.formats.corpus.delimited import split_rows
from dprep.formats.corpus.json_records import decode_json
from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.sniff import sniff
from dprep.formats.corpus.source import CorpusFile, Piece, PieceStream
from dprep.formats.errors import DamagedError, InputError
from dprep.formats.findings import Finding, Rule, Verdict, Violations
from dprep.formats.storage.inputs import identify
from dprep.preprocess.inspecting.inspection import Inspection, UnknownFileError
from dprep.preprocess.inspecting.reports import CorpusReport

_MAX_KEYS, _MAX_DEPTH, _MAX_ITEMS, _MAX_CHARACTERS = 200, 4, 6, 400
_RECORDS_TRIED = 100


def inspect_corpus(path: str, place: str, inspection: Inspection) -> CorpusReport:
    source = sniff(identify(place), ReadOptions())
    if source.problem and source.problem[0].startswith("the file is "):
        raise UnknownFileError.of(place, source.problem[0].removeprefix("the file is "))
    if source.problem:
        raise DamagedError(f"{place}: {source.problem[0]}", source.problem[1])
    piece = Piece(source, 0, 0, source.file.size)
    found: list[Finding] = []
    warnings: list[str] = []
    record, columns = None, None
    with inspection.collect_errors(found, place):
        columns = _columns(piece)
        record, warnings = _first_record(piece, columns)
    leaves = dict(islice(_leaves(record), _MAX_KEYS))
    texts = {key: len(value) for key, value in leaves.items() if isinstance(value, str)}
    usual = isinstance(leaves.get("text", ()), str | None)
    text_key = "text" if usual else max(texts, key=texts.__getitem__, default=None)
    records = None
    if inspection.verify:
        # Only the usual key is sure to be meant as the text of every record.
        options = ReadOptions() if text_key == "text" else _whole_records(columns)
        records, found = _read_all(piece, options, inspection, found)
    return CorpusReport(
        path=path,
        size=source.file.size,
        format=source.format,
        compression=source.compression,
        encoding=source.encoding,
        keys=list(leaves) or list(columns or ()),
        text_key=text_key,
        sample=_shortened(record),
        records=records,
        warnings=[] if inspection.verify else warnings,
        verify=Verdict.of(["records"], found) if inspection.verify else None,
    )


def _whole_records(columns: tuple[str, ...] | None) -> ReadOptions:
    """With any `record_keys`, a JSON record is read as it is, whatever its own keys."""
    return ReadOptions(record_keys=columns or ("text",))


def _columns(piece: Piece) -> tuple[str, ...] | None:
    source, stream = piece.source, PieceStream(piece, 256 * KIB)
    try:
        if source.format in ("parquet", "arrow"):
            from dprep.formats.corpus.columnar import column_names

            return tuple(column_names(stream)[:_MAX_KEYS])
        if source.format not in ("csv", "tsv", "tsv-raw"):
            return None
        head = next(stream.text(), b"").decode("utf-8", "replace").replace("\r", "")
        lines = head.split("\n")[source.dialect.title_lines :]
        header = next(filter(any, split_rows(lines, source.dialect)), [])
    except (InputError, csv.Error) as error:
        raise InputError(f"{source.file.path}: {error}") from error
    names = [name.strip().casefold() for name in header]
    return tuple(n for n in header if n and names.count(n.strip().casefold()) == 1)[:_MAX_KEYS]


def _first_record(piece: Piece, columns: tuple[str, ...] | None) -> tuple[Any, list[str]]:
    """The first good record, and a warning if a bad one came before it."""
    source, problems = piece.source, []
    reader = PieceReader(replace(piece, max_records=_RECORDS_TRIED), _whole_records(columns))
    for line, text, problem in _records(reader, source, decoded=True):
        if problem:
            problems.append(f"{source.file.path}, {source.numbering} {line}: {problem}")
        elif text != "":
            return text, problems[:1]
    if problems:
        raise InputError(problems[0], "Fix the file, or download it again.")
    return None, [f"{source.file.path} holds no records"]


def _records(
    reader: PieceReader, source: CorpusFile, *, decoded: bool
) -> Iterator[tuple[int, Any, str | None]]:
    """Each record's line, and its value or else its problem."""
    before = 0
    with closing(iter(reader)) as chunks:
        for records in (chunk.parse() for chunk in chunks):
            outcomes: list[tuple[int, Any, str | None]] = []
            for line, text in zip(records.lines, records.texts, strict=True):
                try:
                    is_json = decoded and text and source.format != "text"
                    outcomes.append((before + line, decode_json(text) if is_json else text, None))
                except InputError as error:
                    outcomes.append((before + line, None, error.message))
            outcomes += [(before + r.line, None, r.reason) for r in records.rejects]
            yield from sorted(outcomes, key=lambda outcome: outcome[0])
            before += records.span


def _read_all(
    piece: Piece, options: ReadOptions, inspection: Inspection, found: list[Finding]
) -> tuple[int, list[Finding]]:
    source, reader = piece.source, PieceReader(piece, options)
    wording = (
        f"bad records: {{count:,}}. The first is at {source.numbering} {{position}}: {{found}}"
    )
    bad = Violations(Rule("records", source.numbering, wording), source.file.path)
    count = shown = 0
    with inspection.stage("verify", piece.size):
        for line, _, problem in _records(reader, source, decoded=bool(options.record_keys)):
            if problem:
                bad.add(line, problem)
            count += not problem
            if reader.consumed > shown:
                inspection.progress.advance(reader.consumed - shown)
                shown = reader.consumed
    return count, list(bad) or found


def _leaves(value: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, item in value.items() if isinstance(value, dict) else ():
        if item and isinstance(item, dict) and depth < _MAX_DEPTH:
            yield from _leaves(item, f"{prefix}{_shortened(key)}.", depth + 1)
        else:
            yield prefix + _shortened(key), item


def _shortened(value: Any, depth: int = 0) -> Any:
    if isinstance(value, str):
        text = value if len(value) <= _MAX_CHARACTERS else f"{value[:_MAX_CHARACTERS]}..."
        return text.encode("utf-8", "backslashreplace").decode()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if not isinstance(value, dict | list):
        return value
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, list):
        items = [_shortened(item, depth + 1) for item in value[:_MAX_ITEMS]]
        return [*items, "..."] if len(value) > _MAX_ITEMS else items
    return {_shortened(k): _shortened(v, depth + 1) for k, v in islice(value.items(), _MAX_KEYS)}
