"""Describe or verify a built blend."""

from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from itertools import accumulate

from msgspec.structs import replace

from dprep.formats.blend.built import StoredBlend, find_blend
from dprep.formats.blend.catalog import BLEND_ARRAYS, STREAM_ARRAYS, WINDOW_ARRAYS, Stream
from dprep.formats.blend.config import SPLITS, Split
from dprep.formats.blend.megatron_cache import DESCRIPTION, cached_datasets
from dprep.formats.blend.ranges import Ranges, without
from dprep.formats.blend.sources import BlendSource
from dprep.formats.errors import DprepError
from dprep.formats.findings import Finding, Verdict
from dprep.formats.storage.npy import Array
from dprep.formats.tokens.collection import ShardCollection
from dprep.formats.tokens.store import Counts
from dprep.preprocess.blending.report import BlendReport, describe
from dprep.preprocess.inspecting.blend import orders
from dprep.preprocess.inspecting.blend.megatron_cache import check_gpt, documents_of
from dprep.preprocess.inspecting.blend.permutations import check_distinct, check_permutation
from dprep.preprocess.inspecting.checksums import check_files
from dprep.preprocess.inspecting.inspection import InspectedShard, Inspection
from dprep.preprocess.inspecting.tokens.duplicates import (
    DEEP_CHECKS,
    SplitDocuments,
    find_duplicates,
)
from dprep.preprocess.inspecting.tokens.verify import verify_shards

_CHECKS = "sizes", "checksums", "permutations", "sample spans", "source fingerprints", "sources"


def inspect_blend(path: str, inspection: Inspection) -> BlendReport:
    blend, sources = find_blend(path)
    report = describe(blend.catalog, blend.output.folder, complete=True)
    found = []
    try:
        sources = sources or blend.current_sources()
    except DprepError as error:
        found.append(Finding(rule="stale-index", file=blend.output.folder, message=error.message))
    gone = [
        f"source {source.name} is gone or has changed, so its past samples cannot be read"
        for source in sources or ()
        if not source.shards
    ]
    if not inspection.verify:
        return replace(report, warnings=[*report.warnings, *gone, *(f.message for f in found)])
    files = {blend.output.path(file.name): file for file in blend.files}
    found += check_files(files, inspection)
    check = _BlendCheck(blend, sources or blend.current_sources(needed=False), inspection)
    found += check.findings()
    verdict = Verdict.of([*_CHECKS, *DEEP_CHECKS * inspection.deep], found)
    return replace(report, warnings=[*report.warnings, *verdict.warnings, *gone], verify=verdict)


