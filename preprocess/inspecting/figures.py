"""What charts need beyond a report, read from the files that it describes."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import DamagedError, DprepError
from dprep.formats.speech import built
from dprep.formats.speech.batches import durations_of
from dprep.formats.speech.catalog import schedule_files
from dprep.formats.storage.npy import Array
from dprep.formats.tokens.collection import ShardCollection
from dprep.formats.tokens.store import Counts, TokenStore, offsets_of
from dprep.preprocess.inspecting.inspection import DEFAULT_MEMORY
from dprep.preprocess.inspecting.reports import LengthBin
from dprep.preprocess.inspecting.run import TrainingRun
from dprep.preprocess.inspecting.speech_checks import read_runs

Figure = TypeVar("Figure")

_STRETCHES = 120
_LEAST_DRAWS = 200
"""In a stretch, so that whole samples do not make an even mix look ragged."""
_DOCUMENTS_READ = 1 << 22
_TOGETHER = 1 << 12
_DURATION_BINS = 16


class Mix(Struct, frozen=True):
    """What each source gives in each stretch of training."""

    unit: str
    edges: list[float]
    """In that unit: steps, or samples where the batch size is not known."""
    drawn: dict[str, list[int]]
    phase_ends: list[float] = []

    def shares(self) -> dict[str, list[float]]:
        counts = np.array(list(self.drawn.values()))
        return dict(zip(self.drawn, (counts / np.maximum(1, counts.sum(0))).tolist(), strict=True))


class SourceLengths(Struct, frozen=True):
    histograms: dict[str, list[LengthBin]]
    """All with the same bins."""
    estimated: bool

    def summed(self) -> list[LengthBin]:
        return [
            LengthBin(bins[0].low, bins[0].high, sum(each.documents for each in bins))
            for bins in zip(*self.histograms.values(), strict=True)
        ]


class RunFigures(Struct, frozen=True):
    mix: Mix
    lengths: SourceLengths


class SpeechFigures(Struct, frozen=True):
    """Of training, or of the first set if there is none."""

    set: str
    mix: Mix
    padding: list[float]
    """Its share of the batches' seconds, in each stretch of the mix."""
    seconds: list[float]
    padding_by_seconds: list[float]
    """The same, of the batches whose longest cut lies between two of those `seconds`."""


def if_readable(read: Callable[[str], Figure], path: str) -> Figure | None:
    """A report already says what is damaged or missing."""
    with suppress(DprepError):
        return read(storage.absolute(path))
    return None


def path_within(folder: str, path: str) -> str:
    """Reports give some paths as they were typed, and others in full."""
    return os.path.relpath(storage.absolute(path), storage.absolute(folder))


def shard_tokens(place: str) -> dict[str, int]:
    found = ShardCollection.at(place)
    return {p: (job.shards[p] if job else found.open(p)).tokens for p, job in found.shards.items()}


def run_figures(place: str, global_batch_size: int | None = None) -> RunFigures:
    """Of a blend or a Megatron cache."""
    run = TrainingRun.at(place)
    return RunFigures(_mix(run, global_batch_size or run.global_batch_size), _lengths(run))


def _mix(run: TrainingRun, batch: int | None) -> Mix:
    size, catalog = batch or 1, run.blend.catalog
    ends = [phase.end for phase in catalog.phases if phase.end < run.samples]
    edges = [0]
    for start, end in pairwise([0, *ends, run.samples]):
        count = min(
            _STRETCHES * (end - start) // max(1, run.samples), (end - start) // _LEAST_DRAWS
        )
        edges += _edges(start, end, count)[1:]
    by_stream = [run.index.drawn_between(start, end) for start, end in pairwise(edges)]
    drawn = {entry.name: np.zeros(len(by_stream), np.int64) for entry in catalog.sources}
    for stream, counts in zip(run.index.streams, np.transpose(by_stream), strict=False):
        drawn[catalog.sources[stream.source].name] += counts
    return Mix(
        "step" if batch else "sample",
        [edge / size for edge in edges],
        {name: counts.tolist() for name, counts in drawn.items()},
        [end / size for end in ends],
    )


