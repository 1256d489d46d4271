"""What the steps hand each other: spans of one buffer of UTF-8."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import helper
from dprep.formats.base.simd import Text
from dprep.formats.tokens.store import offsets_of

Ints = npt.NDArray[np.int64]
Ids = npt.NDArray[np.uint32]
Flags = npt.NDArray[np.bool_]
Array = TypeVar("Array", Ints, Ids)

CutArrays = tuple[Text, Ints, Ints, Ints, Ints, Ints]
"""The text and its spans' starts and ends. Then, to be filled: the new spans' starts and ends, and
the number of the first new span that each old one gave."""
RewriteArrays = tuple[Text, Ints, Ints, Text, Ints]
"""The text and its spans' starts and ends. Then, to be filled: the new text and the new starts."""

CODE_POINTS = 0x110000
NO_ID = -1
_SEPARATOR = 0xFF  # UTF-8 never uses it


class Spans(NamedTuple):
    text: Text
    starts: Ints
    ends: Ints
    edges: Ints
    """Document `d` owns the spans from `edges[d]` to `edges[d + 1]`."""

    @classmethod
    def of(cls, documents: Sequence[bytes]) -> "Spans":
        text = np.frombuffer(bytearray([_SEPARATOR]).join([b"", *documents, b""]), np.uint8)
        marks = offsets_of(np.fromiter(map(len, documents), np.int64, len(documents)) + 1)
        return cls(text, marks[:-1] + 1, marks[1:], np.arange(len(marks)))

    def at_document_start(self) -> Flags:
        """Which spans start where their document does. A rewritten text no longer tells."""
        return cast(Flags, self.text[self.starts - 1] == _SEPARATOR)

    def cut(self, kernel: Callable[..., None], *settings: object) -> "Spans":
        """Other spans of the same text, from a kernel that takes `CutArrays`."""
        room = len(self.text) + len(self.starts) + 1
        starts, ends = np.empty(room, np.int64), np.empty(room, np.int64)
        firsts = np.empty(len(self.starts) + 1, np.int64)
        kernel((self.text, self.starts, self.ends, starts, ends, firsts), *settings)
        return Spans(
            self.text, shrunk(starts, firsts[-1]), shrunk(ends, firsts[-1]), firsts[self.edges]
        )

    def rewritten(self, room: int, kernel: Callable[..., None], *settings: object) -> "Spans":
        """A new text of at most `room` bytes, from a kernel that takes `RewriteArrays`."""
        text, offsets = np.empty(room, np.uint8), np.empty(len(self.starts) + 1, np.int64)
        kernel((self.text, self.starts, self.ends, text, offsets), *settings)
        return Spans(text[: offsets[-1]], offsets[:-1], offsets[1:], self.edges)


Step = Callable[[Spans], Spans]


def shrunk(array: Array, size: int) -> Array:
    """Truncate in place, as a slice would keep the spare memory. The array must have no views."""
    array.resize(size, refcheck=False)
    return array


def as_text(string: str) -> Text:
    return np.frombuffer(bytearray(string.encode()), np.uint8)


@helper
def char_at(text: Text, at: int) -> tuple[int, int]:
    """The code point that starts here, and where the next one starts."""
    lead = int(text[np.uint64(at)]) & 0xFF  # the mask makes numba type it as signed
    if lead < 0x80:
        return lead, at + 1
    code = (lead & 0x1F) << 6 | int(text[at + 1]) & 0x3F
    if lead < 0xE0:
        return code, at + 2
    code = code << 6 | int(text[at + 2]) & 0x3F
    if lead < 0xF0:
        return code, at + 3
    return (code & 0x7FFF) << 6 | int(text[at + 3]) & 0x3F, at + 4


@helper
def matches_at(text: Text, at: int, end: int, wanted: Text) -> bool:
    if end - at < len(wanted):
        return False
    same = 0
    while same < len(wanted) and text[at + same] == wanted[same]:
        same += 1
    return same == len(wanted)


@helper
def after_spaces(text: Text, start: int, end: int) -> int:
    while start < end:
        code, after = char_at(text, start)
        if not _is_space(code):
            break
        start = after
    return start


@helper
def before_spaces(text: Text, start: int, end: int) -> int:
    while start < end:
        last = end - 1
        while text[last] & 0xC0 == 0x80:
            last -= 1
        if not _is_space(char_at(text, last)[0]):
            break
        end = last
    return end


@helper
def _is_space(code: int) -> bool:
    """Unicode's White_Space."""
    singles = 0x20, 0x85, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000
    return 0x09 <= code <= 0x0D or 0x2000 <= code <= 0x200A or code in singles
