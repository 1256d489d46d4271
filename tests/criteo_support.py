"""Generated click logs, and what torchrec itself makes of them."""

import functools
import random
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support import write

HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
PARTS = "dense", "sparse", "labels"
TABLE_SIZES = [1000, 3, 1, 40_000, *range(50, 58), 900, *range(59, 72)]
MULTI_HOT_SIZES = [3, 2, 1, 12, *(1 + n % 3 for n in range(22))]


class Arrays(NamedTuple):
    dense: np.ndarray
    sparse: np.ndarray
    labels: np.ndarray


@functools.cache
def torchrec_criteo():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torchrec.datasets import criteo
    return criteo


def click_rows(count, seed=0, lowest=-1):
    """Rows of 40 strings. Columns range from a few values to nearly all distinct."""
    rng = random.Random(seed)

    def integer():
        return "" if rng.random() < 0.2 else str(int(10 ** rng.uniform(-1, 6)))

    def hashed(column):
        rank = rng.randrange(2 + 3 ** (column % 13))
        return "" if rng.random() < 0.1 else f"{(rank + 1) * 0x9E3779B1 % 2**32:08x}"

    rows = [
        [str(int(rng.random() < 0.3)), *(integer() for _ in range(13)), *map(hashed, range(26))]
        for _ in range(count)
    ]
    rows[0][2] = str(lowest)
    return rows


def text_of(rows, delimiter="\t", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def write_days(folder, counts):
    return [write(folder / f"day_{n}", text_of(click_rows(c, n))) for n, c in enumerate(counts)]


def load(folder, name):
    return Arrays(*(np.load(folder / f"{name}_{part}.npy") for part in PARTS))


def assert_same(ours, theirs):
    """Dense values may differ in the last bit, since torchrec's depend on the CPU."""
    assert ours.dense.dtype == theirs.dense.dtype == np.float32
    np.testing.assert_array_max_ulp(ours.dense, theirs.dense, 1)
    np.testing.assert_array_equal(ours.sparse, theirs.sparse)
    np.testing.assert_array_equal(ours.labels, theirs.labels, strict=True)


def torchrec_raw(paths, folder, dataset="criteo_1tb"):
    folder.mkdir(parents=True)
    for path in paths:
        files = (str(folder / f"{Path(path).stem}_{part}.npy") for part in PARTS)
        torchrec_criteo().BinaryCriteoUtils.tsv_to_npys(str(path), *files, dataset)
    return folder


def torchrec_contiguous(paths, folder, min_count=0):
    torchrec_raw(paths, folder)
    sparse = [str(folder / f"{path.stem}_sparse.npy") for path in paths]
    utils = torchrec_criteo().BinaryCriteoUtils
    utils.sparse_to_contiguous(sparse, str(folder), min_count, output_file_suffix=".npy")
    return folder


def torchrec_shuffled(source, counts, folder, seed=0):
    folder.mkdir()
    utils, rows = torchrec_criteo().BinaryCriteoUtils, dict(enumerate(counts[:-1]))
    utils.shuffle(str(source), str(source), str(folder), rows, days=len(counts), random_seed=seed)
    return folder


def data_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.np[yz]")}
