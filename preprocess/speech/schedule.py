"""The last stage: from a set's durations to every batch of every rank."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import count, pairwise

import numpy as np
from msgspec.structs import replace

from dprep.formats.base.units import count_of
from dprep.formats.errors import ConfigError
from dprep.formats.manifest import Output
from dprep.formats.speech.batches import read_array
from dprep.formats.speech.catalog import (
    TRAIN,
    BatchSchedule,
    ManifestIndex,
    SetSettings,
    SpeechSource,
    SpeechSourceUse,
    given_file,
    schedule_files,
)
from dprep.formats.storage import npy
from dprep.preprocess.runner.task import Task, TaskContext
from dprep.preprocess.speech.batching import Batcher, Epoch, bucket_edges, shared_cuts
from dprep.preprocess.speech.blend import Blend, weights_of
from dprep.preprocess.speech.continued import EarlierSteps, not_given
from dprep.preprocess.speech.lengths import Ints, filter_cuts, given_buckets, lengths_of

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
    seed_task: tuple[str, str | None] | None
    earlier: EarlierSteps | None

    def parts(self, context: TaskContext) -> list[ManifestIndex]:
        return [
            context.result(name, ManifestIndex, fingerprint) for name, fingerprint in self.indexes
        ]

    def run(self, context: TaskContext) -> BatchSchedule:
        pool = _FilteredCuts(self, parts := self.parts(context), context.output)
        earlier, given = self.earlier, np.empty(0, np.int64)
        drawn = earlier.train.schedule.drawn_seed if earlier else None
        if self.seed_task:
            drawn = context.result(self.seed_task[0], int, self.seed_task[1])
        settings = replace(self.settings, seed=drawn or self.settings.seed)
        blend = Blend(pool.kept, pool.weights(), settings)
        edges, training = pool.edges(blend.quotas), self.set_name == TRAIN
        buckets = (
            given_buckets(pool.lengths, pool.tokens, settings) if settings.token_bins else None
        )
        batcher = Batcher(pool.lengths, settings, edges, self.world_size, training, buckets)
        if earlier:
            earlier.require_same_cuts(parts, [*pool.uses(np.ones(len(pool.lengths), np.int64))])
            file, given = context.create(given_file(self.name)), earlier.given()
            file.write(npy.header(given.dtype, given.shape))
            file.write(given)
        after_step, epoch_ends = (earlier.after_step, earlier.epoch_ends) if earlier else (0, [])
        cuts_file, bounds_file = map(context.create, schedule_files(self.name))
        dtype = np.uint32 if len(pool.durations) <= 2**32 else np.int64
        cuts_file.draft_start(npy.header(dtype, (0,)))
        bounds_file.draft_start(npy.header(np.int64, (0,)) + bytes(8))
        draws = np.zeros(len(pool.durations), np.int64)
        cuts = batches = splits = deferred = shared = 0
        padded = 0.0
        carried = earlier.carried if earlier else {}
        for epoch in self._epochs(blend, batcher, len(epoch_ends), given, carried):
            ends = np.cumsum(epoch.sizes)
            cuts_file.write(epoch.cuts.astype(dtype))
            bounds_file.write(cuts + ends)
            draws += np.bincount(epoch.cuts, minlength=len(draws))
            longest = np.maximum.reduceat(pool.durations[epoch.cuts], ends - epoch.sizes)
            padded += float((longest * epoch.sizes).sum())
            cuts, batches = cuts + len(epoch.cuts), batches + len(ends)
            splits, deferred = splits + epoch.splits, deferred + len(epoch.deferred)
            shared += shared_cuts(epoch.cuts, epoch.sizes, self.world_size)
            epoch_ends.append(after_step - (-batches // self.world_size))
        if not batches:
            raise ConfigError(
                f"continue: after step {after_step:,}, this plan has no step left",
                "Raise dprep.epochs or dprep.steps, which count from the first plan's start.",
            )
        cuts_file.rewrite_start(npy.header(dtype, (cuts,)))
        bounds_file.rewrite_start(npy.header(np.int64, (batches + 1,)))
        context.advance(self.size)
        return BatchSchedule(
            steps=epoch_ends[-1],
            batches=batches,
            epoch_ends=epoch_ends,
            bucket_duration_bins=_as_nemo_writes(edges, settings),
            padding=max(0.0, 1 - float((draws * pool.durations).sum()) / padded),
            splits=splits,
            deferred=deferred,
            shared=shared,
            sources=list(pool.uses(draws)),
            after_step=after_step,
            drawn_seed=drawn,
            carried=carried,
        )

    def _epochs(
        self, blend: Blend, batcher: Batcher, first: int, given: Ints, carried: dict[int, list[int]]
    ) -> Iterator[Epoch]:
        """From the `first`, less what it has `given`. A longer plan begins like a shorter one.

        What the rest of a continued epoch defers is added to `carried`, for the next.
        """
        if batcher.training and (cuts := sum(blend.quotas)) < self.world_size:
            raise ConfigError(
                f"{TRAIN} keeps {count_of(cuts, 'cut')}, too few for {self.world_size:,} ranks",
                "Add data, or lower --world-size.",
            )
        seed, after_step = batcher.settings.seed, self.earlier.after_step if self.earlier else 0
        random = np.random.RandomState([seed, 2, after_step] if after_step else [seed, 0])
        sat_out, batches_left = given[:0], max(0, (self.steps or 0) - after_step) * self.world_size
        for number in count() if self.steps else range(self.epochs or 1):
            draws, is_rest = blend.next_epoch(), number == first and after_step > 0
            if number < first:
                continue
            if number in carried:
                draws = np.concatenate([carried[number], draws])
            draws = not_given(draws, given) if is_rest else draws
            epoch = batcher.epoch(draws, sat_out, random, whole=is_rest or number in carried)
            if is_rest and len(epoch.deferred) and not batcher.settings.drop_last:
                carried[number + 1] = epoch.deferred.tolist()
            if not (len(epoch.sizes) or is_rest):
                raise ConfigError(
                    f"{self.set_name}: drop_last leaves no full batch for each of the "
                    f"{count_of(self.world_size, 'rank')}",
                    "Remove it, or lower the size of a batch or the number of buckets.",
                )
            if self.steps and len(epoch.sizes) >= batches_left:
                sizes = epoch.sizes[:batches_left]
                yield epoch._replace(cuts=epoch.cuts[: sizes.sum()], sizes=sizes)
                return
            yield epoch
            sat_out, batches_left = epoch.deferred, batches_left - len(epoch.sizes)


def _as_nemo_writes(edges: list[float], settings: SetSettings) -> list[float | list[float]] | None:
    if settings.token_bins:
        return [[*pair] for pair in zip(edges, settings.token_bins, strict=True)]
    return [*edges] or None


class _FilteredCuts:
    """A set's records, source by source, and those that the filters keep."""

    def __init__(self, task: BatchingTask, parts: list[ManifestIndex], output: Output) -> None:
        self.durations = np.concatenate([read_array(output, part.files[2]) for part in parts])
        self.tokens = None
        if task.settings.counts_tokens:
            self.tokens = np.concatenate([read_array(output, part.tokens_file) for part in parts])
        self.lengths = lengths_of(self.durations, self.tokens, task.settings)
        self.kept: list[Ints] = []
        self._task = task
        self._dropped: list[dict[str, int]] = []
        counts = np.zeros((len(task.sources), 3), np.int64)
        for part in parts:
            counts[part.source] += part.cuts, part.skipped, part.rejected
        self._ranges = [slice(*ends) for ends in pairwise([0, *np.cumsum(counts[:, 0]).tolist()])]
        for records, (_, marked, rejected) in zip(self._ranges, counts.tolist(), strict=True):
            tokens = None if self.tokens is None else self.tokens[records]
            kept, dropped = filter_cuts(self.durations[records], task.settings, tokens)
            self.kept.append(kept + records.start)
            dropped = {"marked": marked, "rejected": rejected} | dropped
            self._dropped.append({reason: cuts for reason, cuts in dropped.items() if cuts})

    def weights(self) -> list[Fraction] | None:
        sizes = [len(cuts) for cuts in self.kept]
        weights = weights_of(self._task.sources, sizes)
        finite = self._task.settings.force_finite
        for source, size, weight, dropped in zip(
            self._task.sources, sizes, weights, self._dropped, strict=True
        ):
            if not size and (not any(sizes) or (weight and not finite)):
                why = ", ".join(f"{cuts:,} by {reason}" for reason, cuts in dropped.items())
                raise ConfigError(
                    f"{self._task.set_name}: {source.name} "
                    + (f"has no cuts left after those dropped: {why}" if why else "has no cuts"),
                    "Leave it out, mend it, or loosen the limits that drop its cuts.",
                )
        return None if finite else weights

    def edges(self, quotas: list[int]) -> list[float]:
        settings = self._task.settings
        if settings.bucket_duration_bins or settings.num_buckets == 1:
            return settings.bucket_duration_bins or []
        sizes = [len(cuts) for cuts in self.kept]
        repeats = np.repeat(np.divide(quotas, np.maximum(sizes, 1)), sizes)
        return bucket_edges(self.lengths[np.concatenate(self.kept)], repeats, settings.num_buckets)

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
