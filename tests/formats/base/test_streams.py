import bz2
import gzip
import lzma
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dprep.formats.base.compression import decompress, detect_compression, zstd
from dprep.formats.base.text import LongLine, decode_text, to_utf8, whole_lines
from dprep.formats.base.units import parse_size
from dprep.formats.errors import InputError, UsageError

COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": zstd.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


def in_blocks(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@pytest.mark.parametrize("name", COMPRESSORS)
@given(
    st.lists(st.binary(max_size=40).map(lambda part: part * 30), min_size=1, max_size=3),
    st.integers(1, 300),
    st.integers(1, 300),
)
def test_every_member_is_read_in_bounded_blocks(name, members, stored_size, size):
    archive = b"".join(map(COMPRESSORS[name], members))
    assert detect_compression(archive) == name
    blocks = list(decompress(in_blocks(archive, stored_size), name, size))
    assert b"".join(blocks) == b"".join(members)
    assert all(len(block) <= size for block in blocks)


@pytest.mark.parametrize("name", COMPRESSORS)
def test_an_archive_cut_anywhere_is_refused(name):
    archive = COMPRESSORS[name](random.Random(0).randbytes(200) * 3)
    for end in range(1, len(archive)):
        with pytest.raises(InputError, match="truncated"):
            list(decompress([archive[:end]], name, 64))


@pytest.mark.parametrize("name", COMPRESSORS)
def test_garbage_after_an_archive_is_refused(name):
    with pytest.raises(InputError):
        list(decompress([COMPRESSORS[name](b"text") + b"and then something else"], name, 64))


def test_a_wrong_gzip_checksum_is_refused():
    archive = bytearray(gzip.compress(b"text" * 100))
    archive[-6] ^= 1
    with pytest.raises(InputError, match="corrupt"):
        list(decompress([bytes(archive)], "gzip", 64))


@given(st.lists(st.text("ab", max_size=25)), st.integers(1, 10), st.booleans())
def test_lines_are_whole_and_only_long_ones_are_dropped(lines, size, last_newline):
    data = "\n".join([*lines, "end"]).encode() + b"\n" * last_newline
    found = []
    for block in whole_lines(in_blocks(data, size), limit=10):
        found += [None] if isinstance(block, LongLine) else block.decode().split("\n")[:-1]
    assert found == [line if len(line) <= 10 else None for line in [*lines, "end"]]


def test_whoever_reads_ahead_of_a_long_line_need_not_reach_its_end():
    blocks = iter([b"aaaa"] * 1000)
    assert next(ahead := whole_lines(blocks, limit=10)) == LongLine(b"aaaa")
    assert [next(ahead), next(ahead)] == [b"", b""]
    assert len(list(blocks)) > 990


@given(
    st.text(), st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"]), st.integers(1, 7)
)
def test_recoding_does_not_depend_on_block_edges(text, encoding, size):
    blocks = in_blocks(f"\ufeff{text}".encode(encoding), size)
    assert b"".join(to_utf8(blocks, encoding, cr_ends_lines=False)) == text.encode()


def test_a_small_file_in_utf16_needs_its_mark():
    assert decode_text("a: 1".encode("utf-16")) == "a: 1"
    with pytest.raises(UnicodeDecodeError, match="byte order mark"):
        decode_text("a: 1".encode("utf-16-le"))


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("4GB", 4 * 10**9),
        ("128MiB", 1 << 27),
        ("1.5 kb", 1500),
        ("1e9", 10**9),
        ("1_000", 1000),
        ("2.5e+09", 25 * 10**8),
        (".5G", 5 * 10**8),
    ],
)
def test_sizes(typed, size):
    assert parse_size(typed, "--size") == size


@pytest.mark.parametrize("typed", ["", "0", "-1", "4 gigs", "1,5GB", "1e99", "5B", "1.5"])
def test_nonsense_sizes_name_the_flag(typed):
    with pytest.raises(UsageError, match="--size"):
        parse_size(typed, "--size")
