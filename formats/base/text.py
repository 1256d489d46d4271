"""Text files as people save them, turned into UTF-8 and cut at line ends."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dprep.formats.base.units import KIB
from dprep.formats.errors import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-8": codecs.BOM_UTF8,
}
_LONE_NUL = re.compile(rb"\0(?<!\0\0)(?!\0)")


class LongLine(NamedTuple):
    """Stands for one line that was over the limit, and was skipped."""

    head: bytes


def detect_encoding(head: bytes) -> str:
    """By the byte order mark alone."""
    return next((name for name, mark in _MARKS.items() if head.startswith(mark)), "utf-8")


def may_be_unmarked_utf16(data: bytes) -> bool:
    """Its ASCII is valid UTF-8 too, with a NUL after each character, so it must be refused."""
    head = data[: 4 * KIB]
    many_nuls = len(_LONE_NUL.findall(head)) > max(1, len(head) // 16)
    return many_nuls and detect_encoding(head) == "utf-8"


def decode_text(data: bytes, errors: str = "strict") -> str:
    """A whole small file, less its byte order mark."""
    if errors == "strict" and may_be_unmarked_utf16(data):
        raise UnicodeDecodeError("utf-8", data, 0, 1, "UTF-16 needs a byte order mark")
    return data.decode(detect_encoding(data), errors).removeprefix("\ufeff")


def to_utf8(blocks: Iterable[bytes], encoding: str, *, cr_ends_lines: bool) -> Iterator[bytes]:
    """Recode a file from its start, less its byte order mark. Invalid text stays invalid."""
    pending: bytes | None = b""
    for block in blocks if encoding == "utf-8" else _recode(blocks, encoding):
        if pending is not None:
            pending += block
            if codecs.BOM_UTF8.startswith(pending) and pending != codecs.BOM_UTF8:
                continue
            block, pending = pending.removeprefix(codecs.BOM_UTF8), None
        yield block.replace(b"\r", b"\n") if cr_ends_lines else block
    if pending:
        yield pending


def _recode(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    try:
        for block in blocks:
            yield decoder.decode(block).encode("utf-8", "surrogatepass")
        yield decoder.decode(b"", final=True).encode("utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        raise InputError(
            f"the file is not valid {encoding}: {error.reason}", "Save or copy it again."
        ) from error


def whole_lines(blocks: Iterable[bytes], limit: int) -> Iterator[bytes | LongLine]:
    """Regroup into blocks that end in a newline, holding at most `limit` bytes of one line.

    Blocks must be no longer than `limit`, so that only a line that spans them can pass it.
    Each skipped block yields `b""`: a line may never end, and a caller that reads ahead must still
    get to report it.
    """
    unfinished: list[bytes | memoryview] = []
    held = 0
    skipping = False
    for block in blocks:
        first = block.find(b"\n")
        held += len(block) if first < 0 else first
        if held > limit and not skipping:
            yield LongLine(bytes(unfinished[0][:KIB]))
            unfinished, skipping = [], True
        if first < 0:
            if skipping:
                yield b""
            elif block:
                unfinished.append(block)
            continue
        start, cut = first + 1 if skipping else 0, block.rfind(b"\n") + 1
        if start < cut:
            yield b"".join([*unfinished, memoryview(block)[start:cut]])
        held, skipping = len(block) - cut, False
        unfinished = [block[cut:]] if held else []
    if unfinished:
        yield b"".join([*unfinished, b"\n"])
