"""Decompression, recoding and sizes, each beside the standard library or plain arithmetic."""

import bz2
import gzip
import lzma
import zlib
from contextlib import suppress

from dprep.formats.base.compression import decompress, detect_compression, zstd
from dprep.formats.base.units import parse_count, parse_number, parse_size
from tests.fuzz.target import target

PEERS = {"gzip": gzip, "zstd": zstd, "bzip2": bz2, "xz": lzma}
MOST_UNPACKED = 1 << 22


def archives():
    for peer in PEERS.values():
        yield peer.compress(b"one line\n" * 50)
        yield peer.compress(b"first\n") + peer.compress(b"") + peer.compress(b"second\n")


@target(archives, max_size=512)
def decompression(data):
    if not (name := detect_compression(data)):
        return
    step, ours = 1 + len(data) % 40, bytearray()
    for block in decompress((data[at : at + step] for at in range(0, len(data), step)), name, 999):
        assert len(block) <= 999
        ours += block
        if len(ours) > MOST_UNPACKED:
            return
    theirs = b""
    with suppress(OSError, EOFError, ValueError, lzma.LZMAError, zstd.ZstdError, zlib.error):
        theirs = PEERS[name].decompress(data)
    assert ours.startswith(theirs)  # some peers stop at padding, and others refuse it


@target(lambda: ["4GB", "128 MiB", "1e9", "1_000", "1.5kb"], words="kmgtibe._", max_size=40)
def sizes(data):
    text = data.decode(errors="surrogateescape")
    number, count, theirs = parse_number(text), parse_count(text), None
    with suppress(ValueError):
        theirs = float(text)
    assert None in (number, theirs) or float(number) == theirs
    assert None in (number, count) or number == count
    assert 0 < (size := parse_size(text, "--size")) < 1 << 62
    assert theirs is None or float(size) == theirs
