"""From a config's `exclude` to the documents of each source."""

import os
from collections import defaultdict
from typing import NamedTuple

from dprep.formats.blend.config import BlendConfig
from dprep.formats.blend.input_lines import InputLines, LineRange
from dprep.formats.blend.ranges import Ranges, format_ranges, merged
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.steering import EVERY_LINE, Exclusion
from dprep.formats.errors import InputError


class Excluded(NamedTuple):
    documents: dict[str, Ranges]
    """By source, counted through its shards."""
    lines: dict[str, Ranges]
    """By input file. A file that is excluded whole is not here: it has no line that could shift."""


def find_excluded(config: BlendConfig, sources: list[BlendSource]) -> Excluded:
    """An entry that names no document is refused."""
    if not (entries := config.steering.exclude):
        return Excluded({}, {})
    by_shard, lines = _from_files(entries, sources, os.path.dirname(config.path))
    numbered = defaultdict(list)
    for entry in entries:
        numbered[entry.source].append(entry)
    found = {}
    for source in sources:
        if source.name not in numbered and not any(s.prefix in by_shard for s in source.shards):
            continue
        ranges, before = [], 0
        for shard in source.shards:
            ranges += [(before + a, before + b) for a, b in by_shard.get(shard.prefix, ())]
            before += shard.documents
        for entry in numbered[source.name]:
            if (last := max((end for _, end in entry.numbers), default=0)) > before:
                raise entry.place.error(
                    f"source {source.name} has documents 0 to {before - 1:,}, and no {last - 1:,}"
                )
            ranges += entry.numbers
        found[source.name] = merged(ranges)
    return Excluded({name: ranges for name, ranges in found.items() if ranges}, lines)


def _from_files(
    entries: list[Exclusion], sources: list[BlendSource], folder: str
) -> tuple[dict[str, Ranges], dict[str, Ranges]]:
    """The documents that the entries name in each shard, and the lines in each input file."""
    inputs = InputLines((s.prefix, s.provenance) for source in sources for s in source.shards)
    wanted: list[tuple[Exclusion, LineRange]] = []
    by_file: dict[str, Ranges] = defaultdict(list)
    for entry in entries:
        try:
            if entry.file is not None:
                file = inputs.file(entry.file, folder)
                wanted += [(entry, LineRange(file, *lines)) for lines in entry.numbers]
                if entry.numbers is not EVERY_LINE:
                    by_file[file] += entry.numbers
        except InputError as error:
            cure = f"{error.cure}\nFor shards that dprep did not tokenize, write "
            cure += "{source: NAME, documents: [7, 10-12]}."
            raise entry.place.error(error.message, cure) from error
    found, matched = inputs.documents([lines for _, lines in wanted])
    for (entry, (file, start, end)), has_any in zip(wanted, matched, strict=True):
        if not has_any:
            numbers = format_ranges([(start, end)])
            lines = "any line" if entry.numbers is EVERY_LINE else f"line {numbers}"
            raise entry.place.error(
                f"no document of these sources starts at {lines} of {file}",
                "Give the line that `dprep inspect --doc` shows for it.",
            )
    return found, {file: merged(ranges) for file, ranges in by_file.items()}
