"""What a blend takes over from the one that it continues."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dprep.formats.blend.built import BlendRequest, StoredBlend
from dprep.formats.blend.catalog import BLEND_ARRAYS, STREAM_ARRAYS, Ancestor, PhaseEntry, Stream
from dprep.formats.blend.config import whole_shares
from dprep.formats.blend.ranges import Ranges, merged
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.blend.search import samples_holding
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.splits import SplitRule, hashed_checksum
from dprep.formats.blend.steps import Steps
from dprep.formats.config.cache import differences
from dprep.formats.errors import ConfigError, NotBuiltError
from dprep.formats.storage import npy
from dprep.formats.tokens.store import Counts
from dprep.preprocess.blending.stream_task import StoredArray

_FIXED_KEYS = (
    *("key_version", "sequence_length", "seed", "split"),
    *("order", "packing", "long_documents"),
)


@dataclass(frozen=True)
class ContinuedBlend:
    blend: StoredBlend
    steps: Steps
    past: int
    """How many samples stay as they were: those up to `after_step`."""
    skipped: Ranges
    """The samples that `skip_steps` takes out."""
    lineage: list[Ancestor]

    @classmethod
    def of(cls, request: BlendRequest) -> "ContinuedBlend | None":
        steering, batch = request.config.steering, request.config.global_batch_size or 1
        if not (steering.origin and request.origin):
            return None
        if not (blend := StoredBlend.read(request.origin)):
            raise NotBuiltError(
                f"{request.config.path} continues {request.origin}, which is not a built blend",
                "Run `dprep blend build` on that blend's config first. If its sources have grown "
                "since the run began, that would give another order: name the run's own folder, "
                "which `dprep cache ls` shows.",
            )
        old, new = blend.catalog.config, request.canonical
        if changes := list(differences(_fixed(old), _fixed(new))):
            raise steering.origin.error(
                f"since that blend, {'; '.join(changes)}",
                "A run may change its weights, sources, length and batch size, but not the rest.",
            )
        _require_same_data(request, blend)
        # A blend that was sized in samples alone has the same order at any batch size.
        steps = blend.catalog.steps or Steps.of(batch)
        samples, past = blend.catalog.samples, steps.consumed_by(steering.after_step)
        last_skipped = steering.skip_steps[-1][1] - 1 if steering.skip_steps else 0
        if past > samples or last_skipped > steps.count(samples):
            raise steering.origin.error(
                f"that blend has {steps.step_of(samples) - 1:,} whole steps, "
                f"and no step {max(steering.after_step, last_skipped):,}"
            )
        skipped = [
            (steps.consumed_by(a - 1), min(samples, steps.consumed_by(b - 1)))
            for a, b in steering.skip_steps
        ]
        lineage = [Ancestor(blend.catalog.key, steering.after_step, steering.skip_steps)]
        return cls(blend, steps, past, skipped, lineage + blend.catalog.lineage)

    @property
    def streams(self) -> list[Stream]:
        return self.blend.catalog.splits["train"].streams

    @cached_property
    def order(self) -> StoredArray:
        return self._array(self.blend.catalog.splits["train"].files + BLEND_ARRAYS[0])

    def arrays(self, stream: Stream) -> list[StoredArray]:
        return [self._array(stream.files + name) for name in STREAM_ARRAYS if stream.files]

    def drawn_in(self, ranges: Ranges) -> Counts:
        """What each stream gives in those samples."""
        drawn = np.zeros(len(self.streams), np.int64)
        for first, last in ranges:
            drawn += np.subtract(self._index.drawn_before(last), self._index.drawn_before(first))
        return drawn

    def drawn_by_source(self) -> Counter[str]:
        """What each has given up to `after_step`."""
        drawn = Counter[str]()
        for stream, given in zip(self.streams, self.drawn_in_past, strict=True):
            drawn[self.blend.catalog.sources[stream.source].name] += given
        return drawn

    def epoch_ends(self, stream: Stream, samples: int) -> list[int]:
        """Where in a stream of that many samples each epoch ends."""
        if stream.epoch_ends is not None:
            return stream.epoch_ends
        if stream.shard is None:
            step = max(1, stream.samples_per_epoch)
            return list(range(step, samples + 1, step))
        ends, length = [0], self.blend.catalog.sequence_length  # in Megatron's own order
        while ends[-1] < samples:
            ends.append((len(ends) * stream.tokens - 1) // length)
        return ends[1:]

    def skipped_samples(self, number: int) -> Counts:
        """Those of a stream's samples that the skipped steps hold."""
        runs = [np.arange(first[number], last[number]) for first, last in self._skipped_edges]
        return np.concatenate([np.empty(0, np.int64), *runs])

    def samples_to_exclude(self, number: int, excluded: Ranges) -> Counts:
        """Those of a stream's future samples that hold any of these documents."""
        if not (excluded and self.streams[number].files):
            return np.empty(0, np.int64)
        documents, rows, shuffle = self.arrays(self.streams[number])
        future = shuffle.blocks(self.drawn_in_past[number])
        return samples_holding(excluded, documents.blocks(), rows.blocks(), future)

    def reusable_order(self, phases: list[PhaseEntry]) -> Ranges:
        """The samples that keep their streams: the past, and more while the weights agree."""
        kept, old, new = [(0, self.past)], self.past, self.past
        old_phases, new_phases, skips = self.phases[::-1], phases[::-1], self.skipped[::-1]
        while old_phases and new_phases:
            if skips and skips[-1][0] == old:
                old = skips.pop()[1]
            elif old_phases[-1].end <= old:
                old_phases.pop()
            elif new_phases[-1].end <= new:
                new_phases.pop()
            elif old_phases[-1].weights != new_phases[-1].weights:
                break
            else:
                limit = min(old_phases[-1].end, skips[-1][0]) if skips else old_phases[-1].end
                size = min(limit - old, new_phases[-1].end - new)
                kept.append((old, old + size))
                old, new = old + size, new + size
        return merged(kept)

    @property
    def phases(self) -> list[PhaseEntry]:
        catalog = self.blend.catalog
        weights = {entry.name: entry.weight for entry in catalog.sources if entry.weight}
        return catalog.phases or [PhaseEntry(catalog.samples, weights)]

    def past_phases(self) -> list[PhaseEntry]:
        starts = [0, *(phase.end for phase in self.phases)]
        return [
            PhaseEntry(min(phase.end, self.past), phase.weights)
            for phase, start in zip(self.phases, starts, strict=False)
            if start < self.past
        ]

    def old_shards_first(self, sources: list[BlendSource]) -> list[BlendSource]:
        """Documents keep their numbers, wherever among its shards a source has grown."""
        old = {entry.name: entry for entry in self.blend.catalog.sources}
        return [(s.name in old and s.starting_with(old[s.name])) or s for s in sources]

    def split_rule(self, number: int) -> SplitRule | None:
        catalog = self.blend.catalog
        return (
            catalog.split_rule(catalog.sources[number]) if number < len(catalog.sources) else None
        )

    def _array(self, name: str) -> StoredArray:
        layout = npy.read_layout(path := self.blend.output.path(name))
        return StoredArray(path, self._checksums[name], layout.dtype.str, layout.shape)

    @cached_property
    def _index(self) -> SampleIndex:
        return SampleIndex(self.blend, [], "train")

    @cached_property
    def _checksums(self) -> dict[str, str]:
        return {file.name: file.xxh3_128 for file in self.blend.files}

    @cached_property
    def drawn_in_past(self) -> list[int]:
        return self._index.drawn_before(self.past)

    @cached_property
    def _skipped_edges(self) -> list[list[list[int]]]:
        return [[self._index.drawn_before(edge) for edge in edges] for edges in self.skipped]


def _require_same_data(request: BlendRequest, blend: StoredBlend) -> None:
    """Otherwise a source would give its documents a second time, or its held-out ones."""
    old = {entry.name: entry for entry in blend.catalog.sources if entry.fingerprint}
    for stated, source in zip(request.config.sources, request.sources, strict=True):
        if not (entry := old.get(source.name)):
            continue
        if not (had := source.as_in(entry)):
            raise ConfigError(
                f"the data of source {source.name} is not what the continued blend drew from",
                "Restore it: a source may only gain shards. Give changed data a name of its own.",
            )
        rule, hashed = blend.catalog.split_rule(entry), stated.hashed
        now = whole_shares(stated.split), hashed_checksum(had.shards) if hashed else ""
        if now != (rule.shares, rule.hashed):
            raise stated.section.place.error(
                "other documents would be held out than in the continued blend",
                "Keep its `holdout`, its `valid` and the names of its files. Give new evaluation "
                "data as a source of its own.",
            )


def _fixed(config: dict[str, Any]) -> dict[str, Any]:
    """What a run cannot change. Of `megatron`, that is only whether it is there."""
    return {key: config.get(key) for key in _FIXED_KEYS} | {"megatron": config["megatron"] and {}}
