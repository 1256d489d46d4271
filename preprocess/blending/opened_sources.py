"""A request's sources, opened, with the weights that they have through the run."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Self

from dprep.formats.blend.built import BlendRequest, StoredBlend, cached_blends
from dprep.formats.blend.catalog import SourceEntry
from dprep.formats.blend.config import BlendConfig, Split, whole_shares
from dprep.formats.blend.exclusions import find_excluded
from dprep.formats.blend.ranges import Ranges, intersect, merged, without
from dprep.formats.blend.source_config import MAX_SOURCES, SourceConfig
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.splits import SplitRule, hashed_checksum
from dprep.formats.blend.timeline import Phase, Weights
from dprep.formats.errors import ConfigError, DamagedError
from dprep.formats.tokens.collection import hold_pairs
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.blending.continued import ContinuedBlend
from dprep.preprocess.blending.documents import DocumentSlice, StreamDocuments
from dprep.preprocess.blending.epochs import ConcatEpochs, PackedEpochs
from dprep.preprocess.blending.stream_task import Epochs


@dataclass(frozen=True)
class OpenedSources:
    request: BlendRequest
    continued: ContinuedBlend | None
    sources: list[BlendSource]
    """Those of the continued blend keep their numbers, even if the config no longer has them."""
    stores: list[list[TokenStore]]
    valid_stores: list[list[TokenStore]]
    budget_weights: Weights | None = None
    """In place of the sources' own, once their budgets are worked out."""
    _epochs: dict[tuple[int, Split, bool], Epochs] = field(default_factory=dict)
    cached: list[StoredBlend] = field(default_factory=list)
    """The cache's other blends, and this one if it is built."""

    @classmethod
    def of(cls, request: BlendRequest) -> Self:
        sources = request.sources
        if continued := ContinuedBlend.of(request):
            if (sources := continued.old_shards_first(sources)) != request.sources:
                request = replace(request, excluded=find_excluded(request.config, sources))
            stated = {source.name: source for source in sources}
            earlier = continued.blend.current_sources(sources, needed=False)
            sources = [stated.pop(s.name, replace(s, valid=None)) for s in earlier]
            sources += stated.values()
        if len(sources) > MAX_SOURCES:
            raise ConfigError(f"with the continued blend's, there are over {MAX_SOURCES:,} sources")
        valid = [_open(source.valid) if source.valid else [] for source in sources]
        cached = list(cached_blends(request.config.cache_dir))
        return cls(request, continued, sources, list(map(_open, sources)), valid, cached=cached)

    @property
    def config(self) -> BlendConfig:
        return self.request.config

    @property
    def earlier_entries(self) -> list[SourceEntry]:
        return self.continued.blend.catalog.sources if self.continued else []

    @property
    def past(self) -> int:
        return self.continued.past if self.continued else 0

    @cached_property
    def stated(self) -> list[SourceConfig | None]:
        """None for a source that only the continued blend has."""
        by_name = {source.name: source for source in self.config.sources}
        return [by_name.get(source.name) for source in self.sources]

    def document_count(self, number: int) -> int:
        return sum(store.documents for store in self.stores[number])

    def tokens(self, number: int) -> int:
        return sum(store.tokens for store in self.stores[number])

    @cached_property
    def own_weights(self) -> Weights:
        """Of the sources without a budget: as stated, or by size."""
        stated = {
            source.name: (source.weight, self.tokens(number))
            for number, source in enumerate(self.stated)
            if source and source.paths and not source.budget
        }
        largest = max((size for _, size in stated.values()), default=0)
        temperature = self.config.temperature or Fraction(1)
        weights = {
            name: _tempered(size, largest, temperature) if weight is None else weight
            for name, (weight, size) in stated.items()
        }
        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items() if weight}

    @cached_property
    def phases(self) -> list[Phase]:
        """Those that come after the continued blend's `after_step`, as far as weights differ."""
        config, own = self.config, self.budget_weights or self.own_weights
        timeline = config.timeline
        assert timeline
        phases: list[Phase] = []
        for phase, step in zip(config.steering.phases, timeline.ends, strict=False):
            if (end := min(timeline.samples, timeline.steps.consumed_by(step))) > self.past:
                if not phase.weights and phases and phases[-1].weights is own:
                    phases.pop()
                phases.append(Phase(end, phase.weights or own))
        return phases or [Phase(timeline.samples, own)]

    @cached_property
    def weights(self) -> list[Fraction]:
        """Each source's share of those phases together."""
        start = self.past
        samples = dict.fromkeys((source.name for source in self.sources), Fraction(0))
        for phase in self.phases:
            for name, weight in phase.weights.items():
                samples[name] += weight * (phase.end - start)
            start = phase.end
        return [count / (start - self.past) for count in samples.values()]

    @cached_property
    def pairs(self) -> bool:
        """Whether the sources are preference pairs, each of which is then one sample."""
        pairs = hold_pairs(shard for source in self.sources for shard in source.all_shards)
        if pairs and self.config.packing != "none":
            raise ConfigError(
                f"{self.config.path}: the sources are preference pairs, which any other "
                "packing would part",
                "Set `packing: none`.",
            )
        if self.continued and self.continued.blend.catalog.pairs != pairs:
            raise ConfigError("only one of this blend and the continued one is of preference pairs")
        return pairs

    def excluded(self, number: int) -> Ranges:
        """A source's excluded documents, with those that the continued blend excluded."""
        own = self.request.excluded.documents.get(self.sources[number].name, [])
        if self.pairs:  # either side takes the other with it
            own = [(start - start % 2, end + end % 2) for start, end in own]
        earlier = self.earlier_entries
        return merged(own + (earlier[number].excluded if number < len(earlier) else []))

    def earlier_documents(self, number: int) -> int:
        """How many it had in the continued blend, if it has grown since. Otherwise 0."""
        had = sum(sum(entry.shard_documents) for entry in self.earlier_entries[number : number + 1])
        return had if had < self.document_count(number) else 0

    @cached_property
    def split_rules(self) -> list[SplitRule]:
        rules = []
        for number, (source, stated) in enumerate(zip(self.sources, self.stated, strict=True)):
            old = self.continued.split_rule(number) if self.continued else None
            if stated and stated.paths:
                grown_from = old.grown_from if old else []
                grown_from = [*grown_from, *filter(None, [self.earlier_documents(number)])]
                hashed = hashed_checksum(source.shards) if stated.hashed else ""
                old = SplitRule(whole_shares(stated.split), hashed, grown_from, self.pairs)
            rules.append(old or SplitRule((1, 0, 0)))
        return rules

    def epochs(self, number: int, split: Split, *, added: bool = False) -> Epochs:
        """Of a source's documents in a split, or of those `added` since the continued blend."""
        if (key := (number, split, added)) not in self._epochs:
            config, first = self.config, self.earlier_documents(number) * added
            documents = self.documents(number, split, first)
            seed, length = self.seed(number, split, *[first] * added), config.sequence_length
            if long := config.long_documents:
                name = self.sources[number].name
                each = 1 + self.pairs if config.packing == "none" else None
                self._epochs[key] = PackedEpochs.plan(name, documents, length, long, seed, each)
            else:
                self._epochs[key] = ConcatEpochs(documents, *documents.totals(), length, seed)
        return self._epochs[key]

    def documents(self, number: int, split: Split, start: int = 0) -> StreamDocuments:
        """Those of a source that are in a split, from its document `start` on."""
        source, stores, rule = self.sources[number], self.stores[number], self.split_rules[number]
        if source.valid and split == "valid":
            source, stores, rule = source.valid, self.valid_stores[number], SplitRule((0, 1, 0))
        total = sum(store.documents for store in stores)
        ranges = intersect([(start, total)], rule.ranges(split, total))
        first, last = (ranges[0][0], ranges[-1][1]) if ranges else (0, 0)
        excluded = self.excluded(number) if split == "train" else []
        return StreamDocuments(
            _slices(source, stores, first, last),
            first,
            merged(excluded + without((first, last), ranges)),
            hashes=rule.hash_range(split),
        )

    def seed(self, number: int, *purpose: str | int) -> list[int]:
        parts = [self.config.seed, self.sources[number].name, *purpose]
        digest = hashlib.sha256(json.dumps(parts).encode()).digest()
        return [int.from_bytes(digest[at : at + 4], "little") for at in range(0, len(digest), 4)]


def _tempered(size: int, largest: int, temperature: Fraction) -> Fraction:
    """In decimal arithmetic, since a float's power may differ from machine to machine."""
    if temperature == 1:
        return Fraction(size)
    power = Decimal(temperature.denominator) / temperature.numerator
    return Fraction(round((Decimal(size) / largest) ** power * 10**18))


def _slices(
    source: BlendSource, stores: list[TokenStore], first: int, last: int
) -> list[DocumentSlice]:
    slices, before = [], 0
    for shard, store in enumerate(stores):
        start, end = max(0, first - before), min(store.documents, last - before)
        if start < end:
            tokens = store.tokens_before(end) - store.tokens_before(start)
            slices.append(DocumentSlice(source.shards[shard].prefix, shard, start, end, tokens))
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
