"""JSON arrays, and objects that follow one another over several lines, in flat memory."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import compiled
from dprep.formats.corpus.json_records import JsonRecordParser
from dprep.formats.corpus.records import Chunk, ReadOptions, Records
from dprep.formats.corpus.source import PieceStream
from dprep.formats.corpus.where import where_of
from dprep.formats.corpus.where_json import admits_json
from dprep.formats.errors import InputError

# The scanner's state between blocks. Positions count from the start of the file.
_IN_ARRAY, _DEPTH, _IN_STRING, _ESCAPED, _LINE, _START, _START_LINE, _POSITION = range(8)
_NEWLINE, _QUOTE, _BACKSLASH, _COMMA = b'\n"\\,'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


@compiled
def _scan(
    block: npt.NDArray[np.uint8], state: npt.NDArray[np.int64], items: npt.NDArray[np.int64]
) -> int:
    """Fill `items` with the start, end and line of each item that ends in the block.

    This only finds the edges. Whether an item is valid JSON is for its parser to say.
    """
    in_array, depth, in_string, escaped, line, start, start_line, position = state
    count = 0
    for byte in block:
        end = -1
        if byte == _NEWLINE:
            if in_string:  # its quote was never closed, so no later edge can be trusted
                break
            line += 1
        if in_string:
            if escaped:
                escaped = 0
            elif byte == _BACKSLASH:
                escaped = 1
            elif byte == _QUOTE:
                in_string = 0
        elif byte == 32 or byte == 9 or byte == 13 or byte == _NEWLINE:
            pass
        elif depth == 0 and (byte == _COMMA or (in_array and byte == _CLOSE_LIST)):
            end = position
            in_array = in_array and byte == _COMMA
        elif start < 0 and not in_array and byte == _OPEN_LIST:
            in_array = 1
        else:
            if start < 0:
                start, start_line = position, line
            if byte == _QUOTE:
                in_string = 1
            elif byte in (_OPEN_OBJECT, _OPEN_LIST):
                depth += 1
            elif byte in (_CLOSE_OBJECT, _CLOSE_LIST):
                depth = max(0, depth - 1)
                if depth == 0:
                    end = position + 1
        if end >= 0 and start >= 0:
            items[count] = start, end, start_line
            count += 1
            start = -1
        position += 1
    state[:] = in_array, depth, in_string, escaped, line, start, start_line, position
    return count


class ItemBlock(NamedTuple):
    data: bytes
    items: npt.NDArray[np.int64]
    """Each item's start and end in `data`, and its first line in the file."""
    next_line: int
    """No later item starts before this line."""


def find_items(blocks: Iterable[bytes], limit: int) -> Iterator[ItemBlock]:
    """An item longer than `limit` is listed once, as soon as that shows, and is not held whole."""
    state = np.array([0, 0, 0, 0, 1, -1, 0, 0], np.int64)
    held = bytearray()  # the unfinished item, then the new block
    size, line = 0, 1
    skipping = False  # whether the unfinished item is too long, and has been listed
    for block in blocks:
        held += block
        found = np.empty((len(block) + 1, 3), np.int64)
        items = found[: _scan(np.frombuffer(block, np.uint8), state, found)].copy()
        items[:, :2] -= (size := size + len(block)) - len(held)
        if skipping and len(items):
            items, skipping = items[1:], False
        unfinished = state[_POSITION] - state[_START] if state[_START] >= 0 else 0
        if unfinished > limit and not skipping:
            items, skipping = np.vstack([items, [0, unfinished, state[_START_LINE]]]), True
        before, line = line, int(state[_START_LINE if unfinished else _LINE])
        # Yield while skipping too, or a caller that reads ahead may never report the long item.
        if len(items) or line > before or skipping:
            yield ItemBlock(bytes(held), items, line)
        if state[_POSITION] < size:
            break
        del held[: len(held) - (0 if skipping else unfinished)]
    if state[_IN_ARRAY] or state[_START] >= 0:
        raise InputError(
            "the JSON is truncated, or a quote or bracket opened here is never closed",
            "Download or copy the file again, or mend the record.",
        )


def read_json_array(stream: PieceStream, options: ReadOptions) -> Iterator[Chunk]:
    parser = JsonRecordParser(options, bare_strings=options.text_key == ReadOptions().text_key)
    items_before, line = 0, 1
    for data, items, next_line in find_items(stream.text(), options.max_record_size):
        if stream.piece.source.numbering == "item":
            items[:, 2], span = np.arange(1, len(items) + 1), len(items)
        else:
            items[:, 2], span = items[:, 2] - (line - 1), next_line - line
        yield Chunk(len(data), partial(_parse, parser, options, data, items, span, items_before))
        items_before, line = items_before + len(items), next_line


def _parse(
    parser: JsonRecordParser,
    options: ReadOptions,
    data: bytes,
    items: npt.NDArray[np.int64],
    span: int,
    items_before: int,
) -> Records:
    records, view = Records(span), memoryview(data)
    where = where_of(options.where) if options.where else None
    for number, (start, end, line) in enumerate(items.tolist(), items_before + 1):
        if end - start > options.max_record_size:
            records.reject(line, options.too_large())
        elif not where or admits_json(where, records, line, view[start:end]):
            parser.parse_into(records, line, view[start:end], f"in record {number}, ")
    return records
