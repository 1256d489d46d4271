"""Sizes and counts, as people type and read them."""

import re
from decimal import Decimal

from dprep.formats.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
UNLIMITED = (1 << 53) - 1
"""The free space of an object store, as the largest number that JSON keeps exact."""

_SIZE = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:e\d{1,2})?)\s*(?:([kmgt])(i?))?b?")


def parse_size(size: int | str, flag: str) -> int:
    """Bytes in `4GB` (powers of 1000), `128MiB` (powers of 1024), `1e9` or a plain number."""
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        if 0 < (value := int(Decimal(number) * (1024 if binary else 1000) ** power)) < 1 << 62:
            return value
    raise UsageError(f"{flag} {size}: expected a positive size, such as 4GB or 128MiB")


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
