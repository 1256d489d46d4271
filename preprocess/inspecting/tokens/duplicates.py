"""Find duplicate documents, and held-out ones that are also trained on, in bounded memory.

Each document becomes a record with a 126-bit hash of its ids. Records are sorted, merged and
spilled to disk a batch at a time. Then each range of hashes is gathered from all the batches.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash

from dprep.formats import storage
from dprep.formats.blend.config import SPLITS, Split
from dprep.formats.findings import PLACES_KEPT, Finding, Location
from dprep.formats.tokens.store import ENTRIES, TokenStore, runs_of
from dprep.preprocess.inspecting.inspection import InspectedShard, Inspection

DEEP_CHECKS = "duplicates", "held-out documents"
MIN_BATCH = 1 << 10
"""The records that are sorted at a time, however little `--memory` is."""
HASH_TOKENS = 1 << 20
"""The most tokens that are read at a time for hashing."""

Records = npt.NDArray[Any]

# The lowest two bits of `low` hold the split. `second` is -1 for a document without a copy.
_RECORD = np.dtype(
    [("high", "u8"), ("low", "u8"), ("copies", "i8"), ("first", "i8"), ("second", "i8")]
)
_SPLIT_BITS = np.uint64(3)
_BYTES_PER_RECORD = 8 * _RECORD.itemsize  # with the copies that sorting makes, and room to spare
_SPLIT_NAMES: dict[str, Split] = {
    **{split: split for split in SPLITS},
    **dict.fromkeys(["val", "validation", "dev", "eval"], SPLITS[1]),
}


class SplitDocuments(NamedTuple):
    """A range of a shard's documents that all belong to one split."""

    shard: InspectedShard
    documents: range
    split: Split


def splits_by_name(shards: list[InspectedShard]) -> list[SplitDocuments]:
    """Outside a blend, a word such as `valid` in a path gives its split, unless all share it."""
    folders = [shard.prefix.split("/")[:-1] for shard in shards]
    common = len([*takewhile(lambda names: len({*names}) == 1, zip(*folders, strict=False))])
    parts = []
    for shard in {shard.prefix: shard for shard in shards}.values():
        words = re.findall("[a-z]+", shard.prefix.split("/", common)[-1].lower())
        split = next((_SPLIT_NAMES[w] for w in reversed(words) if w in _SPLIT_NAMES), SPLITS[0])
        parts.append(SplitDocuments(shard, range(shard.store.documents), split))
    return parts


