"""What the tests of the tokenizer engines share."""

import functools
import os
import sys
import unicodedata

SWEEP_SEED = int(os.environ.get("FULL_SWEEP", 0))
"""FULL_SWEEP=1, 2, ... sweeps every code point, each number with other vocabularies."""


@functools.cache
def swept_characters():
    """Each code point where Unicode's properties change, or all of them for a full sweep."""
    chars = [*map(chr, range(0xD800)), *map(chr, range(0xE000, sys.maxunicode + 1))]
    if SWEEP_SEED:
        return chars
    kinds = list(
        zip(map(unicodedata.category, chars), map(unicodedata.combining, chars), strict=True)
    )
    return [char for n, char in enumerate(chars) if n % 499 == 0 or kinds[n] != kinds[n - 1]]


def byte_level(**settings):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True} | settings
