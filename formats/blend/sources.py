"""A source's shards, and a fingerprint of them that every rank can afford at start-up."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from dprep.formats import storage
from dprep.formats.errors import DamagedError, DprepError, InputError
from dprep.formats.storage.inputs import sample_checksum
from dprep.formats.tokens import registry
from dprep.formats.tokens.catalog import TokenizerInfo
from dprep.formats.tokens.collection import Provenance, ShardFinder
from dprep.formats.tokens.format import TokenFormat
from dprep.formats.tokens.store import TokenStore


class SourceShard(NamedTuple):
    prefix: str
    provenance: Provenance | None
    fingerprint: str
    stats: dict[str, storage.Stat]
    format: TokenFormat

    @property
    def tokenizer(self) -> TokenizerInfo | None:
        return self.provenance.catalog.tokenizer if self.provenance else None

    def bare_tokenizer_name(self) -> str | None:
        """nanotron's files name their tokenizer, but say nothing of its content."""
        if self.provenance:
            return None if self.tokenizer else self.provenance.catalog.tokenizer_name
        return self.open().tokenizer_name if self.format.names_tokenizer else None

    def open(self) -> TokenStore:
        """Refuses a shard that was replaced since it was fingerprinted."""
        if _stats(self.prefix, self.format) != self.stats:
            raise DamagedError(
                f"{self.prefix} changed while it was in use", "Build the blend again, and restart."
            )
        if self.provenance:
            return self.provenance.open(self.prefix)
        return self.format.open(self.prefix)


@dataclass(frozen=True)
class BlendSource:
    name: str
    shards: list[SourceShard]
    fingerprint: str


def find_source(name: str, paths: Iterable[str], finder: ShardFinder) -> BlendSource:
    try:
        prefixes = [prefix for path in paths for prefix in finder.prefixes(path)]
        shards = [identify_shard(prefix, finder) for prefix in prefixes]
        if not shards:
            raise InputError("it has no shards", "Leave it out, or check its path.")
    except DprepError as error:
        raise type(error)(f"source {name}: {error.message}", error.cure) from error
    fingerprint = storage.checksum_of(*(shard.fingerprint.encode() for shard in shards))
    return BlendSource(name, shards, fingerprint)


def listing_order(source: BlendSource) -> list[int]:
    """Its shards' numbers as Nanoset lists a folder's `.ds` files: `part10` before `part9`."""
    folders: dict[str, int] = {}
    keys = [
        (
            folders.setdefault(folder, len(folders)),
            re.sub(r"(\.ds|_input_ids)?$", ".ds", name, count=1),
        )
        for folder, name in (os.path.split(shard.prefix) for shard in source.shards)
    ]
    return sorted(range(len(keys)), key=keys.__getitem__)


def identify_shard(prefix: str, finder: ShardFinder) -> SourceShard:
    """dprep's shards are known by their manifest's checksums, and others by samples."""
    provenance = finder.provenance(prefix)
    format = provenance.format if provenance else registry.format_of(prefix)
    stats, parts = _stats(prefix, format), []
    for path, found in stats.items():
        recorded = provenance.files.get(path) if provenance else None
        if recorded and recorded.size != found.size:
            raise DamagedError(
                f"{path}: its size is {found.size:,} bytes, not the recorded {recorded.size:,}",
                "Run the command that wrote it again.",
            )
        checksum = recorded.xxh3_128 if recorded else sample_checksum(path, found.size)
        parts.append(f"{found.size} {checksum} ".encode())
    return SourceShard(prefix, provenance, storage.checksum_of(*parts), stats, format)


def _stats(prefix: str, format: TokenFormat) -> dict[str, storage.Stat]:
    stats = {}
    for path in format.files(prefix):
        if not (found := storage.stat(path)):
            raise DamagedError(f"{path} is missing", "Restore it, or tokenize again.")
        stats[path] = found
    return stats
