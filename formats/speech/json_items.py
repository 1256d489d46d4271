"""The items of one JSON array, read as they are needed."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_WORD = len("-Infinity")
_decode = json.JSONDecoder().raw_decode


class LongItemError(ValueError):
    pass


class JsonItems:
    """Raises what `json.loads` would, with lines counted from `lines_before`."""

    def __init__(self, blocks: Iterator[bytes], longest: int) -> None:
        self.lines_before = 0
        self._blocks, self._longest = blocks, longest
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._text, self._at = "", 0

    def __iter__(self) -> Iterator[Any]:
        self._pass("[")
        if not (more := self._next_character() != "]"):
            self._pass("]")
        while more:
            yield self._item()
            more = self._pass(",]") == ","
        if self._next_character():
            raise json.JSONDecodeError("Extra data", self._text, self._at)

    def _item(self) -> Any:
        self._next_character()
        while True:
            try:
                item, end = _decode(self._text, self._at)
                # A number may go on in the next block.
                if end + _LONGEST_WORD < len(self._text) or not self._read_more():
                    self._at = end
                    return item
            except json.JSONDecodeError as error:
                cut = error.pos + _LONGEST_WORD >= len(self._text) or "Unterminated" in error.msg
                if not (cut and self._read_more()):
                    raise

    def _pass(self, expected: str) -> str:
        if not (found := self._next_character()) or found not in expected:
            raise json.JSONDecodeError(f"Expecting {' or '.join(expected)}", self._text, self._at)
        self._at += 1
        return found

    def _next_character(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        """At least as much again as is unread, so that a long item is not parsed often."""
        if (unread := len(self._text) - self._at) > self._longest:
            raise LongItemError
        wanted, data = min(unread, self._longest - unread), bytearray()
        for block in self._blocks:
            data += block
            if len(data) > wanted:
                break
        if data:
            self.lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :], 0
        try:
            self._text += self._decoder.decode(data, final=not data)
        except UnicodeDecodeError:
            self.lines_before += self._text.count("\n")
            raise
        return bool(data)
