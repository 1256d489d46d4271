"""One way to read any piece of any corpus file, and to cut a file into pieces."""

from collections.abc import Callable, Generator, Iterator
from functools import partial

from msgspec.structs import replace

from dprep.formats.base.text import LongLine, whole_lines
from dprep.formats.corpus import scanners
from dprep.formats.corpus.delimited import read_delimited
from dprep.formats.corpus.json_records import JsonRecordParser
from dprep.formats.corpus.keys import not_utf8
from dprep.formats.corpus.records import CHUNK_BYTES, Chunk, ReadOptions, Records, Reject
from dprep.formats.corpus.source import CorpusFile, Piece, PieceStream, next_line_start
from dprep.formats.corpus.where import Where, where_of
from dprep.formats.corpus.where_json import filter_json_lines
from dprep.formats.errors import InputError


class PieceReader:
    """A piece's chunks, in order. Damage that ends the file arrives as a last reject."""

    def __init__(self, piece: Piece, options: ReadOptions, block_size: int = CHUNK_BYTES) -> None:
        self._stream = PieceStream(piece, min(block_size, options.max_record_size))
        self._options = options

    @property
    def consumed(self) -> int:
        """How many bytes of the stored file have been read."""
        return self._stream.consumed

    def __iter__(self) -> Generator[Chunk, None, None]:
        if (wanted := self._stream.piece.max_records) is None:
            yield from self._chunks()
            return
        for chunk in self._chunks():
            records = chunk.parse().first(wanted)
            yield Chunk.parsed(chunk.size, records)
            if not (wanted := wanted - len(records)):
                return

    def _chunks(self) -> Iterator[Chunk]:
        source = self._stream.piece.source
        try:
            if source.problem:
                raise InputError(*source.problem)
            yield from _reader_of(source)(self._stream, self._options)
        except InputError as error:
            reject = Reject(1, error.message, error.cure, "", ends_file=True)
            yield Chunk.parsed(0, Records(rejects=[reject]))


def _reader_of(source: CorpusFile) -> Callable[[PieceStream, ReadOptions], Iterator[Chunk]]:
    # numba and pyarrow each take longer to import than a small job takes to run.
    match source.format:
        case "jsonl":
            return read_json_lines
        case "text":
            return read_text
        case "csv" | "tsv" | "tsv-raw":
            return read_delimited
        case "json":
            from dprep.formats.corpus.json_array import read_json_array

            return read_json_array
        case "parquet" | "arrow":
            from dprep.formats.corpus.columnar import read_arrow, read_parquet

            return read_parquet if source.format == "parquet" else read_arrow


def cut(whole: Piece, options: ReadOptions, first_size: int, size: int) -> list[Piece]:
    """Cut a file into pieces of about `size` bytes, if its format allows; the first is smaller."""
    source = whole.source
    if whole.size <= first_size or source.compression or source.problem:
        return [whole]
    if source.format == "parquet":
        from dprep.formats.corpus.columnar import cut_row_groups

        try:
            return cut_row_groups(whole, first_size, size)
        except InputError:  # its reader will report it
            return [whole]
    by_line = source.format == "jsonl" or (source.format, options.text_unit) == ("text", "line")
    if not (by_line and source.has_seekable_lines):
        return [whole]
    pieces, start, room = [], 0, first_size
    while start < whole.end:
        end = whole.end
        if start + room < end:
            end = next_line_start(source.file.path, start + room)
        pieces.append(replace(whole, start=start, end=end))
        start, room = end, size
    return pieces


def read_json_lines(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    parse: Callable[[bytes], Records] = partial(_parse_json_lines, JsonRecordParser(options))
    if options.packed and "." not in options.text_key:
        parse = partial(_scan_or, partial(scanners.scan_json_lines, options.text_key), parse)
    if options.where:
        parse = partial(filter_json_lines, where_of(options.where), parse)
    return _chunks(stream, options, parse)


def read_text(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    if options.text_unit == "file":
        chunks = _whole_file(stream, options)
    elif options.packed:
        scan = partial(_scan_or, scanners.scan_text_lines, _parse_text_lines)
        chunks = _chunks(stream, options, scan)
    else:
        chunks = _chunks(stream, options, _parse_text_lines)
    if not options.where:
        return chunks
    where = where_of(options.where)
    return (Chunk(c.size, partial(_filter_texts, where, options.text_key, c)) for c in chunks)


def _scan_or(
    scan: Callable[[bytes], Records | None], parse: Callable[[bytes], Records], block: bytes
) -> Records:
    return scan(block) or parse(block)


def _filter_texts(where: Where, key: str, chunk: Chunk) -> Records:
    records, left_out = chunk.parse(), Records()
    for line, text in records.values():
        where.admits(left_out, line, {key: text})
    return records.without(left_out)


def _chunks(
    stream: PieceStream, options: ReadOptions, parse: Callable[[bytes], Records]
) -> Iterator[Chunk]:
    for size, read in stream.unread_lines(options.max_record_size):
        yield Chunk(size, partial(lambda read: parse(read()), read))
    for block in whole_lines(stream.text(), options.max_record_size):
        if isinstance(block, LongLine):
            yield Chunk.rejected(options.too_large(), block.head)
        else:
            yield Chunk(len(block) or CHUNK_BYTES, partial(parse, block))


def _parse_json_lines(parser: JsonRecordParser, block: bytes) -> Records:
    records, view = Records(), memoryview(block)
    line = start = 0
    while (end := block.find(b"\n", start)) >= 0:
        line += 1
        parser.parse_into(records, line, view[start:end])
        start = end + 1
    records.span = line
    return records


def _parse_text_lines(block: bytes) -> Records:
    lines = block.split(b"\n")[:-1]
    records = Records(span=len(lines))
    for number, line in enumerate(lines, 1):
        try:
            # A mark in mid-file is where two files were joined.
            text = line.rstrip(b"\r").decode().removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            records.reject(number, not_utf8(error), line)
            continue
        if text and not text.isspace():
            records.add(number, text)
    return records


def _whole_file(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    content = bytearray()
    for block in stream.text():
        content += block
        if len(content) > options.max_record_size:
            yield Chunk.rejected(options.too_large())
            return
    yield Chunk(len(content), partial(_parse_whole_file, content, options.packed))


def _parse_whole_file(content: bytearray, packed: bool) -> Records:
    if packed and (records := scanners.scan_whole_text(content.replace(b"\r\n", b"\n"))):
        return records
    records = Records(span=1)
    try:
        records.add(1, content.decode().replace("\r\n", "\n"))
    except UnicodeDecodeError as error:
        records.reject(1 + content.count(b"\n", 0, error.start), not_utf8(error))
    return records
