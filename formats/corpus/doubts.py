"""What was guessed about a corpus's files and could be wrong, for the user to be told."""

from collections.abc import Sequence

from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.sniff import claimed_format, extension_of
from dprep.formats.corpus.source import CorpusFile

_PROSE = {".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".log", ".html", ".htm"}
_AGREEING = {("json", "jsonl"), ("tsv", "tsv-raw")}
"""A claim, and a format that commonly goes under it: C4's JSON Lines are named `.json`."""


def doubts(
    sources: Sequence[CorpusFile], options: ReadOptions, cure: str = ""
) -> dict[str, list[str]]:
    """Each doubt, and the files that raise it. `cure` follows a guessed format."""
    found: dict[str, list[str]] = {}
    mixed = any(source.format != "text" for source in sources)
    for source in sources:
        if source.problem or not source.file.size:
            continue
        if not options.input_format and _is_surprising(source, mixed):
            name = "plain text" if source.format == "text" else source.format
            doubt = f"read as {name}, which may not be meant{cure}"
            found.setdefault(doubt, []).append(source.file.path)
        if source.open_ended:
            doubt = "an Arrow stream without an end marker may have lost its last batches"
            found.setdefault(doubt, []).append(source.file.path)
    return found


def _is_surprising(source: CorpusFile, mixed: bool) -> bool:
    if claimed := claimed_format(source.file.path):
        return source.format != claimed and (claimed, source.format) not in _AGREEING
    if source.format == "text":
        return mixed
    # Prose can pass for a table, so only its name vouches for one.
    return source.format in ("csv", "tsv", "tsv-raw") or extension_of(source.file.path) in _PROSE