def find_duplicates(parts: list[SplitDocuments], inspection: Inspection) -> list[Finding]:
    parts = [part for part in parts if part.documents and part.shard.store.dtype.kind != "f"]
    firsts = [0, *accumulate(len(part.documents) for part in parts)]
    batch = max(MIN_BATCH, inspection.memory // _BYTES_PER_RECORD)
    repeats, leaks = _FirstPairs(), _FirstPairs()
    with closing(storage.Spill()) as spill:
        hashed = _hash_documents(parts, min(batch, ENTRIES) // 2, inspection)
        for records in _by_hash(hashed, batch, -(-firsts[-1] // batch), spill):
            repeated = records[records["copies"] > 1]
            repeats.add(repeated["second"], repeated["first"], repeated["copies"] - 1)
            # Training sorts first, and validation may stand between it and test.
            for gap in (1, 2):
                train, held = records[:-gap], records[gap:]
                same = (train["high"] == held["high"]) & (
                    train["low"] == held["low"] & ~_SPLIT_BITS
                )
                leaks.add(held["first"][same], train["first"][same], held["copies"][same])

    def finding(rule: str, what: str, pairs: _FirstPairs) -> Finding:
        places, clauses = [], []
        for pair in pairs.kept.tolist():
            (file, document, copy), (*_, original) = (_locate(parts, firsts, n) for n in pair)
            places.append(Location(document, expected=original, file=file))
            clauses.append(f"{copy} is the same as {original}")
        return Finding(
            rule=rule,
            file=places[0].file or "",
            message=f"{what}: {pairs.count:,}. " + "; ".join(clauses[:3]),
            severity="warning",
            count=pairs.count,
            unit="document",
            position=places[0].position,
            expected=places[0].expected,
            places=places,
        )

    results = [
        ("duplicates", "exact duplicate documents", repeats),
        ("leakage", "validation or test documents that are also in training", leaks),
    ]
    return [finding(*each) for each in results if each[2].count]


class _FirstPairs:
    """A count, and the first few pairs of a copy and its original."""

    def __init__(self) -> None:
        self.count = 0
        self.kept = np.empty((0, 2), np.int64)

    def add(self, copies: Records, originals: Records, counts: Records) -> None:
        self.count += int(counts.sum())
        pairs = np.concatenate([self.kept, np.column_stack([copies, originals])])
        self.kept = pairs[np.argsort(pairs[:, 0])[:PLACES_KEPT]]


def _locate(parts: list[SplitDocuments], firsts: list[int], number: int) -> tuple[str, int, str]:
    at = bisect_right(firsts, number) - 1
    shard, document = parts[at].shard, parts[at].documents[number - firsts[at]]
    file = shard.store.data_path
    return file, document, f"document {document} of {file}{shard.origin_note(document)}"


def _hash_documents(
    parts: list[SplitDocuments], size: int, inspection: Inspection
) -> Iterator[Records]:
    """Up to `size` records at a time, in the documents' order. Empty documents have none."""
    stored = [(shard.store, span, split) for shard, span, split in parts]
    dtypes = {store.dtype for store, _, _ in stored}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.int64)
    total = sum(
        (store.tokens_before(span.stop) - store.tokens_before(span.start)) * store.dtype.itemsize
        for store, span, _ in stored
    )
    number = 0
    with inspection.stage("duplicates", total):
        for store, span, split in stored:
            for first in span[::size]:
                offsets = store.offsets(first, min(first + size, span.stop))
                digests = bytearray()
                for low, high in runs_of(offsets, HASH_TOKENS):
                    digests += _digests(store, offsets[low : high + 1].tolist(), dtype)
                records = np.empty(len(offsets) - 1, _RECORD)
                records["high"], low_half = np.frombuffer(digests, np.uint64).reshape(-1, 2).T
                records["low"] = low_half & ~_SPLIT_BITS | np.uint64(SPLITS.index(split))
                records["first"] = np.arange(number, number := number + len(records))
                records["copies"], records["second"] = 1, -1
                inspection.progress.advance(int(offsets[-1] - offsets[0]) * store.dtype.itemsize)
                yield records[np.diff(offsets) > 0]


def _digests(store: TokenStore, offsets: list[int], dtype: np.dtype[Any]) -> bytes:
    start, end = offsets[0], offsets[-1]

    def read(low: int, high: int) -> bytes:
        width = store.dtype.itemsize
        data = storage.read(store.data_path, low * width, (high - low) * width)
        as_stored = store.dtype == dtype and not store.id_shift
        return data if as_stored else store.ids(data).astype(dtype).tobytes()

    if end - start > HASH_TOKENS:  # only a single document can be so long
        state = xxhash.xxh3_128()
        for low in range(start, end, HASH_TOKENS):
            state.update(read(low, min(low + HASH_TOKENS, end)))
        return state.digest()
    data, cuts = read(start, end), [(offset - start) * dtype.itemsize for offset in offsets]
    return b"".join([xxhash.xxh3_128_digest(data[low:high]) for low, high in pairwise(cuts)])


def _by_hash(
    hashed: Iterator[Records], batch: int, ranges: int, spill: storage.Spill
) -> Iterator[Records]:
    """Merged records, one range of hashes at a time. Merging before spilling bounds a range."""
    edges = np.array([(number << 64) // ranges for number in range(ranges)], np.uint64)
    cuts, spilled = [], 0
    for records in map(_merge_equal, _batched(hashed, batch)):
        if ranges == 1:
            yield records
            return
        spill.write(records.view(np.uint8))
        cuts.append(spilled + np.append(np.searchsorted(records["high"], edges), len(records)))
        spilled += len(records)
    size = _RECORD.itemsize
    for number in range(ranges):
        spans = (own[number : number + 2].tolist() for own in cuts)
        gathered = b"".join(spill.read(low * size, (high - low) * size) for low, high in spans)
        yield _merge_equal(np.frombuffer(gathered, _RECORD))


def _batched(blocks: Iterator[Records], batch: int) -> Iterator[Records]:
    held, filled = np.empty(batch, _RECORD), 0  # its pages are touched only as they are filled
    for block in blocks:
        if filled + len(block) > batch:
            yield held[:filled]
            filled = 0
        held[filled : (filled := filled + len(block))] = block
    yield held[:filled]


def _merge_equal(records: Records) -> Records:
    """One record for each hash and split, sorted. Equal ones must come in the documents' order."""
    if not len(records):
        return records
    records = records[np.lexsort((records["low"], records["high"]))]
    high, low = records["high"], records["low"]
    starts = np.flatnonzero(np.append(True, (high[1:] != high[:-1]) | (low[1:] != low[:-1])))
    merged = records[starts]
    merged["copies"] = np.add.reduceat(records["copies"], starts)
    newly_repeated = (merged["second"] < 0) & (merged["copies"] > 1)
    merged["second"][newly_repeated] = records["first"][starts[newly_repeated] + 1]
    return merged
