"""`--where` on JSON. Only the keys that it names are decoded."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypedDict

import msgspec

from dprep.formats.corpus.keys import top_keys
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
    left_out, kept, view = Records(), [], memoryview(block)
    line = start = run = 0
    while (end := block.find(b"\n", start)) >= 0:
        line += 1
        if not admits_json(where, left_out, line, view[start:end]):
            kept.append(view[run:start])
            run = end
        start = end + 1
    records = parse(b"".join([*kept, view[run:]]) if kept else block)
    records.filtered, records.rejects = (
        left_out.filtered,
        sorted(records.rejects + left_out.rejects),
    )
    return records


@lru_cache(maxsize=4)
def _decoder(keys: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    fields = dict.fromkeys(top_keys(keys), Any)
    return msgspec.json.Decoder(TypedDict("Record", fields, total=False))  # type: ignore[operator]