class _BlendCheck:
    """Checks the arrays against their rules and their shards, even if the checksums match."""

    def __init__(
        self, blend: StoredBlend, sources: list[BlendSource], inspection: Inspection
    ) -> None:
        self._output, self._catalog, self._inspection = blend.output, blend.catalog, inspection
        self._found: list[Finding] = []
        self._shards: list[list[InspectedShard]] = []
        """The shards of each source. Empty for a source that has a missing or damaged one."""
        for source in sources:
            jobs = {shard.prefix: shard.provenance for shard in source.shards}
            found, sound = verify_shards(ShardCollection.of(jobs), inspection)
            by_prefix = {shard.prefix: shard for shard in sound}
            all_sound = len(by_prefix) == len(jobs)
            self._shards.append([by_prefix[s.prefix] for s in source.shards] if all_sound else [])
            self._found += found

    def findings(self) -> list[Finding]:
        found, inspection = self._found, self._inspection
        parts: list[SplitDocuments] = []
        streams = [(s, stream) for s, i in self._catalog.splits.items() for stream in i.streams]
        with inspection.stage("indices", self._catalog.index_bytes):
            for split in self._catalog.splits:
                with inspection.collect_errors(found, self._output.folder):
                    found += self._check_draws(split)
            for split, stream in streams:
                with inspection.collect_errors(found, self._output.folder):
                    if stream.files:
                        found += self._check_stream(split, stream)
                        parts += self._parts(split, stream) if inspection.deep else ()
                inspection.progress.advance(self._catalog.index_bytes // len(streams))
        return found + (find_duplicates(parts, inspection) if inspection.deep else [])

    def _check_draws(self, split: Split) -> list[Finding]:
        index, windows = self._catalog.splits[split], self._catalog.cut == "windows"
        last = (WINDOW_ARRAYS if windows else STREAM_ARRAYS)[-1]
        sizes = [self._array(s.files + last, None).rows if s.files else 0 for s in index.streams]
        chosen, numbers = (self._array(index.files + name) for name in BLEND_ARRAYS)
        used = index.period or index.samples
        return orders.check_draws(chosen, numbers, sizes, used, in_turn=not windows)

    def _check_stream(self, split: Split, stream: Stream) -> Iterator[Finding]:
        shards, catalog = self._shards[stream.source], self._catalog
        memory = self._inspection.memory
        if catalog.cut == "windows":
            windows = self._array(stream.files + WINDOW_ARRAYS[0], (3,))
            sizes = [shard.store.tokens for shard in shards]
            if sizes:
                yield from orders.check_windows(windows, sizes, catalog.sequence_length + 1)
            return
        if stream.shard is not None:
            for dataset in cached_datasets(self._output.path(stream.files + DESCRIPTION)):
                shard = shards[stream.shard] if shards else None
                yield from check_gpt(dataset, shard, self._inspection)
            return
        packed, own = catalog.cut == "packed", self._documents(split, stream)
        shapes = [(3,), (), ()] if packed else [(), (2,), ()]
        documents, rows, shuffle = map(
            self._array, (stream.files + n for n in STREAM_ARRAYS), shapes
        )
        regular, per_epoch = stream.epoch_ends is None, stream.samples_per_epoch
        if regular and per_epoch:
            # An epoch's last row only ends the sample before it.
            firsts = range(0, rows.rows, per_epoch + 1)
            yield from check_permutation(shuffle, [(at, at + per_epoch) for at in firsts])
            if not packed:
                yield from check_permutation(documents, [(own.start, own.stop)], len(firsts))
        else:
            yield from check_distinct(shuffle, rows.rows - 1, memory)
        broken = orders.check_positions(rows, documents.rows + packed)
        broken += orders.check_range(documents, own, 0 if packed else None)
        yield from broken
        if shards and not broken:
            lengths = orders.DocumentLengths(own, partial(_lengths, shards), memory)
            if packed:
                yield from orders.check_pieces(documents, lengths)
            else:
                stride = catalog.sequence_length
                yield from orders.check_spans(documents, rows, lengths, stride, restarts=True)

    def _documents(self, split: Split, stream: Stream) -> range:
        """The split's documents, numbered across the source's shards."""
        edges = [0, *accumulate(map(int, self._catalog.config["split"].split(",")))]
        documents = sum(self._catalog.sources[stream.source].shard_documents)
        low, high = edges[SPLITS.index(split) :][:2]
        return range(*(round(Fraction(edge * documents, edges[-1])) for edge in (low, high)))

    def _parts(self, split: Split, stream: Stream) -> Iterator[SplitDocuments]:
        shards, own = self._shards[stream.source], self._documents(split, stream)
        firsts = [0, *accumulate(shard.store.documents for shard in shards)]
        if shards and stream.shard is not None:
            for dataset in cached_datasets(self._output.path(stream.files + DESCRIPTION)):
                within = documents_of(dataset, shards[stream.shard])
                own = range(firsts[stream.shard] + within.start, firsts[stream.shard] + within.stop)
        excluded: Ranges = self._catalog.sources[stream.source].excluded
        for low, high in without((own.start, own.stop), excluded if split == "train" else []):
            for shard, span in _spans(shards, low, high):
                yield SplitDocuments(shard, span, split)

    def _array(self, name: str, width: tuple[int, ...] | None = ()) -> Array:
        return Array.of_integers(self._output.path(name), width)


def _spans(
    shards: list[InspectedShard], first: int, last: int
) -> Iterator[tuple[InspectedShard, range]]:
    """Cut a range of a source's documents into one range for each shard."""
    for shard in shards:
        if span := range(max(0, first), min(shard.store.documents, last)):
            yield shard, span
        first, last = first - shard.store.documents, last - shard.store.documents


def _lengths(shards: list[InspectedShard], first: int, last: int) -> Iterator[Counts]:
    for shard, span in _spans(shards, first, last):
        yield from shard.store.document_lengths(span.start, span.stop)
