"""A source's shards, and a fingerprint of them that every rank can afford at start-up."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from dprep.formats import storage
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


def find_source(name: str, paths: Iterable[str], finder: ShardFinder) -> BlendSource:
    try:
        prefixes = [prefix for path in paths for prefix in finder.prefixes(path)]
        shards = [SourceShard(prefix, finder) for prefix in prefixes]
        if not shards:
            raise InputError("it has no shards", "Leave it out, or check its path.")
    except DprepError as error:
        raise type(error)(f"source {name}: {error.message}", error.cure) from error
    fingerprint = storage.checksum_of(*(shard.fingerprint.encode() for shard in shards))
    return BlendSource(name, shards, fingerprint)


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
