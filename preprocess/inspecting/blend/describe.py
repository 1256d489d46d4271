"""Describe or verify a built blend."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

from msgspec.structs import replace

from dprep.formats.blend.built import StoredBlend, find_blend
from dprep.formats.blend.catalog import BLEND_ARRAYS, STREAM_ARRAYS, WINDOW_ARRAYS, Stream
from dprep.formats.blend.config import Split
from dprep.formats.blend.megatron_cache import DESCRIPTION, cached_datasets
from dprep.formats.blend.ranges import Ranges, subtract
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.splits import hashed_checksum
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
        if source.is_gone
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
        self._sources = sources
        self._training = list(map(self._verified, sources))
        self._valid = {n: self._verified(s.valid) for n, s in enumerate(sources) if s.valid}

    def _verified(self, source: BlendSource) -> list[InspectedShard]:
        """Empty for a source that has a missing or damaged shard."""
        jobs = {shard.prefix: shard.provenance for shard in source.shards}
        found, sound = verify_shards(ShardCollection.of(jobs), self._inspection)
        self._found += found
        by_prefix = {shard.prefix: shard for shard in sound}
        return [by_prefix[s.prefix] for s in source.shards] if len(by_prefix) == len(jobs) else []

    def _shards(self, split: Split, stream: Stream) -> list[InspectedShard]:
        training = self._training[stream.source]
        return self._valid.get(stream.source, training) if split == "valid" else training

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
        shards, catalog = self._shards(split, stream), self._catalog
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
        packed, ranges = catalog.cut == "packed", self._documents(split, stream)
        size = sum(catalog.sources[stream.source].data_for(split).shard_documents)
        own = range(ranges[0][0], ranges[-1][1]) if ranges else range(size)
        shapes = [(3,), (), ()] if packed else [(), (2,), ()]
        documents, rows, shuffle = map(
            self._array, (stream.files + n for n in STREAM_ARRAYS), shapes
        )
        regular, per_epoch = stream.epoch_ends is None, stream.samples_per_epoch
        if regular and per_epoch:
            # An epoch's last row only ends the sample before it.
            firsts = range(0, rows.rows, per_epoch + 1)
            yield from check_permutation(shuffle, [(at, at + per_epoch) for at in firsts])
            if ranges and not packed:
                yield from check_permutation(documents, ranges, len(firsts))
        else:
            yield from check_distinct(shuffle, rows.rows - 1, memory)
        broken = orders.check_positions(rows, documents.rows + packed)
        broken += orders.check_range(documents, own, 0 if packed else None)
        yield from broken
        if len(ranges) > 1 and not broken:
            yield from orders.check_split(documents, ranges, 0 if packed else None)
        if shards and not broken:
            lengths = orders.DocumentLengths(own, partial(_lengths, shards), memory)
            if packed:
                yield from orders.check_pieces(documents, lengths)
            else:
                stride = catalog.sequence_length
                yield from orders.check_spans(documents, rows, lengths, stride, restarts=True)

    def _documents(self, split: Split, stream: Stream) -> Ranges:
        """The split's, numbered across the source's shards. Empty if they can no longer be told."""
        entry, shards = self._catalog.sources[stream.source], self._sources[stream.source].shards
        if (data := entry.data_for(split)) is not entry:
            return [(0, sum(data.shard_documents))]
        rule = self._catalog.split_rule(entry)
        if rule.hashed and rule.hashed != hashed_checksum(shards):
            return []
        return rule.documents(split, shards, sum(entry.shard_documents))

    def _parts(self, split: Split, stream: Stream) -> Iterator[SplitDocuments]:
        shards, own = self._shards(split, stream), self._documents(split, stream)
        firsts = [0, *accumulate(shard.store.documents for shard in shards)]
        if shards and stream.shard is not None:
            for dataset in cached_datasets(self._output.path(stream.files + DESCRIPTION)):
                within = documents_of(dataset, shards[stream.shard])
                own = [(firsts[stream.shard] + within.start, firsts[stream.shard] + within.stop)]
        excluded: Ranges = self._catalog.sources[stream.source].excluded
        for low, high in subtract(own, excluded if split == "train" else []):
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
