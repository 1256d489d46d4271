"""What the tests of the tokenizer engines share."""

import functools
import os
import random
import sys
import unicodedata

import numpy as np

from dprep.preprocess.tokenizer.engines import AWKWARD
from tests.support import prose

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


PIECES = [
    *(word for text in AWKWARD[:-1] for word in text.split(" ") if len(word) < 40),
    *" \t\n\r\0'.0aZé\u0301\u200d",
    *("  ", "'s", "<s>", "</s>", "<mask>", "[SEP]", "[UNK]", "<|endoftext|>", "<extra_id_0>"),
]


def awkward_texts(count=600, pieces=()):
    rng = random.Random(0)
    mixes = ["".join(rng.choices([*PIECES, *pieces], k=rng.randint(1, 12))) for _ in range(count)]
    return [*AWKWARD, *mixes, "", "x" * 20_000, " " * 20_000, " ".join(prose(600))]


@functools.cache
def unicode_sweep():
    context = "a{0}'s 1{0}2  {0}e{0}\u0301\u0323 '{0}t{0}The'{0}e'l{0}x\n\n{0}"
    return list(map(context.format, swept_characters()))


def rows_of(encoded):
    return [row.tolist() for row in np.split(encoded.ids, np.cumsum(encoded.lengths)[:-1])]


def assert_same_ids(engine, texts, expected_of):
    """`expected_of` gives the ids of a list of texts."""
    for start in range(0, len(texts), 20_000):
        batch = texts[start : start + 20_000]
        pairs = zip(batch, rows_of(engine.encode(batch)), expected_of(batch), strict=True)
        assert [text for text, found, expected in pairs if found != expected][:3] == []
