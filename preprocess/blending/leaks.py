"""Warnings that evaluation data is trained on, or is far from the share that was asked for."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, compress, repeat

import numpy as np

from dprep.formats.base.units import count_of, name_files
from dprep.formats.blend.config import Split
from dprep.formats.blend.ranges import Ranges, subtract, within
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.splits import DocumentHasher, SplitRule
from dprep.formats.manifest import Output
from dprep.formats.storage.inputs import Content, InputFile, plain_name
from dprep.formats.tokens.origins import LINE_BITS
from dprep.formats.tokens.store import Counts
from dprep.preprocess.blending.opened_sources import OpenedSources

_MOST_COMPARED = 2**20
_MANY_FILES = 10


@dataclass(frozen=True)
class _Data:
    """A source's training data, or its `valid`."""

    source: BlendSource
    rule: SplitRule
    excluded: Ranges

    @property
    def inputs(self) -> dict[Output, list[InputFile]]:
        """Converted shards keep only their inputs' paths, and so have none here."""
        jobs = (shard.provenance for shard in self.source.shards if shard.provenance)
        return {job.output: job.inputs for job in jobs if job.catalog.origin_files is None}

    def places(self, split: Split, numbers: dict[Content, int]) -> Iterator[Counts]:
        """`file << LINE_BITS | line` of its documents in a split, for the numbered files."""
        shards, hasher, end = self.source.shards, DocumentHasher(), 0
        sizes = [shard.documents for shard in shards]
        ranges = self.rule.ranges(split, sum(sizes))
        ranges = subtract(ranges, self.excluded) if split == "train" else ranges
        renumbered = {
            output: np.array([numbers.get(file.content, -1) for file in files])
            for output, files in self.inputs.items()
            if any(file.content in numbers for file in files)
        }
        for shard, size in zip(shards, sizes, strict=True) if ranges else ():
            first, end = end, end + size
            if not (job := shard.provenance) or (own := renumbered.get(job.output)) is None:
                continue
            hashes = self.rule.hash_range(split)
            masks = hasher.within(shard, hashes) if hashes else repeat(np.ones(1, np.bool_))
            for places, chosen in zip(job.places(shard.prefix), masks, strict=False):
                files, lines = np.divmod(places, 1 << LINE_BITS)
                chosen = chosen & within(np.arange(first, first := first + len(places)), ranges)
                yield (own[files] << LINE_BITS | lines)[chosen & (own[files] >= 0) & (lines > 0)]


def leak_warnings(opened: OpenedSources) -> Iterator[str]:
    """Other shards may hold the same records, if they were made from the same input files."""
    if opened.config.megatron or opened.config.order:  # which split otherwise
        return
    trained = [
        _Data(source, opened.split_rules[number], opened.excluded(number))
        for number, source in enumerate(opened.sources)
    ]
    valid = [_Data(s.valid, SplitRule((0, 1, 0)), []) for s in opened.sources if s.valid]
    rules: dict[Content, set[object]] = defaultdict(set)
    paths: dict[Content, str] = {}
    for data in trained + valid:
        for file in chain(*data.inputs.values()):
            split_by = plain_name(file.path) if data.rule.hashed else data.source.fingerprint
            rules[file.content].add((data.rule.shares, split_by))
            paths[file.content] = file.path
    shared = [content for content, own in rules.items() if len(own) > 1]
    numbers = {content: number for number, content in enumerate(shared)}
    drawn = list(compress(trained, opened.weights))
    for data in trained + valid if shared else ():
        held = _held_out(data, numbers)
        for other in drawn if len(held) else ():
            met = np.zeros(len(held), bool)
            for places in other.places("train", numbers):
                at = held.searchsorted(places) % len(held)
                met[at[held[at] == places]] = True
            if met.any():
                files = [paths[shared[number]] for number in np.unique(held[met] >> LINE_BITS)]
                records = "at least " * (len(held) == _MOST_COMPARED)
                records += count_of(int(met.sum()), "record")
                yield (
                    f"source {other.source.name} trains on {records} that source "
                    f"{data.source.name} is evaluated on, from {name_files(files)}. Name each file "
                    "once, or give the sources that share it the same `holdout`"
                )


def name_warnings(opened: OpenedSources) -> Iterator[str]:
    """Files of one name hold out the same lines, which skews the share if each has few."""
    for number, (source, rule) in enumerate(zip(opened.sources, opened.split_rules, strict=True)):
        if not rule.hashed:
            continue
        inputs = chain(*_Data(source, rule, []).inputs.values())
        names = Counter(plain_name(file.path) for file in inputs if file.size)
        documents = opened.document_count(number)
        for name, files in names.most_common(1):
            # Then a single draw of the hash decides more than the whole share.
            if files >= _MANY_FILES and files > documents * (1 - rule.shares[0] / sum(rule.shares)):
                yield (
                    f"source {source.name} has {files:,} input files named {name}, which all hold "
                    "out the same lines, so its share may be far from `holdout`. Give them "
                    "distinct names, or use `split`"
                )


def _held_out(data: _Data, numbers: dict[Content, int]) -> Counts:
    """Sorted. Of very many, the first stand for all."""
    found, room = [np.empty(0, np.int64)], _MOST_COMPARED
    for split in ("valid", "test"):
        for places in data.places(split, numbers):
            found.append(places[:room])
            room -= len(found[-1])
    return np.unique(np.concatenate(found))
