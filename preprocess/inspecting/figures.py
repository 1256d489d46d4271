"""What charts need beyond a report, read from the files that it describes."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.blend.steps import Steps
from dprep.formats.errors import DprepError
from dprep.formats.tokens.collection import ShardCollection
from dprep.preprocess.inspecting.reports import LengthBin
from dprep.preprocess.inspecting.tokens.describe import count_by_bits, length_bins
from dprep.preprocess.inspecting.trace.run import TrainingRun

Figure = TypeVar("Figure")

MAX_INTERVALS = 120
"""A chart over training cuts it into at most this many intervals."""
MIN_DRAWS = 200
"""The fewest samples in an interval. With fewer, an even mix would look ragged."""
DOCUMENTS_READ = 1 << 22
"""Past this many documents, a blend's histogram of lengths comes from a sample."""
SAMPLE_BLOCK = 1 << 12
"""How many neighbouring documents that sample takes at a time."""


class Mix(Struct, frozen=True):
    """What each source gives in each interval of training."""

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


def if_readable(read: Callable[[str], Figure], path: str) -> Figure | None:
    """None if files are damaged or missing, which the report already says."""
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
    """The mix and the document lengths of a blend or a Megatron cache."""
    run = TrainingRun.at(place)
    return RunFigures(_mix(run, run.steps(global_batch_size)), _lengths(run))


def _mix(run: TrainingRun, steps: Steps | None) -> Mix:
    position, catalog = (steps or Steps.of(1)).position, run.blend.catalog
    ends = [phase.end for phase in catalog.phases if phase.end < run.samples]
    edges = [0]
    for start, end in pairwise([0, *ends, run.samples]):
        share = MAX_INTERVALS * (end - start) // max(1, run.samples)
        edges += even_edges(start, end, min(share, (end - start) // MIN_DRAWS))[1:]
    by_stream = [run.index.drawn_between(start, end) for start, end in pairwise(edges)]
    drawn = {entry.name: np.zeros(len(by_stream), np.int64) for entry in catalog.sources}
    for stream, counts in zip(run.index.streams, np.transpose(by_stream), strict=False):
        drawn[catalog.sources[stream.source].name] += counts
    return Mix(
        "step" if steps else "sample",
        list(map(position, edges)),
        {name: counts.tolist() for name, counts in drawn.items()},
        list(map(position, ends)),
    )


def even_edges(start: int, end: int, count: int) -> list[int]:
    count = max(1, count)
    return sorted({start + (end - start) * at // count for at in range(count + 1)})


def _lengths(run: TrainingRun) -> SourceLengths:
    total = sum(sum(entry.shard_documents) for entry in run.blend.catalog.sources)
    every = max(1, -(-total // DOCUMENTS_READ))
    by_bits = {source.name: np.zeros(65) for source in run.sources}
    for source in run.sources:
        for shard in source.shards:
            store, counts = shard.open(), np.zeros(65, np.int64)
            for first in range(0, store.documents, SAMPLE_BLOCK * every):
                last = min(first + SAMPLE_BLOCK, store.documents)
                counts += sum(map(count_by_bits, store.document_lengths(first, last)))
            by_bits[source.name] += counts * (store.documents / max(1, counts.sum()))
    used = np.flatnonzero(sum(by_bits.values()))
    bins = range(used[0], used[-1] + 1) if len(used) else range(0)
    histograms = {name: length_bins(counts, bins) for name, counts in by_bits.items()}
    return SourceLengths(histograms, estimated=every > 1)
