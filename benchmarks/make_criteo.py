"""Write a synthetic day shaped like Criteo Terabyte's: `make_criteo OUT ROWS SEED`.

The cardinalities are the published ones, and the rates of missing values are estimates. A rank's
hash does not depend on the seed, so days share a vocabulary as real ones do.
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np

# fmt: off
CARDINALITIES = [
    227605432, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 130229467, 3067956, 405282, 10,
    2209, 11938, 155, 4, 976, 14, 292775614, 40790948, 187188510, 590152, 12973, 108, 36,
]
IDS_MISSING = [
    0.04, 0, 0, 0, 0, 0, 0, 0, 0, 0.04, 0.04, 0, 0,
    0.36, 0, 0.36, 0.36, 0, 0, 0.04, 0.04, 0.04, 0.36, 0, 0, 0,
]
# fmt: on
INTEGERS_MISSING = [0.17, 0.10, 0.24, 0.34, 0.04, 0.10, 0.03, 0, 0, 0.10, 0.04, 0.02, 0.24]
MEDIANS = [9, 180, 4, 35, 5, 0.3, 0.1, 8, 6, 0.4, 2, 4500, 4]
COLUMN_WITH_MINUS_ONE = 7
CLICK_RATE = 0.033
BLOCK_ROWS = 20_000

HEX4 = np.frombuffer("".join(f"{i:04x}" for i in range(1 << 16)).encode(), "<u4")
DEC4 = np.frombuffer("".join(f"{i:04d}" for i in range(10_000)).encode(), "<u4")


def scramble(x: np.ndarray) -> np.ndarray:
    """A bijection on uint32, so that distinct ranks stay distinct."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def block(rng: np.random.Generator, rows: int) -> bytes:
    """Every field gets eight bytes, and the zero bytes are dropped at the end."""
    halves = np.zeros((40, rows, 2), "<u4")
    words = halves.view("<u8")[..., 0]
    words[0] = ord("0") + (rng.random(rows) < CLICK_RATE)
    missing = cache(lambda rate: rng.random(rows) < rate)  # fields go missing in groups

    for column, median in enumerate(MEDIANS):
        field = 1 + column
        values = np.minimum(median * np.exp(1.5 * rng.standard_normal(rows)), 99_999_999)
        values = values.astype(np.int64)
        halves[field, :, 0], halves[field, :, 1] = DEC4[values // 10_000], DEC4[values % 10_000]
        digits = 1 + np.searchsorted(10 ** np.arange(1, 8), values, side="right")
        words[field] >>= (8 * (8 - digits)).astype(np.uint64)
        if column == COLUMN_WITH_MINUS_ONE:
            words[field, rng.random(rows) < 0.1] = int.from_bytes(b"-1", "little")
        words[field, missing(float(INTEGERS_MISSING[column]))] = 0
    for column, cardinality in enumerate(CARDINALITIES):
        field, power = 14 + column, 1 - (1.05 if cardinality > 1_000_000 else 1.15)
        ranks = (1 + rng.random(rows) * ((cardinality + 1.0) ** power - 1)) ** (1 / power)
        ranks = np.minimum(ranks, cardinality).astype(np.uint32)
        hashes = scramble(ranks + np.uint32((column + 1) * 0x9E3779B1 & 0xFFFFFFFF))
        halves[field, :, 0], halves[field, :, 1] = HEX4[hashes >> 16], HEX4[hashes & 0xFFFF]
        words[field, missing(float(IDS_MISSING[column]))] = 0
    cells = np.empty((rows, 40), [("text", "<u8"), ("end", "u1")])
    cells["text"], cells["end"] = words.T, ord("\t")
    cells["end"][:, -1] = ord("\n")
    return cells.tobytes().translate(None, b"\0")


def write_day(path: Path, rows: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    with open(path, "wb") as file:
        for start in range(0, rows, BLOCK_ROWS):
            file.write(block(rng, min(BLOCK_ROWS, rows - start)))


if __name__ == "__main__":
    write_day(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
