"""Which of a source's documents are in which split."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise

import msgspec
import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.jit import kernel
from dprep.formats.blend.config import SPLITS, Split
from dprep.formats.blend.ranges import Ranges, merged, ranges_where
from dprep.formats.manifest import Count, Output
from dprep.formats.storage.inputs import plain_name
from dprep.formats.tokens.collection import Provenance, StoredShard
from dprep.formats.tokens.origins import LINE_BITS
from dprep.formats.tokens.store import ENTRIES, Counts, Mask

Hashes = npt.NDArray[np.uint64]

_HASH_BITS = 53
_NO_SALTS, _UNKNOWN = np.zeros(0, np.uint64), np.zeros(ENTRIES, np.int64)


class SplitRule(Struct, frozen=True):
    shares: tuple[Count, Count, Count]
    """Of train, valid and test."""
    hashed: str = ""
    """With `holdout`, a checksum of all that is hashed. Empty if documents are split in order."""
    grown_from: list[Count] = []
    """Its documents before each time that it grew mid-run. Each addition is split by itself."""
    pairs: bool = False
    """Whether documents 2i and 2i + 1 must stay together."""

    def has(self, split: Split) -> bool:
        return self.shares[SPLITS.index(split)] > 0

    def ranges(self, split: Split, documents: int) -> Ranges:
        """Where its documents lie. Under `holdout`, that is anywhere."""
        if self.hashed:
            return merged([(0, documents * self.has(split))])
        low, high = self._edges(split, SPLITS)
        sections, unit = pairwise([0, *self.grown_from, documents]), 1 + self.pairs
        return merged(
            (a + unit * round(low * (b - a) / unit), a + unit * round(high * (b - a) / unit))
            for a, b in sections
        )

    def hash_range(self, split: Split) -> tuple[int, int] | None:
        """Valid and test lie at the two ends, so that either can grow and keep what it had."""
        low, high = self._edges(split, ("valid", "train", "test"))
        return (int(low * 2**_HASH_BITS), int(high * 2**_HASH_BITS)) if self.hashed else None

    def documents(self, split: Split, shards: Sequence[StoredShard], documents: int) -> Ranges:
        if not (hashes := self.hash_range(split)):
            return self.ranges(split, documents)
        found, first, hasher = [], 0, DocumentHasher()
        for block in (block for shard in shards for block in hasher.within(shard, hashes)):
            found += ranges_where(block, first)
            first += len(block)
        return merged(found)

    def _edges(self, split: Split, order: Sequence[Split]) -> tuple[Fraction, Fraction]:
        shares = [Fraction(self.shares[SPLITS.index(each)], sum(self.shares)) for each in order]
        low = sum(shares[: order.index(split)], Fraction(0))
        return low, low + shares[order.index(split)]


class DocumentHasher:
    """Hashes the name of a document's input file and its line, and so reads no tokens.

    Where those are not known, its shard's name and its number there stand in.
    """

    def __init__(self) -> None:
        self._salts: dict[Output, Hashes] = {}

    def within(self, shard: StoredShard, hashes: tuple[int, int]) -> Iterator[Mask]:
        """For each of a shard's documents, whether its hash is in that range."""
        job, first = shard.provenance, 0
        total = job.shards[shard.prefix].documents if job else shard.store.documents
        own, salts = _salt(shard.prefix), self._salts_of(job) if job else _NO_SALTS
        unknown = (_UNKNOWN[: total - at] for at in range(0, total, ENTRIES))
        for places in job.places(shard.prefix) if job else unknown:
            chosen = np.empty(len(places), np.bool_)
            _choose(places, salts, np.array([(own + first) % 2**64, *hashes], np.uint64), chosen)
            yield chosen
            first += len(places)

    def _salts_of(self, job: Provenance) -> Hashes:
        if job.output not in self._salts:
            self._salts[job.output] = np.array([_salt(f.path) for f in job.origin_files], np.uint64)
        return self._salts[job.output]


def hashed_checksum(shards: Sequence[StoredShard]) -> str:
    """The same tokens may have come from other files or lines, and then split another way."""
    parts: list[object] = []
    for shard in shards:
        parts.append(plain_name(shard.prefix))
        if (job := shard.provenance) and (entry := job.shards[shard.prefix]).origins:
            files, lines = job.origin_files, job.files.get(job.output.path(entry.origins))
            own = [file for s in entry.stretches for file in files[s.input : s.input + 1]]
            parts += [plain_name(file.path) for file in own or files]
            parts += lines and lines.xxh3_128, [s.lines_before for s in entry.stretches]
    return storage.checksum_of(msgspec.json.encode(parts))


def _salt(path: str) -> int:
    return int(storage.checksum_of(plain_name(path).encode())[:16], 16)


@kernel
def _choose(places: Counts, salts: Hashes, given: Hashes, chosen: Mask) -> None:
    """`given` is the key of the first document if its place is unknown, and the range."""
    for at in range(len(places)):
        file, line = places[at] >> LINE_BITS, places[at] & ((1 << LINE_BITS) - 1)
        known = line > 0 and 0 <= file < len(salts)
        key = salts[file] + np.uint64(line) if known else given[0] + np.uint64(at)
        key *= np.uint64(0x9E3779B97F4A7C15)  # SplitMix64
        key = (key ^ key >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        key = (key ^ key >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        chosen[at] = given[1] <= key >> np.uint64(64 - _HASH_BITS) < given[2]
