"""One JSON record to its text."""

import json
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec

from dprep.formats.corpus.keys import as_string, as_text, follow, kind_of
from dprep.formats.corpus.records import ReadOptions, Records
from dprep.formats.errors import InputError, excerpt

_PYTHONS_QUOTES = "It looks like Python's str() of a value. Write it with json.dumps."


class JsonRecordParser:
    """Decodes only the text where it can, and everything where it must explain a refusal."""

    def __init__(self, options: ReadOptions, *, bare_strings: bool = False) -> None:
        self._options = options
        self._bare_strings = bare_strings
        self._decode, self._text_of = _typed_decoder(options.text_key)
        if options.record_keys or options.fields is not None:
            self._decode = _always_fail

    def parse_into(self, records: Records, line: int, record: memoryview, note: str = "") -> None:
        """Add the record or its reject. A blank line is neither."""
        try:
            records.add(line, self._text_of(self._decode(record)))
        except (ValueError, RecursionError):
            if data := bytes(record).removeprefix(b"\xef\xbb\xbf").strip():
                try:
                    records.add(line, self._parse_whole(data))
                except InputError as error:
                    records.reject(line, InputError(note + error.message, error.cure), data)

    def _parse_whole(self, data: bytes) -> object:
        text = as_string(data, self._options.text_key)
        if self._options.fields is not None:
            return decode_object(text, or_string=self._bare_strings)
        if self._options.record_keys:
            return text
        value = decode_json(text)
        if not (self._bare_strings and isinstance(value, str)):
            value = follow(value, self._options.text_key)
        return as_text(value, self._options)


def decode_object(text: str, *, or_string: bool = False) -> Any:
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        value = decode_json(text)
    if isinstance(value, dict) or (or_string and isinstance(value, str)):
        return value
    raise InputError(f"expected an object, found {kind_of(value)}")


def decode_json(text: str) -> Any:
    """Slower than msgspec, but it explains a refusal, and takes the NaN that Python writes."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"invalid JSON at column {error.colno} ({error.msg.removesuffix(' at')}), "
            f"near {excerpt(error.doc[max(0, error.pos - 20) : error.pos + 100])}",
            _PYTHONS_QUOTES if error.doc.startswith("'", error.pos) else "",
        ) from error
    except RecursionError as error:
        raise InputError("the record is nested too deeply") from error
    except ValueError as error:
        raise InputError("the record holds a number with thousands of digits") from error


@lru_cache
def _typed_decoder(key: str) -> tuple[Callable[[memoryview], object], Callable[[object], str]]:
    steps = key.split(".")
    kind: Any = str
    try:
        for step in reversed(steps):
            kind = msgspec.defstruct("Record", [("value", kind)], rename={"value": step}, gc=False)
    except ValueError:  # msgspec has no fields with quotes or backslashes in their names
        kind = None
    text_of = attrgetter(".".join(["value"] * len(steps)))
    return (msgspec.json.Decoder(kind).decode if kind else _always_fail), text_of


def _always_fail(record: memoryview) -> object:
    raise ValueError("the whole record must be parsed")
