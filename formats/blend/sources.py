"""A source's shards, and a fingerprint of them that every rank can afford at start-up."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dprep.formats import storage
from dprep.formats.blend.catalog import SourceEntry
from dprep.formats.blend.config import Split
from dprep.formats.errors import DamagedError, DprepError, InputError
from dprep.formats.storage.inputs import sample_checksum
from dprep.formats.tokens import nanotron, registry
from dprep.formats.tokens.collection import ShardFinder, StoredShard
from dprep.formats.tokens.store import TOKENS, TokenStore


class SourceShard(StoredShard):
    """A shard, with what its files were when it was fingerprinted."""

    def __init__(self, prefix: str, finder: ShardFinder) -> None:
        super().__init__(prefix, finder.provenance(prefix))
        self.stats = self._current_stats()
        files = (self._identify(path, found.size) for path, found in self.stats.items())
        self.fingerprint = storage.checksum_of(*files)

    @property
    def documents(self) -> int:
        """Only a shard without a manifest is opened for this."""
        return (self.provenance.shards[self.prefix] if self.provenance else self.open()).documents

    def open(self) -> TokenStore:
        """Unlike `store`, this keeps nothing, and refuses a shard that has been replaced."""
        if self._current_stats() != self.stats:
            raise DamagedError(
                f"{self.prefix} changed while it was in use", "Build the blend again, and restart."
            )
        return (self.provenance or self.format).open(self.prefix)

    def _current_stats(self) -> dict[str, storage.Stat]:
        stats = {}
        for path in self.format.files(self.prefix):
            if not (found := storage.stat(path)):
                raise DamagedError(f"{path} is missing", "Restore it, or tokenize again.")
            stats[path] = found
        return stats

    def _identify(self, path: str, size: int) -> bytes:
        """dprep's files are known by their manifest's checksums, and others by samples."""
        recorded = self.provenance.files.get(path) if self.provenance else None
        if recorded and recorded.size != size:
            raise DamagedError(
                f"{path}: its size is {size:,} bytes, not the recorded {recorded.size:,}",
                "Run the command that wrote it again.",
            )
        return f"{size} {recorded.xxh3_128 if recorded else sample_checksum(path, size)} ".encode()


@dataclass(frozen=True)
class BlendSource:
    name: str
    shards: list[SourceShard]
    fingerprint: str
    """Empty if the source is only for evaluation."""
    valid: "BlendSource | None" = None

    @classmethod
    def of(cls, name: str, shards: list[SourceShard]) -> "BlendSource":
        checksums = [shard.fingerprint.encode() for shard in shards]
        return cls(name, shards, storage.checksum_of(*checksums) if shards else "")

    @property
    def is_gone(self) -> bool:
        return bool(self.fingerprint) and not self.shards

    @property
    def all_shards(self) -> list[SourceShard]:
        return self.shards + (self.valid.shards if self.valid else [])

    def data_for(self, split: Split) -> "BlendSource":
        return self.valid if split == "valid" and self.valid else self

    def starting_with(self, entry: SourceEntry) -> "BlendSource | None":
        """With the shards that a blend drew from first, if they are all still there."""
        count = len(entry.shard_documents)
        if BlendSource.of("", self.shards[:count]).fingerprint == entry.fingerprint:
            return self
        rest: dict[str, list[SourceShard]] = {}
        for shard in reversed(self.shards):
            rest.setdefault(shard.fingerprint, []).append(shard)
        old = [rest[part.content].pop() for part in entry.parts[:count] if rest.get(part.content)]
        if BlendSource.of("", old).fingerprint != entry.fingerprint:
            return None
        taken = set(map(id, old))
        shards = old + [shard for shard in self.shards if id(shard) not in taken]
        return replace(BlendSource.of(self.name, shards), valid=self.valid)

    def as_in(self, entry: SourceEntry) -> "BlendSource | None":
        """Without the shards that it has gained since."""
        grown = self.starting_with(entry)
        return grown and BlendSource.of(self.name, grown.shards[: len(entry.shard_documents)])


def find_source(name: str, paths: Sequence[str], finder: ShardFinder) -> BlendSource:
    try:
        prefixes = [prefix for path in paths for prefix in finder.prefixes(path)]
        shards = [SourceShard(prefix, finder) for prefix in prefixes]
        if paths and not shards:
            raise InputError("it has no shards", "Leave it out, or check its path.")
    except DprepError as error:
        raise type(error)(f"source {name}: {error.message}", error.cure) from error
    return BlendSource.of(name, shards)


def listing_order(source: BlendSource) -> list[int]:
    """Its shards' numbers as Nanoset would list them in its own format: `part10` before `part9`."""
    endings = [format.prefix("", TOKENS) for format in registry.FORMATS.values()]
    folders: dict[str, int] = {}
    keys = []
    for folder, name in (os.path.split(shard.prefix) for shard in source.shards):
        stem = min(map(name.removesuffix, endings), key=len)
        listed = nanotron.FORMAT.prefix(stem, TOKENS)
        keys.append((folders.setdefault(folder, len(folders)), listed))
    return sorted(range(len(keys)), key=keys.__getitem__)
