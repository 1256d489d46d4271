"""Streaming decompression that never mistakes a cut or corrupt archive for a whole one."""

import bz2
import lzma
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Protocol

from isal import igzip_lib

from dprep.formats.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Compression = Literal["gzip", "zstd", "bzip2", "xz"]

_MAGIC: dict[Compression, re.Pattern[bytes]] = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_MAX_WINDOW_LOG = 31  # what `zstd --long=31` needs
_CORRUPTION: tuple[Any, ...] = OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError
_CURE = "Download or copy the file again."


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def detect_compression(head: bytes) -> Compression | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def _decompressor(compression: Compression) -> _Decompressor:
    match compression:
        case "gzip":
            return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
        case "zstd":
            options = {int(zstd.DecompressionParameter.window_log_max): _MAX_WINDOW_LOG}
            return zstd.ZstdDecompressor(options=options)
        case "bzip2":
            return bz2.BZ2Decompressor()
        case "xz":
            return lzma.LZMADecompressor(memlimit=1 << _MAX_WINDOW_LOG)


def _explained(error: Exception, compression: Compression) -> InputError:
    if re.search("too much memory|Memory usage limit", str(error)):
        return InputError(
            f"the {compression} data needs a window over the limit of 2 GiB, or is corrupt",
            "Compress it again with a smaller one.",
        )
    return InputError(f"the {compression} data is corrupt ({error})", _CURE)


def decompress(blocks: Iterable[bytes], compression: Compression, size: int) -> Iterator[bytes]:
    """Blocks of at most `size` bytes, from every member of the archive in turn."""
    member: _Decompressor | None = None
    for data in blocks:
        while True:
            if member is None:
                if not (data := data.lstrip(b"\0")):  # members may be padded
                    break
                member = _decompressor(compression)
            try:
                block = member.decompress(data, size)
            except _CORRUPTION as error:
                raise _explained(error, compression) from error
            if block:
                yield block
            if member.eof:
                data, member = member.unused_data, None
            elif member.needs_input and len(block) < size:
                break
            else:
                data = b""
    if member is not None:
        raise InputError(f"the {compression} data is truncated: it stops in mid-stream", _CURE)
