"""What a blend takes over from the one that it continues."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dprep.formats.blend.built import BlendRequest, StoredBlend
from dprep.formats.blend.catalog import BLEND_ARRAYS, STREAM_ARRAYS, Ancestor, PhaseEntry, Stream
from dprep.formats.blend.ranges import Ranges, merged
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.blend.search import samples_holding
from dprep.formats.config.cache import differences
from dprep.formats.errors import ConfigError, NotBuiltError
from dprep.formats.manifest import OutputFile
from dprep.formats.tokens.store import Counts
from dprep.preprocess.blending.stream_task import StoredArray

_FIXED = (
    *("key_version", "sequence_length", "global_batch_size", "seed", "split"),
    *("order", "packing", "long_documents"),
)


@dataclass(frozen=True)
class History:
    blend: StoredBlend
    past: int
    """The samples that stay as they were."""
    skipped: Ranges
    """Of its samples."""
    lineage: list[Ancestor]

    @classmethod
    def of(cls, request: BlendRequest) -> "History | None":
        steering, batch = request.config.steering, request.config.global_batch_size or 1
        if not (steering.origin and request.origin):
            return None
        if not (blend := StoredBlend.read(request.origin)):
            raise NotBuiltError(
                f"{request.config.path} continues {request.origin}, which is not a built blend",
                "Run `dprep blend build` on that blend's config first.",
            )
        old, new = blend.catalog.config, request.canonical
        # A blend that was sized in samples alone has the same order at any batch size.
        old = old | {"global_batch_size": old["global_batch_size"] or batch}
        if changes := list(differences(_fixed(old), _fixed(new))):
            raise steering.origin.error(
                f"since that blend, {'; '.join(changes)}",
                "A run can continue with other weights, sources and length, but keeps the rest.",
            )
        samples, past = old["samples"], steering.after_step * batch
        last_skipped = steering.skip_steps[-1][1] - 1 if steering.skip_steps else 0
        if past > samples or (last_skipped - 1) * batch >= samples:
            raise steering.origin.error(
                f"that blend has {samples // batch:,} whole steps, "
                f"and no step {max(steering.after_step, last_skipped):,}"
            )
        skipped = [((a - 1) * batch, min(samples, (b - 1) * batch)) for a, b in steering.skip_steps]
        lineage = [Ancestor(blend.catalog.key, steering.after_step, steering.skip_steps)]
        return cls(blend, past, skipped, lineage + blend.catalog.lineage)

    @property
    def streams(self) -> list[Stream]:
        return self.blend.catalog.splits["train"].streams

    @cached_property
    def order(self) -> StoredArray:
        name = self.blend.catalog.splits["train"].files + BLEND_ARRAYS[0]
        return StoredArray.of(self.blend.output, self._files[name])

    def files(self, stream: Stream) -> list[OutputFile]:
        return [self._files[stream.files + name] for name in STREAM_ARRAYS] if stream.files else []

    def drawn_in(self, ranges: Ranges) -> Counts:
        """What each stream gives in those samples."""
        drawn = np.zeros(len(self.streams), np.int64)
        for first, last in ranges:
            drawn += np.subtract(self._index.drawn_before(last), self._index.drawn_before(first))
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

    def tainted_samples(self, number: int, arrays: list[StoredArray], excluded: Ranges) -> Counts:
        """Those of a stream's future samples that hold any of these documents."""
        if not (excluded and arrays):
            return np.empty(0, np.int64)
        documents, rows, shuffle = arrays
        future = shuffle.blocks(self._drawn_in_past[number])
        return samples_holding(excluded, documents.blocks(), rows.blocks(), future)

    def agreeing(self, phases: list[PhaseEntry]) -> Ranges:
        """Its samples whose order of streams can stay: for as long as the weights are the same."""
        kept, old, new = [(0, self.past)], self.past, self.past
        theirs, ours, skips = self.phases[::-1], phases[::-1], self.skipped[::-1]
        while theirs and ours:
            if skips and skips[-1][0] == old:
                old = skips.pop()[1]
            elif theirs[-1].end <= old:
                theirs.pop()
            elif ours[-1].end <= new:
                ours.pop()
            elif theirs[-1].weights != ours[-1].weights:
                break
            else:
                limit = min(theirs[-1].end, skips[-1][0]) if skips else theirs[-1].end
                size = min(limit - old, ours[-1].end - new)
                kept.append((old, old + size))
                old, new = old + size, new + size
        return merged(kept)

    @property
    def phases(self) -> list[PhaseEntry]:
        catalog = self.blend.catalog
        weights = {entry.name: entry.weight for entry in catalog.sources if entry.weight}
        return catalog.phases or [PhaseEntry(catalog.config["samples"], weights)]

    def past_phases(self) -> list[PhaseEntry]:
        starts = [0, *(phase.end for phase in self.phases)]
        return [
            PhaseEntry(min(phase.end, self.past), phase.weights)
            for phase, start in zip(self.phases, starts, strict=False)
            if start < self.past
        ]

    def require_same_data(self, request: BlendRequest) -> None:
        """A source that is taken for a new one would give its documents a second time."""
        old = {entry.name: entry for entry in self.blend.catalog.sources}
        for source in request.sources:
            if source.name in old and old[source.name].fingerprint != source.fingerprint:
                raise ConfigError(
                    f"the data of source {source.name} is not what the continued blend drew from",
                    "Restore it. Give new or changed data a name of its own.",
                )

    @cached_property
    def _index(self) -> SampleIndex:
        return SampleIndex(self.blend, [], "train")

    @cached_property
    def _files(self) -> dict[str, OutputFile]:
        return {file.name: file for file in self.blend.files}

    @cached_property
    def _drawn_in_past(self) -> list[int]:
        return self._index.drawn_before(self.past)

    @cached_property
    def _skipped_edges(self) -> list[list[list[int]]]:
        return [[self._index.drawn_before(edge) for edge in edges] for edges in self.skipped]


def _fixed(config: dict[str, Any]) -> dict[str, Any]:
    """What a run cannot change. Of `megatron`, that is only whether it is there."""
    return {key: config.get(key) for key in _FIXED} | {"megatron": config["megatron"] and {}}
