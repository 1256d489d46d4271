"""A request's sources, opened, with the weights that they have through the run."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate

from dprep.formats.blend.built import BlendRequest, StoredBlend, cached_blends
from dprep.formats.blend.catalog import SourceEntry
from dprep.formats.blend.config import MAX_SOURCES, SPLITS, Split
from dprep.formats.blend.ranges import Ranges, merged
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.steering import Phase
from dprep.formats.errors import ConfigError, DamagedError
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.blending.continued import ContinuedBlend
from dprep.preprocess.blending.documents import DocumentSlice


@dataclass(frozen=True)
class OpenedSources:
    request: BlendRequest
    continued: ContinuedBlend | None
    sources: list[BlendSource]
    """Those of the continued blend keep their numbers, even if the config no longer has them."""
    stores: list[list[TokenStore]]

    @classmethod
    def of(cls, request: BlendRequest) -> "OpenedSources":
        sources = request.sources
        if continued := ContinuedBlend.of(request):
            continued.require_same_data(request)
            earlier = continued.blend.current_sources(sources, needed=False)
            names = {source.name for source in earlier}
            sources = earlier + [source for source in sources if source.name not in names]
        if len(sources) > MAX_SOURCES:
            raise ConfigError(f"with the continued blend's, there are over {MAX_SOURCES:,} sources")
        return cls(request, continued, sources, list(map(_open, sources)))

    @property
    def earlier_entries(self) -> list[SourceEntry]:
        return self.continued.blend.catalog.sources if self.continued else []

    @cached_property
    def cached(self) -> list[StoredBlend]:
        return list(cached_blends(self.request.config.cache_dir))

    @cached_property
    def phases(self) -> list[Phase]:
        """Those that come after the continued blend's `after_step`."""
        config, past = self.request.config, self.continued.past if self.continued else 0
        if config.steering.phases:
            return [phase for phase in config.steering.phases if phase.end > past]
        sizes = {
            source.name: sum(store.tokens for store in stores)
            for source, stores in zip(self.sources, self.stores, strict=True)
        }
        total = sum(sizes[source.name] for source in config.sources)
        weights = {
            source.name: Fraction(sizes[source.name], total)
            if source.weight is None
            else source.weight
            for source in config.sources
        }
        return [Phase(config.samples, {name: weight for name, weight in weights.items() if weight})]

    @cached_property
    def weights(self) -> list[Fraction]:
        """Each source's share of those phases together."""
        start = past = self.continued.past if self.continued else 0
        samples = dict.fromkeys((source.name for source in self.sources), Fraction(0))
        for phase in self.phases:
            for name, weight in phase.weights.items():
                samples[name] += weight * (phase.end - start)
            start = phase.end
        return [count / (start - past) for count in samples.values()]

    def excluded(self, number: int) -> Ranges:
        """A source's excluded documents, with those that the continued blend excluded."""
        own = self.request.excluded.documents.get(self.sources[number].name, [])
        earlier = self.earlier_entries
        return merged(own + (earlier[number].excluded if number < len(earlier) else []))

    def seed(self, number: int, *purpose: str | int) -> list[int]:
        parts = [self.request.config.seed, self.sources[number].name, *purpose]
        digest = hashlib.sha256(json.dumps(parts).encode()).digest()
        return [int.from_bytes(digest[at : at + 4], "little") for at in range(0, len(digest), 4)]

    def splits(self) -> Iterator[tuple[Split, Fraction, Fraction]]:
        """Each split that has a share, with where that starts and ends."""
        edges = [Fraction(0), *accumulate(self.request.config.split)]
        for split, low, high in zip(SPLITS, edges, edges[1:], strict=False):
            if high > low:
                yield split, low, high

    def slices(self, number: int, low: Fraction, high: Fraction) -> list[DocumentSlice]:
        """The part of a source's documents from share `low` to share `high`."""
        stores, shards = self.stores[number], self.sources[number].shards
        documents = sum(store.documents for store in stores)
        first, last = round(low * documents), round(high * documents)
        slices, before = [], 0
        for shard, store in enumerate(stores):
            start, end = max(0, first - before), min(store.documents, last - before)
            if start < end:
                tokens = store.tokens_before(end) - store.tokens_before(start)
                slices.append(DocumentSlice(shards[shard].prefix, shard, start, end, tokens))
            before += store.documents
        return slices


def _open(source: BlendSource) -> list[TokenStore]:
    try:
        stores = [shard.open() for shard in source.shards]
    except DamagedError as error:
        raise DamagedError(f"source {source.name}: {error.message}", error.cure) from error
    if floats := next((store for store in stores if store.dtype.kind == "f"), None):
        problem = f"{floats.data_path} holds {floats.dtype.name} values, not token ids"
        raise ConfigError(f"source {source.name}: {problem}", "Leave it out.")
    if stores and not any(store.tokens for store in stores):
        raise ConfigError(f"source {source.name} is empty: it holds no token ids")
    return stores
