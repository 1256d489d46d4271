"""What a speech plan's charts need, read from its schedule."""

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import DamagedError
from dprep.formats.speech import built
from dprep.formats.speech.batches import durations_of
from dprep.formats.speech.catalog import schedule_files
from dprep.formats.storage.npy import Array
from dprep.formats.tokens.store import Counts, offsets_of
from dprep.preprocess.inspecting.figures import MAX_INTERVALS, MIN_DRAWS, Mix, even_edges
from dprep.preprocess.inspecting.inspection import DEFAULT_MEMORY
from dprep.preprocess.inspecting.speech.describe import read_batches

_DURATION_BINS = 16


class SpeechFigures(Struct, frozen=True):
    """The figures of the training set, or of the first set if there is none."""

    set: str
    mix: Mix
    padding: list[float]
    """The share of the batches' seconds that is padding, in each interval of the mix."""
    seconds: list[float]
    padding_by_seconds: list[float]
    """The same share, for the batches whose longest cut lies between two of `seconds`."""


def speech_figures(folder: str, memory: int = DEFAULT_MEMORY) -> SpeechFigures:
    plan = built.open_folder(folder)
    planned, ranks = plan.catalog.sets[0], plan.catalog.world_size
    read = {*schedule_files(planned.stem), *(part.files[2] for part in planned.parts)}
    for file in (file for file in plan.files if file.name in read):
        if storage.checksum_file(path := plan.output.path(file.name)) != file.xxh3_128:
            raise DamagedError(f"{path} does not have the checksum that its manifest records")
    cuts, bounds = (Array.of_integers(plan.output.path(n)) for n in schedule_files(planned.stem))
    steps, sources = planned.schedule.steps, len(planned.sources)
    start = planned.schedule.after_step
    edges = even_edges(start, steps, min(MAX_INTERVALS, steps - start, cuts.rows // MIN_DRAWS))
    part_ends = np.cumsum([part.cuts for part in planned.parts])
    owners = np.array([part.source for part in planned.parts])
    by_source = np.zeros((sources, len(edges) - 1), np.int64)
    by_interval, by_second = _Padding(), _Padding()
    for first, sizes, _, numbers in read_batches(cuts, bounds, range(bounds.rows - 1), memory):
        durations = durations_of(plan.output, planned.parts, numbers)
        starts = offsets_of(sizes)[:-1]
        longest = np.maximum.reduceat(durations, starts)
        seconds = np.stack([np.add.reduceat(durations, starts), longest * sizes])
        at = start + (first + np.arange(len(sizes))) // ranks
        intervals = np.searchsorted(edges, at, "right") - 1
        by_interval.add(intervals, seconds)
        by_second.add(np.maximum(0, np.ceil(longest).astype(np.int64) - 1), seconds)
        of_cuts = owners[np.searchsorted(part_ends, numbers, "right")]
        np.add.at(by_source, (of_cuts, np.repeat(intervals, sizes)), 1)
    drawn = {source.name: np.zeros(len(edges) - 1, np.int64) for source in planned.sources}
    for source, counts in zip(planned.sources, by_source, strict=True):
        drawn[source.name] += counts
    by_duration = by_second.shares(width := -(-len(by_second) // _DURATION_BINS))
    return SpeechFigures(
        planned.name,
        Mix("step", list(map(float, edges)), {name: own.tolist() for name, own in drawn.items()}),
        by_interval.shares(),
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
