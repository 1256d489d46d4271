"""`--where` on JSON. Only the keys that it names are decoded."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypedDict

import msgspec
import numpy as np

from dprep.formats.base.simd import Text
from dprep.formats.corpus.keys import top_keys, value_at
from dprep.formats.corpus.records import Records
from dprep.formats.corpus.where import Where


def admits_json(where: Where, records: Records, line: int, data: bytes | memoryview) -> bool:
    """What is not JSON is let through, for the parser to reject."""
    try:
        record = _decoder(where.keys).decode(data)
    except (ValueError, RecursionError):
        try:  # Python takes its own NaN, and a byte order mark
            record = json.loads(bytes(data))
        except (ValueError, RecursionError):
            return True
    return where.admits(records, line, record, data)


def filter_json_lines(where: Where, parse: Callable[[bytes], Records], block: bytes) -> Records:
    """The lines that it leaves out are emptied, so the others keep their numbers."""
    data, view = np.frombuffer(block, np.uint8), memoryview(block)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)[: len(ends)]
    lines = _left_out_at_once(where, block, data[starts], data[ends - 1 - (data[ends - 1] == 13)])
    left_out, edges = Records(filtered=lines or []), np.stack([starts, ends], 1)
    for line, (start, end) in enumerate(edges.tolist() if lines is None else (), 1):
        admits_json(where, left_out, line, view[start:end])
    if gone := sorted(left_out.filtered + [reject.line for reject in left_out.rejects]):
        cuts = [0, *edges[np.array(gone) - 1].ravel().tolist(), len(block)]
        block = b"".join([view[a:b] for a, b in zip(cuts[::2], cuts[1::2], strict=True)])
    records = parse(block)
    records.filtered = left_out.filtered
    records.rejects = sorted(records.rejects + left_out.rejects)
    return records


def _left_out_at_once(where: Where, block: bytes, firsts: Text, lasts: Text) -> list[int] | None:
    """None unless each line is one object: it is in braces, and there are as many as lines."""
    with suppress(ValueError, RecursionError):
        if (firsts == ord("{")).all() and (lasts == ord("}")).all():
            records = _decoder(where.keys).decode_lines(block)
            if len(records) == len(firsts):
                return where.left_out({key: _column(records, key) for key in where.keys})
    return None


def _column(records: list[Any], key: str) -> list[Any]:
    values = records
    try:
        for step in key.split("."):
            values = list(map(itemgetter(step), values))
    except (KeyError, TypeError):
        return [value_at(record, key) for record in records]
    return values


@lru_cache(maxsize=4)
def _decoder(keys: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    fields = dict.fromkeys(top_keys(keys), Any)
    return msgspec.json.Decoder(TypedDict("Record", fields, total=False))  # type: ignore[operator]
