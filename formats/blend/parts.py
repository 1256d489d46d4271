"""Which shard and which input file each of a source's documents came from, by the manifests."""

from collections import Counter, defaultdict
from functools import cache

from msgspec.structs import replace

from dprep.formats.blend.catalog import ShardRange
from dprep.formats.blend.sources import BlendSource
from dprep.formats.manifest import Output
from dprep.formats.tokens.collection import Provenance


def shard_ranges(source: BlendSource, shard_documents: list[int]) -> list[ShardRange]:
    """Its shards, and then its input files, which outlast a change of tokenizer or sharding."""
    shards: list[ShardRange] = []
    files: list[ShardRange] = []
    jobs = {
        shard.provenance.output: shard.provenance for shard in source.shards if shard.provenance
    }
    stretches = cache(lambda output: _stretches(jobs[output]))
    converted: dict[Output, tuple[int, int]] = {}
    start = 0
    for shard, documents in zip(source.shards, shard_documents, strict=False):
        shards.append(ShardRange(shard.prefix, shard.fingerprint, start, end := start + documents))
        if (job := shard.provenance) and job.catalog.origin_files:
            converted[job.output] = converted.get(job.output, (start,))[0], end
        for own in stretches(job.output)[shard.prefix] if job else ():
            part = replace(own, start=start + own.start, end=start + own.end)
            if files and _follows(files[-1], part):
                part = replace(files.pop(), end=part.end)
            files.append(part)
        start = end
    for output, span in converted.items():
        files += (ShardRange(file.path, "", *span) for file in jobs[output].origin_files)
    return shards + files


def _stretches(job: Provenance) -> dict[str, list[ShardRange]]:
    """By shard, and counted from its start."""
    totals, seen = Counter[int](), Counter[int]()
    for shard in job.shards.values():
        for stretch in shard.stretches:
            totals[stretch.input] += stretch.documents
    found = defaultdict(list)
    for prefix, shard in job.shards.items():
        start = 0
        for stretch in shard.stretches:
            if (number := stretch.input) < len(job.inputs):
                file = job.inputs[number]
                # Other options may keep other records of the same file.
                content = f"{file.size} {file.sample_checksum} {totals[number]}"
                end = start + stretch.documents
                found[prefix].append(ShardRange(file.path, content, start, end, seen[number]))
            start += stretch.documents
            seen[number] += stretch.documents
    return found


def _follows(first: ShardRange, second: ShardRange) -> bool:
    after = first.content, first.end, first.skipped + first.end - first.start
    return after == (second.content, second.start, second.skipped)
