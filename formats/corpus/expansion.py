"""How much Parquet and Arrow data will unpack to, read from its headers beforehand.

pyarrow unpacks a page or a batch whole, however large, and tells neither size.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any

from dprep.formats.base.units import MIB, format_size
from dprep.formats.corpus.parquet_headers import pages_of
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.errors import InputError

ALWAYS_ALLOWED = ReadOptions().max_record_size
MAX_RATIO = 200
"""Text packs about fivefold, and even padded ids far less than this."""


def check_expansion(what: str, stored: int, unpacked: int, options: ReadOptions | None) -> None:
    """`options` is None for a command that has no limit on a record to raise."""
    if unpacked > max(allowed := _allowed(options), MAX_RATIO * stored):
        flag = " To read it as it is, raise --max-record-size to that size." if options else ""
        raise InputError(
            f"a {what} of {format_size(stored)} would unpack to {format_size(unpacked)}. "
            f"The limit is {format_size(allowed)}, or {MAX_RATIO} times its size",
            f"If the file is sound, save it in smaller pages or batches.{flag}",
        )


def _allowed(options: ReadOptions | None) -> int:
    return max(ALWAYS_ALLOWED, options.max_record_size if options else 0)


def check_pages(file: IO[bytes], columns: Iterable[Any], options: ReadOptions | None = None) -> int:
    """Check a highly compressed column page by page, since it may only be repetitive.

    Returns the bytes that one row of such columns may take, going by their densest pages.
    """
    row_bytes = 0
    for column in columns:
        stored, unpacked = column.total_compressed_size, column.total_uncompressed_size
        if unpacked <= max(_allowed(options), MAX_RATIO * stored):
            continue
        widest = 0
        try:
            for page in pages_of(file, column):
                check_expansion("page", page.stored, page.unpacked, options)
                widest = max(widest, page.unpacked // max(1, page.values))
        except ValueError:
            check_expansion("row group", stored, unpacked, options)
        row_bytes += widest
    return row_bytes


def dictionary_bytes(file: IO[bytes], columns: Iterable[Any]) -> int:
    """The size of a row group's dictionary pages, which no row of repeated values exceeds."""
    total = 0
    for column in columns:
        if column.total_uncompressed_size < 4 * MIB:  # not worth a read
            total += column.total_uncompressed_size
        elif column.has_dictionary_page and column.dictionary_page_offset > 0:
            with suppress(ValueError, StopIteration):  # damage is for pyarrow to name
                total += next(pages_of(file, column)).unpacked
    return total
