"""Sizes and counts, as people type and read them."""

import re
from collections.abc import Sequence
from fractions import Fraction

from dprep.formats.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
UNLIMITED = (1 << 53) - 1
"""The free space of an object store, as the largest number that JSON keeps exact."""

_SIZE = re.compile(r"(.*[\d.])\s*(?:([kmgt])(i?))?(b?)")
_NUMBER = re.compile(r"\+?([\d_]{0,40}\.?\d{0,30}(?:e[-+]?\d{1,2})?) ?([kmbgt%]?)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3}){1,6}")
_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def parse_number(text: str) -> Fraction | None:
    """Exactly as typed: `0.7`, `70%`, `1_000`, `1e9` or `5B`. Never negative."""
    match = _NUMBER.fullmatch(text.strip().lower())
    digits, unit = match.groups() if match else ("", "")
    try:
        return Fraction(digits.replace("_", "")) * _FACTORS.get(unit, Fraction(1, 100))
    except ValueError:
        return None


def parse_count(text: str) -> int | None:
    """A whole number. It may be written `1,000`, since the comma cannot be a decimal mark."""
    number = parse_number(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    return int(number) if number is not None and number.denominator == 1 else None


def parse_size(size: int | str, flag: str) -> int:
    """Bytes in `4GB` (powers of 1000), `128MiB` (powers of 1024), `1e9` or a plain number."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if match and (number := parse_number(match[1])):
        _, prefix, binary, in_bytes = match.groups()
        if in_bytes and not prefix and number < 1000:  # `5B` is five billion wherever it is a count
            cure = f"Write {match[1]} for bytes, or {match[1]}GB."
            raise UsageError(f"{flag} {size}: B could mean bytes or billions", cure)
        value = number * (1024 if binary else 1000) ** (" kmgt".index(prefix or " "))
        if 1 <= value < 1 << 62 and (prefix or value.denominator == 1):
            return int(value)
    raise UsageError(f"{flag} {size}: expected a positive size, such as 4GB or 128MiB")


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def name_files(paths: Sequence[str]) -> str:
    named, more = ", ".join(paths[:3]), len(paths) - 3
    return f"{named} and {count_of(more, 'other file')}" if more > 0 else named
