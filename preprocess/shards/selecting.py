"""The flags that select and shape records, checked against one another and against the input."""

from collections.abc import Iterable
from contextlib import closing

from msgspec.structs import replace

from dprep.formats.base.units import MIB
from dprep.formats.corpus.keys import follow
from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.source import Piece
from dprep.formats.corpus.where import where_of
from dprep.formats.errors import InputError, UsageError
from dprep.preprocess.runner.job import RunOptions
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.shards.mapping import Function, RecordFunction
from dprep.preprocess.shards.record_feed import RecordFeed, Steps
from dprep.preprocess.shards.shaping import ShapeRecords, template_parts

_QUIET_BYTES = 64 * MIB


def with_selection(
    reading: ReadOptions,
    where: str | None,
    template: str | None,
    function: str | Function | None,
    run: RunOptions,
) -> tuple[ReadOptions, Steps]:
    """`--where` is the readers' to apply, since they can then leave most of a record unread."""
    if where is not None:
        reading = replace(reading, where=where_of(where).text)
    if template is None and function is None:
        return reading, ()
    if template is not None:
        template_parts(template)
        if reading.record_keys or reading.text_key != ReadOptions().text_key:
            flag = "--chat" if reading.record_keys else "--text-key"
            raise UsageError(f"--text-template contradicts {flag}", "Leave out one of them.")
    own = None if function is None else RecordFunction.of(function)
    if own and not own.travels and run.engine != "local":
        raise UsageError("a callable cannot be sent to Ray", "Give `map` as FILE.py:FUNCTION.")
    step = ShapeRecords(own, template, reading.text_key, bool(reading.record_keys))
    return replace(reading, fields=step.keys), (step,)


def require_keys(feeds: Iterable[RecordFeed], progress: Progress) -> None:
    """Reads on until it has met each key of `--where`, which is usually in the first record."""
    feeds = list(feeds)
    if feeds and (text := (reading := feeds[0].reading).where):
        pieces = [piece for feed in feeds for piece in feed.pieces]
        for key in where_of(text).keys:
            whole = replace(reading, where=None, fields=(key,), packed=False)
            if problem := _why_missing(key, pieces, whole, progress):
                raise InputError(
                    f"no record has the key {key!r} that --where names. In {problem}",
                    "Correct it. If it is a string, put it in quotes.",
                )


def _why_missing(key: str, pieces: list[Piece], reading: ReadOptions, progress: Progress) -> str:
    """Empty if a record has it, or if none can be read, which the job will say."""
    problem, read = "", 0
    for piece in pieces:
        path = piece.source.file.path
        with closing(iter(PieceReader(piece, reading))) as chunks:
            for chunk in chunks:
                records = chunk.parse()
                reasons = [r.reason for r in records.rejects if r.reason.startswith("there is no ")]
                for _, record in records.values():
                    fields = {reading.text_key: record} if isinstance(record, str) else record
                    try:
                        follow(fields, key)
                        return ""
                    except InputError as error:
                        reasons = reasons or [error.message]
                problem = problem or "".join(f"{path}, {reason}" for reason in reasons[:1])
                if read < _QUIET_BYTES <= (read := read + chunk.size):
                    progress.note(f"reading on for the key {key!r} of --where. In {problem}")
    return problem