def _edges(start: int, end: int, count: int) -> list[int]:
    count = max(1, count)
    return sorted({start + (end - start) * at // count for at in range(count + 1)})


def _lengths(run: TrainingRun) -> SourceLengths:
    total = sum(sum(entry.shard_documents) for entry in run.blend.catalog.sources)
    every = max(1, -(-total // _DOCUMENTS_READ))
    by_bits = {source.name: np.zeros(65) for source in run.sources}
    for source in run.sources:
        for shard in source.shards:
            counts = _by_bits(_sampled_lengths(store := shard.open(), every))
            by_bits[source.name] += counts * (store.documents / max(1, counts.sum()))
    used = np.flatnonzero(sum(by_bits.values()))
    bins = range(used[0], used[-1] + 1) if len(used) else ()
    histograms = {
        name: [LengthBin((1 << bits) // 2, (1 << bits) - 1, round(own[bits])) for bits in bins]
        for name, own in by_bits.items()
    }
    return SourceLengths(histograms, estimated=every > 1)


def _sampled_lengths(store: TokenStore, every: int) -> Iterator[Counts]:
    for first in range(0, store.documents, _TOGETHER * every):
        last = min(first + _TOGETHER, store.documents)
        yield from store.document_lengths(first, last)


def _by_bits(blocks: Iterable[Counts]) -> Counts:
    counts = np.zeros(65, np.int64)
    for lengths in blocks:
        counts += np.bincount(np.frexp(lengths)[1], minlength=len(counts))
    return counts


def speech_figures(folder: str, memory: int = DEFAULT_MEMORY) -> SpeechFigures:
    plan = built.open_folder(folder)
    planned, ranks = plan.catalog.sets[0], plan.catalog.world_size
    read = {*schedule_files(planned.stem), *(part.files[2] for part in planned.parts)}
    for file in (file for file in plan.files if file.name in read):
        if storage.checksum_file(path := plan.output.path(file.name)) != file.xxh3_128:
            raise DamagedError(f"{path} does not have the checksum that its manifest records")
    cuts, bounds = (Array.of_integers(plan.output.path(n)) for n in schedule_files(planned.stem))
    steps, sources = planned.schedule.steps, len(planned.sources)
    edges = _edges(0, steps, min(_STRETCHES, steps, cuts.rows // _LEAST_DRAWS))
    part_ends = np.cumsum([part.cuts for part in planned.parts])
    owners = np.array([part.source for part in planned.parts])
    by_source = np.zeros((sources, len(edges) - 1), np.int64)
    by_stretch, by_second = _Padding(), _Padding()
    for first, sizes, _, numbers in read_runs(cuts, bounds, range(bounds.rows - 1), memory):
        durations, starts = (
            durations_of(plan.output, planned.parts, numbers),
            offsets_of(sizes)[:-1],
        )
        longest = np.maximum.reduceat(durations, starts)
        seconds = np.stack([np.add.reduceat(durations, starts), longest * sizes])
        stretches = np.searchsorted(edges, (first + np.arange(len(sizes))) // ranks, "right") - 1
        by_stretch.add(stretches, seconds)
        by_second.add(np.maximum(0, np.ceil(longest).astype(np.int64) - 1), seconds)
        of_cuts = owners[np.searchsorted(part_ends, numbers, "right")]
        np.add.at(by_source, (of_cuts, np.repeat(stretches, sizes)), 1)
    drawn = {source.name: np.zeros(len(edges) - 1, np.int64) for source in planned.sources}
    for source, counts in zip(planned.sources, by_source, strict=True):
        drawn[source.name] += counts
    by_duration = by_second.shares(width := -(-len(by_second) // _DURATION_BINS))
    return SpeechFigures(
        planned.name,
        Mix("step", list(map(float, edges)), {name: own.tolist() for name, own in drawn.items()}),
        by_stretch.shares(),
        [float(width * at) for at in range(len(by_duration) + 1)],
        by_duration,
    )


class _Padding:
    """The spoken and the padded seconds of numbered groups of batches."""

    def __init__(self) -> None:
        self._sums = np.zeros((2, 0))

    def __len__(self) -> int:
        return int(self._sums.shape[1])

    def add(self, groups: Counts, seconds: npt.NDArray[np.float64]) -> None:
        sums = np.array([np.bincount(groups, own, len(self)) for own in seconds], np.float64)
        sums[:, : len(self)] += self._sums
        self._sums = sums

    def shares(self, together: int = 1) -> list[float]:
        spoken, padded = np.add.reduceat(self._sums, range(0, len(self), together), 1).tolist()
        return [max(0.0, 1 - a / b) if b else 0.0 for a, b in zip(spoken, padded, strict=True)]
