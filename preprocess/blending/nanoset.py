"""nanotron's Nanoset: windows that do not overlap, and one shuffled epoch that is repeated."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import compress

import numpy as np

from dprep.formats.blend.catalog import WINDOW_ARRAYS, SplitIndex, Stream
from dprep.formats.blend.config import SPLITS, Split, normalized
from dprep.formats.blend.sources import listing_order
from dprep.formats.errors import ConfigError
from dprep.formats.tokens.registry import open_store
from dprep.formats.tokens.store import Counts, offsets_of
from dprep.preprocess.blending.documents import DocumentSlice
from dprep.preprocess.blending.opened_sources import OpenedSources
from dprep.preprocess.blending.plan import BlendPlan
from dprep.preprocess.indexing.arrays import (
    ArrayTask,
    Layouts,
    OrderWriter,
    order_layouts,
    order_names,
)
from dprep.preprocess.indexing.interleave import apportion, interleave
from dprep.preprocess.indexing.shuffle import shuffle
from dprep.preprocess.indexing.tasks import require_valid_index
from dprep.preprocess.runner.task import TaskContext

_FILE_SEED = 42  # whatever the run's own seed
_BLOCK = 1 << 19


class WindowsTask(ArrayTask[None], frozen=True):
    """A row for each of a source's windows: its shard, and its first document and token there."""

    slices: list[DocumentSlice]
    width: int

    @property
    def windows(self) -> int:
        return sum(part.tokens // self.width for part in self.slices)

    def layouts(self) -> Layouts:
        return [("<i8", (self.windows, 3))]

    def run(self, context: TaskContext) -> None:
        [index] = self.create_arrays(context)
        for part in self.slices:
            require_valid_index(store := open_store(part.prefix))
            start = reached = store.tokens_before(part.first)
            end, document = start + part.tokens // self.width * self.width, part.first
            for lengths in store.document_lengths(part.first, part.last):
                ends = reached + offsets_of(lengths)[1:]
                reached = int(ends[-1])
                while start < (limit := min(reached, end, start + _BLOCK * self.width)):
                    starts = np.arange(start, limit, self.width)
                    documents = document + np.searchsorted(ends, starts, "right")
                    index.append(np.stack([np.full_like(starts, part.shard), documents, starts], 1))
                    start += len(starts) * self.width
                document += len(lengths)


class NanosetTask(ArrayTask[list[int]], frozen=True):
    """One epoch's order, or as much of it as the run needs. Returns what each source gives."""

    weights: list[float]
    windows: list[int]
    samples: int
    seed: int

    @property
    def stored(self) -> int:
        return min(self.samples, sum(self.windows))

    @property
    def memory(self) -> int:
        """The permutation has to be held whole, to equal NumPy's."""
        return sum(self.windows) * (4 if sum(self.windows) <= 2**32 else 8)

    def layouts(self) -> Layouts:
        return order_layouts(self.stored, len(self.windows))

    def run(self, context: TaskContext) -> list[int]:
        windows = np.array(self.windows)
        firsts, size = offsets_of(windows), sum(self.windows)
        # Nanoset shuffles two arrays alike, so one number here stands for both entries.
        epoch, filled = np.empty(size, f"u{self.memory // size}"), 0
        for sources, taken in _interleaved(self.weights, self.windows):
            block = firsts[sources] + taken % windows[sources]
            epoch[filled : (filled := filled + len(block))] = block
        shuffle(epoch, np.random.RandomState(self.seed))
        writer = OrderWriter(self.create_arrays(context), len(windows))

        def write(start: int, end: int) -> None:
            for low in range(start, end, _BLOCK):
                block = epoch[low : min(low + _BLOCK, end)].astype(np.int64)
                sources = np.searchsorted(firsts, block, "right") - 1
                writer.append(sources.astype(np.int16), block - firsts[sources])

        epochs, rest = divmod(self.samples, size)
        write(0, rest)
        in_last_epoch = writer.drawn.copy()
        write(rest, self.stored)
        return [int(count) for count in epochs * writer.drawn + in_last_epoch]


def _interleaved(weights: list[float], windows: list[int]) -> Iterator[tuple[Counts, Counts]]:
    """One epoch, among the sources that have windows."""
    used = np.flatnonzero(windows)
    own = weights if all(windows) else normalized([weights[number] for number in used])
    return ((used[sources], taken) for sources, taken in interleave(own, sum(windows)))


def plan_nanoset_order(opened: OpenedSources) -> BlendPlan:
    config, plan = opened.config, BlendPlan(cut="windows")
    for split in compress(SPLITS, config.split):
        tasks = [_windows(opened, n, split) for n in range(len(config.sources))]
        windows = [task.windows for task in tasks]
        lack = f"none of its shards holds the {config.sequence_length + 1:,} tokens of a window"
        for name in (s.name for s, n in zip(config.sources, windows, strict=True) if not n):
            if split == "train":
                raise ConfigError(
                    f"the train split of source {name} is empty: {lack}",
                    "Change `split`, shorten `sequence_length`, or leave the source out.",
                )
            plan.warnings.append(f"source {name} is left out of the {split} split: {lack}")
        if not any(n and s.weight != 0 for s, n in zip(config.sources, windows, strict=True)):
            continue
        weights = config.nanoset_weights() or normalized(windows)
        size = sum(windows)
        samples = config.samples if split == "train" else config.eval_samples or size
        taken = sum(np.bincount(s, minlength=len(tasks)) for s, _ in _interleaved(weights, windows))
        in_epoch = [int(count) for count in np.asarray(taken)]
        order = NanosetTask(
            name=split,
            outputs=order_names(split),
            weights=weights,
            windows=windows,
            samples=samples,
            seed=config.seed,
        ).with_size()
        # The build replaces this estimate with what the shuffle gives.
        drawn = apportion(samples, list(map(Fraction, in_epoch)))
        streams = [
            Stream(
                files=f"{task.name}-",
                source=number,
                tokens=sum(part.tokens for part in task.slices),
                samples_per_epoch=min(task.windows, in_epoch[number]),
                drawn=drawn[number],
            )
            for number, task in enumerate(tasks)
        ]
        plan.splits[split] = SplitIndex(
            samples=samples, files=f"{split}-", streams=streams, period=order.stored
        )
        plan.tasks += [*tasks, order]
        plan.order_tasks[split] = order
        plan.warnings += [
            f"Nanoset's order never reaches {has - gives:,} of the {has:,} {split} samples of "
            f"source {source.name}, however long the run: it repeats one epoch of {size:,}"
            for source, has, gives in zip(config.sources, windows, in_epoch, strict=True)
            if gives < has
        ]
    return plan


def _windows(opened: OpenedSources, number: int, split: Split) -> WindowsTask:
    source, width = opened.request.sources[number], opened.config.sequence_length + 1
    slices = {part.shard: part for part in opened.documents(number, split).slices}
    shards = np.random.default_rng(_FILE_SEED).permutation(listing_order(source)).tolist()
    return WindowsTask(
        name=(name := f"{split}-{number}"),
        outputs=tuple(f"{name}-{array}" for array in WINDOW_ARRAYS),
        slices=[slices[shard] for shard in shards if shard in slices],
        width=width,
    ).with_size()
