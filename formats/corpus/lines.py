"""JSON Lines and plain text."""

from collections.abc import Callable, Iterator
from functools import partial

from dprep.formats.base.text import LongLine, whole_lines
from dprep.formats.corpus.json_records import JsonRecordParser
from dprep.formats.corpus.keys import not_utf8
from dprep.formats.corpus.records import CHUNK_BYTES, Chunk, ReadOptions, Records
from dprep.formats.corpus.source import PieceStream


def read_json_lines(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    return _chunks(stream, options, partial(_parse_json_lines, JsonRecordParser(options)))


def read_text(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    if options.text_unit == "line":
        return _chunks(stream, options, _parse_text_lines)
    return _whole_file(stream, options)


def _chunks(
    stream: PieceStream, options: ReadOptions, parse: Callable[[bytes], Records]
) -> Iterator[Chunk]:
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
            records.texts.append(text)
            records.lines.append(number)
    return records


def _whole_file(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    content = bytearray()
    for block in stream.text():
        content += block
        if len(content) > options.max_record_size:
            yield Chunk.rejected(options.too_large())
            return
    yield Chunk(len(content), partial(_parse_whole_file, content))


def _parse_whole_file(content: bytearray) -> Records:
    records = Records(span=1)
    try:
        records.add(1, content.decode().replace("\r\n", "\n"))
    except UnicodeDecodeError as error:
        records.reject(1 + content.count(b"\n", 0, error.start), not_utf8(error))
    return records
