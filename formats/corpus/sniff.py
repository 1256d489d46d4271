"""What a file holds. Its content decides, and its extension only breaks a tie."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import KIB
from dprep.formats.corpus.arrow_headers import CONTINUATION, starts_legacy_stream
from dprep.formats.corpus.dialect import find_dialect
from dprep.formats.corpus.records import InputFormat, ReadOptions
from dprep.formats.corpus.source import CorpusFile, FileHead, read_head
from dprep.formats.errors import InputError, excerpt
from dprep.formats.storage.inputs import InputFile

_HEAD_BYTES = 32 * KIB
_HEAD_ROWS = 30

_EXTENSIONS: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
}
_OBJECT_START = re.compile(r'\{\s*("[^"\n]*"\s*:|\})')
_ARRAY_START = re.compile(r'\[\s*(\{\s*["}]|"(?:[^"\\\n]|\\.)*("\s*[,\]]|\\?\Z)|\]\s*\Z|\Z)')
_ARRAY_PER_LINE = re.compile(r"\[[^\n]*\n\s*\[")
_JSON_KEY = re.compile(r'\{\s*"[^"\n]{1,80}"\s*:')
_NOT_TEXT_CURE = (
    "dprep reads JSON Lines, JSON, Parquet, Arrow, CSV, TSV and text, plain or as .gz, .zst, .bz2 "
    "or .xz. Unpack or convert the file, or leave it out. To read it anyway, pass --input-format."
)
_PROSE = {".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".log", ".html", ".htm"}
_AGREEING = {("json", "jsonl"), ("tsv", "tsv-raw")}
"""A claim, and a format that commonly goes under it: C4's JSON Lines are named `.json`."""


def extension_of(path: str) -> str:
    """In lower case, and before any for compression."""
    return os.path.splitext(re.sub(r"\.(gz|gzip|zst|zstd|bz2|xz)$", "", path.lower()))[1]


def claimed_format(path: str) -> InputFormat | None:
    """The format that the file's name promises."""
    return _EXTENSIONS.get(extension_of(path))


def sniff(file: InputFile, options: ReadOptions) -> CorpusFile:
    """Recognise a file. One that cannot be read comes back with its `problem`."""
    head = read_head(file, _HEAD_BYTES)
    try:
        source = _recognise(head, options)
    except InputError as error:
        format, problem = options.input_format or "text", (error.message, error.cure)
        source = CorpusFile(file, format, head.source.compression, problem=problem)
    return replace(source, file=replace(file, read_as=str(source)))


def _recognise(head: FileHead, options: ReadOptions) -> CorpusFile:
    if head.damage and not head.data:
        raise head.damage
    source, text = head.source, head.text
    forced, claimed = options.input_format, claimed_format(source.file.path)
    if columnar := _columnar_format(head.data, forced, claimed):
        open_ended = columnar == "arrow" and _is_open_ended(source, head.data)
        return replace(source, format=columnar, numbering="row", open_ended=open_ended)
    if not _OBJECT_START.match(text):
        head.require_text(_NOT_TEXT_CURE, forced=bool(forced))

    # A whole file may hold anything: source code often starts like JSON, or like a table.
    whole_files = options.text_unit == "file" and not claimed
    found = forced or ("text" if whole_files else _json_format(text.lstrip(), claimed))
    if found == "json":
        # On a file of one line, only the item's number tells records apart.
        return replace(source, format="json", numbering="item" if _is_minified(text) else "line")
    if found in ("jsonl", "text"):
        return replace(source, format=found)
    whole = len(head.data) < _HEAD_BYTES
    if dialect := find_dialect(text, options.columns, forced, claimed, whole=whole):
        tabbed: InputFormat = "tsv" if dialect.quoted else "tsv-raw"
        found = tabbed if dialect.delimiter == "\t" else "csv"
        return replace(source, format=found, dialect=dialect)
    if claimed and (text := text.strip()):
        _refuse_wrong_content(text, claimed, whole)
    return source


def _refuse_wrong_content(text: str, claimed: InputFormat, whole: bool) -> None:
    """Prose may be misnamed, but an error page or broken JSON must not pass for prose."""
    one_short_line = whole and "\n" not in text and len(text) < 200
    if text.startswith("<") or one_short_line or _JSON_KEY.search(text):
        raise InputError(
            f"it is named as {claimed}, but is not: it starts with {excerpt(text)}",
            "Download or mend it. If it is plain text, pass --input-format text.",
        )


def _columnar_format(
    head: bytes, forced: InputFormat | None, claimed: InputFormat | None
) -> InputFormat | None:
    if forced:
        return forced if forced in ("parquet", "arrow") else None
    if head.startswith(b"PAR1") and (head[4:5] == b"\x15" or claimed == "parquet"):
        return "parquet"
    if head.startswith((b"ARROW1\0\0", CONTINUATION)) or starts_legacy_stream(head):
        return "arrow"
    return claimed if not head and claimed in ("parquet", "arrow") else None


def _is_open_ended(source: CorpusFile, head: bytes) -> bool:
    """Compression marks its own end. Only the legacy end marker leaves a size of 8n + 4."""
    size = source.file.size
    if source.compression or head.startswith(b"ARROW1") or not size or size % 8:
        return False
    return storage.read(source.file.path, size - 8, 8) != CONTINUATION + bytes(4)


def _json_format(text: str, claimed: InputFormat | None) -> InputFormat | None:
    if _ARRAY_PER_LINE.match(text) and _is_json(text.partition("\n")[0]):
        return "jsonl"
    if _ARRAY_START.match(text) and (claimed in ("json", "jsonl") or _opens_array(text)):
        return "json"
    if _OBJECT_START.match(text) and text.endswith("}\n", 0, text.find("\n") + 1):
        return "jsonl"
    lines = [line for line in text.split("\n", _HEAD_ROWS)[:_HEAD_ROWS] if line.strip()]
    if _OBJECT_START.match(text):
        # An object that is still open at a line's end, between two tokens, is pretty-printed.
        pretty = lines[0].rstrip().endswith(("{", "[", ",")) and len(lines) > 1
        return "json" if pretty and not _OBJECT_START.match(lines[1]) else "jsonl"
    objects = sum(bool(_OBJECT_START.match(line)) for line in lines)
    if claimed in ("json", "jsonl") and (objects or text.startswith(("{", "[", '"'))):
        return "json" if text.startswith("[") and not objects else "jsonl"
    return "jsonl" if objects > 1 and 2 * objects > len(lines) else None


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return json.loads(text) is not None
    return False


def _opens_array(text: str) -> bool:
    """False for prose that only starts like an array, such as `["Help"] is a song`."""
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return True
    return text[end:].lstrip()[:1] in ("", "[")


def _is_minified(text: str) -> bool:
    first_line = text.lstrip().partition("\n")[0]
    return first_line.startswith("[") and first_line.rstrip() not in ("[", "[{")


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
