"""The second stage: from a set's durations to every batch of every rank."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise

import numpy as np

from dprep.formats.base.units import count_of
from dprep.formats.errors import ConfigError
from dprep.formats.speech.batches import read_durations
from dprep.formats.speech.catalog import (
    TRAIN,
    BatchSchedule,
    ManifestIndex,
    SetSettings,
    SpeechSource,
    SpeechSourceUse,
)
from dprep.formats.storage import npy
from dprep.preprocess.runner.task import Task, TaskContext
from dprep.preprocess.speech.batching import (
    Batcher,
    Epoch,
    Ints,
    Seconds,
    bucket_edges,
    shared_cuts,
)
from dprep.preprocess.speech.blend import Blend, filter_cuts, weights_of

_HOUR = 3600


class BatchingTask(Task[BatchSchedule], frozen=True):
    set_name: str
    settings: SetSettings
    sources: list[SpeechSource]
    indexes: list[tuple[str, str | None]]
    """The name and fingerprint of each task that indexed a part of it."""
    world_size: int
    epochs: int | None
    steps: int | None

    def parts(self, context: TaskContext) -> list[ManifestIndex]:
        return [
            context.result(name, ManifestIndex, fingerprint) for name, fingerprint in self.indexes
        ]

    def run(self, context: TaskContext) -> BatchSchedule:
        parts = self.parts(context)
        pool = _FilteredCuts(self, parts, read_durations(context.output, parts))
        blend = Blend(pool.kept, pool.weights(), self.settings)
        edges = pool.edges(blend.quotas)
        batcher = Batcher(
            pool.durations, self.settings, edges, self.world_size, self.set_name == TRAIN
        )
        cuts_file, bounds_file = map(context.create, self.outputs)
        dtype = np.uint32 if len(pool.durations) <= 2**32 else np.int64
        cuts_file.draft_start(npy.header(dtype, (0,)))
        bounds_file.draft_start(npy.header(np.int64, (0,)) + bytes(8))
        draws = np.zeros(len(pool.durations), np.int64)
        cuts = batches = splits = deferred = shared = 0
        padded, epoch_ends = 0.0, []
        for epoch in self._epochs(blend, batcher):
            ends = np.cumsum(epoch.sizes)
            cuts_file.write(epoch.cuts.astype(dtype))
            bounds_file.write(cuts + ends)
            draws += np.bincount(epoch.cuts, minlength=len(draws))
            longest = np.maximum.reduceat(pool.durations[epoch.cuts], ends - epoch.sizes)
            padded += float((longest * epoch.sizes).sum())
            cuts, batches = cuts + len(epoch.cuts), batches + len(ends)
            splits, deferred = splits + epoch.splits, deferred + len(epoch.deferred)
            shared += shared_cuts(epoch.cuts, epoch.sizes, self.world_size)
            epoch_ends.append(-(-batches // self.world_size))
        cuts_file.rewrite_start(npy.header(dtype, (cuts,)))
        bounds_file.rewrite_start(npy.header(np.int64, (batches + 1,)))
        context.advance(self.size)
        return BatchSchedule(
            steps=epoch_ends[-1],
            batches=batches,
            epoch_ends=epoch_ends,
            bucket_duration_bins=edges or None,
            padding=max(0.0, 1 - float((draws * pool.durations).sum()) / padded),
            splits=splits,
            deferred=deferred,
            shared=shared,
            sources=list(pool.uses(draws)),
        )

    def _epochs(self, blend: Blend, batcher: Batcher) -> Iterator[Epoch]:
        """A longer plan begins with the steps of a shorter one."""
        if batcher.training and (cuts := sum(blend.quotas)) < self.world_size:
            raise ConfigError(
                f"{TRAIN} keeps {count_of(cuts, 'cut')}, too few for {self.world_size:,} ranks",
                "Add data, or lower --world-size.",
            )
        random = np.random.RandomState([self.settings.seed, 0])
        sat_out, batches_left = np.empty(0, np.int64), (self.steps or 0) * self.world_size
        for _ in range(self.steps or self.epochs or 1):
            epoch = batcher.epoch(blend.next_epoch(), sat_out, random)
            if self.steps and len(epoch.sizes) >= batches_left:
                sizes = epoch.sizes[:batches_left]
                yield epoch._replace(cuts=epoch.cuts[: sizes.sum()], sizes=sizes)
                return
            yield epoch
            sat_out, batches_left = epoch.deferred, batches_left - len(epoch.sizes)


class _FilteredCuts:
    """A set's records, source by source, and those that the filters keep."""

    def __init__(self, task: BatchingTask, parts: list[ManifestIndex], durations: Seconds) -> None:
        self.durations = durations
        self.kept: list[Ints] = []
        self._task = task
        self._dropped: list[dict[str, int]] = []
        sizes, skipped = np.zeros((2, len(task.sources)), np.int64)
        for part in parts:
            sizes[part.source] += part.cuts
            skipped[part.source] += part.skipped
        self._ranges = [slice(*ends) for ends in pairwise([0, *np.cumsum(sizes).tolist()])]
        for records, marked in zip(self._ranges, skipped.tolist(), strict=True):
            kept, dropped = filter_cuts(durations[records], task.settings)
            self.kept.append(kept + records.start)
            self._dropped.append(({"marked": marked} if marked else {}) | dropped)

    def weights(self) -> list[Fraction] | None:
        sizes = [len(cuts) for cuts in self.kept]
        weights = weights_of(self._task.sources, sizes)
        finite = self._task.settings.force_finite
        for source, size, weight, dropped in zip(
            self._task.sources, sizes, weights, self._dropped, strict=True
        ):
            if not size and (not any(sizes) or (weight and not finite)):
                why = ", ".join(f"{count:,} by {reason}" for reason, count in dropped.items())
                raise ConfigError(
                    f"{self._task.set_name}: {source.name} "
                    + (f"has no cuts left after those dropped: {why}" if why else "has no cuts"),
                    "Leave it out, or loosen the limits on duration.",
                )
        return None if finite else weights

    def edges(self, quotas: list[int]) -> list[float]:
        settings = self._task.settings
        if settings.bucket_duration_bins or settings.num_buckets == 1:
            return settings.bucket_duration_bins or []
        sizes = [len(cuts) for cuts in self.kept]
        repeats = np.repeat(np.divide(quotas, np.maximum(sizes, 1)), sizes)
        return bucket_edges(
            self.durations[np.concatenate(self.kept)], repeats, settings.num_buckets
        )

    def uses(self, draws: Ints) -> Iterator[SpeechSourceUse]:
        total = int(draws.sum())
        for source, records, kept, dropped in zip(
            self._task.sources, self._ranges, self.kept, self._dropped, strict=True
        ):
            drawn, durations = int(draws[records].sum()), self.durations[records]
            yield SpeechSourceUse(
                name=source.name,
                type=source.type,
                cuts=len(kept),
                hours=float(self.durations[kept].sum()) / _HOUR,
                dropped=dropped,
                dropped_hours=float(np.delete(durations, kept - records.start).sum()) / _HOUR,
                drawn=drawn,
                drawn_hours=float((draws[records] * durations).sum()) / _HOUR,
                share=drawn / total,
                repeats=drawn / max(1, len(kept)),
            )
