"""From a step and a rank to the records of that batch, for loaders and inspect alike."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dprep.formats import storage
from dprep.formats.errors import DamagedError, UsageError, list_choices
from dprep.formats.manifest import Output
from dprep.formats.speech.built import StoredPlan
from dprep.formats.speech.catalog import ManifestIndex, SpeechShard, SpeechSource, schedule_files
from dprep.formats.speech.manifests import audio_sources, beside, data_cuts
from dprep.formats.speech.records import AudioMember, Record, decode_record
from dprep.formats.storage import npy
from dprep.formats.storage.inputs import identify
from dprep.formats.storage.random_access import RandomAccess, Values

_REBUILD = "Run `dprep speech build` again, with --overwrite."
_ROWS_AT_ONCE, _RECORDS_AT_ONCE = 1 << 16, 1 << 10


class Located(NamedTuple):
    record: Record
    source: SpeechSource
    shard: SpeechShard
    part: ManifestIndex
    within: int = 0
    """Its place in the part."""

    @property
    def place(self) -> str:
        return f"{self.shard.manifest.path}, {self.part.numbering} {self.record.line}"

    def transcripts(self) -> list[tuple[str, Any]]:
        """The text and language of each supervision that has a text."""
        entry, source = self.record.entry, self.source
        found = [(entry.get(source.text_field), entry.get(source.lang_field))]
        if not self.record.span:
            supervisions = (s for cut in data_cuts(entry) for s in cut.get("supervisions", ()))
            found = [(each.get("text"), each.get("language")) for each in supervisions]
        return [(text, language) for text, language in found if text is not None]

    def audio_files(self) -> list[str]:
        """Those that lie outside any tar."""
        record, manifest = self.record, self.shard.manifest.path
        if record.span:
            return [] if record.members else [beside(manifest, record.entry["audio_filepath"])]
        sources = audio_sources(record.entry)
        return [beside(manifest, audio["source"]) for audio in sources if audio["type"] == "file"]


class Batches:
    """One set of a plan. Files are opened as they are needed, so it can be sent to a worker."""

    def __init__(self, plan: StoredPlan, name: str, *, use_mmap: bool = True) -> None:
        sets = {each.name: each for each in plan.catalog.sets}
        if name not in sets:
            raise UsageError(
                f"{plan.output.folder} has no set {name!r}", f"It has: {list_choices(name, sets)}"
            )
        self.set = sets[name]
        self.world_size = plan.catalog.world_size
        self.steps = self.set.schedule.steps
        self.first_step = self.set.schedule.after_step
        self._plan = plan
        self._sizes = {file.name: file.size for file in plan.files}
        self._firsts = [0, *accumulate(part.cuts for part in self.set.parts)]
        self._files = RandomAccess(use_mmap=use_mmap)
        self._arrays: dict[str, Values] = {}
        self._parts: dict[int, tuple[Values, Values]] = {}
        self._checked: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self._plan, self.set.name)

    def steps_of(self, rank: int) -> int:
        """In evaluation, the last step may have no batch for the last ranks."""
        if not 0 <= rank < self.world_size:
            raise UsageError(
                f"there is no rank {rank} in a plan for world size {self.world_size}",
                "Run `dprep speech build` with the --world-size that you train on.",
            )
        return self.first_step + len(range(rank, self.set.schedule.batches, self.world_size))

    def numbers(self, step: int, rank: int) -> list[int]:
        """The records of a batch. Steps count from 0 here."""
        if not (first := self.first_step) <= step < (steps := self.steps_of(rank)):
            raise IndexError(f"step {step}: rank {rank} has the steps {first:,} to {steps - 1:,}")
        cuts, bounds = map(self._array, schedule_files(self.set.stem))
        at = (step - first) * self.world_size + rank
        with suppress(IndexError):
            places = range(bounds[at], bounds[at + 1])
            # The last is looked up first, so that a damaged bound costs no time or memory.
            if places.start >= 0 and places and cuts[places[-1]] >= 0:
                numbers = [cuts[place] for place in places]
                if max(numbers) < self._firsts[-1]:
                    return numbers
        raise DamagedError(f"{self._plan.output.folder}: batch {at} is damaged", _REBUILD)

    def record(self, number: int) -> Located:
        at = bisect_right(self._firsts, number) - 1
        try:
            part, within = self.set.parts[at], number - self._firsts[at]
            if at not in self._parts:
                self._parts[at] = self._array(part.files[0]), self._array(part.files[1])
            records, offsets = self._parts[at]
            record = decode_record(records[offsets[within] : offsets[within + 1]])
            if record.span and not isinstance(record.entry.get("audio_filepath"), str):
                raise ValueError("it names no audio file")
        except (IndexError, ValueError) as error:
            raise DamagedError(
                f"{self._plan.output.folder}: record {number} is damaged: {error}", _REBUILD
            ) from error
        source = self.set.sources[part.source]
        return Located(record, source, source.shards[part.shard], part, within)

    def tokens(self, located: Located) -> int:
        """As many as the build counted."""
        counts = self._array(located.part.tokens_file)
        return int(counts[2 * located.within] + counts[2 * located.within + 1])

    def records(self) -> Iterator[Located]:
        return map(self.record, range(self._firsts[-1]))

    def member(self, shard: SpeechShard, member: AudioMember) -> bytes:
        archive = shard.companions[member.companion]
        if archive.path not in self._checked:
            now = identify(archive.path)
            if now.content != archive.content:
                raise DamagedError(f"{archive.path} has changed since it was indexed", _REBUILD)
            self._checked.add(archive.path)
        return self._files.read(archive.path, member.offset, member.size)

    def _array(self, name: str) -> Values:
        if name not in self._arrays:
            path, size = self._plan.output.path(name), self._sizes[name]
            if storage.file_size(path) != size:
                raise DamagedError(f"{path} is missing, or not of its recorded size", _REBUILD)
            is_npy = name.endswith(".npy")
            layout = npy.read_layout(path) if is_npy else npy.NpyLayout(np.dtype("u1"), (size,), 0)
            self._arrays[name] = self._files.values(
                path, layout.offset, math.prod(layout.shape), layout.dtype
            )
        return self._arrays[name]


def read_array(output: Output, name: str) -> npt.NDArray[Any]:
    layout = npy.read_layout(path := output.path(name))
    storage.read_into(path, layout.offset, array := np.empty(layout.shape, layout.dtype))
    return array


def read_records(output: Output, part: ManifestIndex) -> Iterator[Record]:
    """In order, and before the plan is finished too."""
    offsets = read_array(output, part.files[1])
    for at in range(0, part.cuts, _RECORDS_AT_ONCE):
        ends = offsets[at : at + _RECORDS_AT_ONCE + 1]
        data = storage.read(output.path(part.files[0]), int(ends[0]), int(ends[-1] - ends[0]))
        for start, end in pairwise((ends - ends[0]).tolist()):
            yield decode_record(data[start:end])


def durations_of(
    output: Output, parts: list[ManifestIndex], numbers: npt.NDArray[np.int64]
) -> npt.NDArray[np.float64]:
    """Of some records, in seconds."""
    files = [(output.path(part.files[2]), part.cuts) for part in parts]
    return _gather(files, numbers, np.empty(len(numbers)))


def tokens_of(
    output: Output, parts: list[ManifestIndex], numbers: npt.NDArray[np.int64]
) -> npt.NDArray[np.int32]:
    """Of some records: each one's input and output."""
    files = [(output.path(part.tokens_file), part.cuts) for part in parts]
    return _gather(files, numbers, np.empty((len(numbers), 2), np.int32))


def _gather(
    files: list[tuple[str, int]], numbers: npt.NDArray[np.int64], found: npt.NDArray[Any]
) -> npt.NDArray[Any]:
    """Only the stretches that hold any of the rows are read."""
    order = np.argsort(numbers)
    wanted, first = numbers[order], 0
    for path, rows in files:
        low, end = np.searchsorted(wanted, [first, first + rows])
        if low < end:
            array = npy.Array(path, npy.read_layout(path))
            if array.layout.shape != (rows, *found.shape[1:]):
                raise DamagedError(f"{path} does not describe {rows:,} cuts", _REBUILD)
        while low < end:
            start = int(wanted[low])
            high = min(end, np.searchsorted(wanted, start + _ROWS_AT_ONCE))
            block = array.read(start - first, int(wanted[high - 1]) + 1 - first)
            found[order[low:high]] = block[wanted[low:high] - start]
            low = high
        first += rows
    return found
