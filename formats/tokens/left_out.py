"""Warnings of shards that lie where a user pointed, but are not read."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dprep.formats import storage
from dprep.formats.base.units import name_files
from dprep.formats.errors import DprepError
from dprep.formats.manifest import Output
from dprep.formats.tokens import registry
from dprep.formats.tokens.collection import SHARD_JOBS, ShardCollection

_NESTED_DEPTH = 4
_NESTED_NAMED = 10


def left_out_warnings(places: Iterable[str]) -> list[str]:
    """A dprep folder is read by its manifest, whatever has been copied into it since."""
    whole, _ = _expand_places(places := list(places))
    folders = (place for place in whole if storage.stat(os.path.join(place, Output("").manifest)))
    unlisted = [prefix for folder in folders for prefix in ShardCollection.at(folder).unlisted]
    warning = f"left out, as not in their folder's manifest: {name_files(unlisted)}"
    return [warning] * bool(unlisted) + nested_warnings(places)


def nested_warnings(places: Iterable[str]) -> list[str]:
    """Subfolders are not read unless they are named too, so warn of those that hold shards."""
    folders, used = _expand_places(places)
    found = list(dict.fromkeys(line for folder in folders for line in _nested(folder, used)))
    if len(found) > _NESTED_NAMED + 1:
        found[_NESTED_NAMED:] = [f"{len(found) - _NESTED_NAMED:,} more such folders were left out"]
    return found


def _nested(folder: str, used: set[str], depth: int = 0) -> Iterator[str]:
    with suppress(DprepError):  # skip a folder that cannot be read, such as lost+found
        if depth and (job := Output(folder).job()):
            if depth == 1 or job in SHARD_JOBS:  # deeper jobs of other kinds are cached blends
                yield f"{folder} is another job's, and was left out"
            return
        entries = storage.folder_stats(folder)
        shards = map(registry.files_of, registry.prefixes_of(entries) if depth else ())
        if any(entries.keys() >= set(files) for files in shards):
            yield f"{folder} holds other shards, and was left out"
        elif depth < _NESTED_DEPTH:
            for inner, found in sorted(entries.items()):
                hidden = os.path.basename(inner).startswith(".")
                if found and found.kind == "folder" and not hidden and inner not in used:
                    yield from _nested(inner, used, depth + 1)


def _expand_places(places: Iterable[str]) -> tuple[list[str], set[str]]:
    """The folders that these paths or globs name, and every folder that they take shards from."""
    whole, used = [], set()
    for place in places:
        if os.path.basename(place) == Output("").manifest:
            place = os.path.dirname(place)
        for match in (not storage.stat(place) and storage.glob(place)) or [place]:
            if storage.is_folder(match) and not storage.stat(f"{match}.idx"):
                whole.append(match)
            else:
                used.add(os.path.dirname(match))
    return list(dict.fromkeys(whole)), used.union(whole)
