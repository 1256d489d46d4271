"""Warnings that held-out or excluded documents have changed since an earlier blend."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import count_of
from dprep.formats.blend.built import BlendRequest, StoredBlend
from dprep.formats.blend.catalog import BlendCatalog, ShardRange, SourceEntry
from dprep.formats.blend.config import normalized
from dprep.formats.blend.parts import shard_ranges
from dprep.formats.blend.ranges import (
    Ranges,
    count,
    format_ranges,
    intersect,
    merged,
    subtract,
    without,
)
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.splits import SplitRule
from dprep.formats.errors import DprepError
from dprep.formats.manifest import Output
from dprep.formats.storage.inputs import plain_name
from dprep.formats.tokens.collection import ShardFinder


def drift_warnings(
    request: BlendRequest,
    catalog: BlendCatalog,
    sources: list[BlendSource],
    others: Iterable[StoredBlend],
) -> list[str]:
    """Each is given once, against the latest earlier blend that shows it."""
    new, found = _NewBlend(request, catalog, sources), dict[tuple[str, str], str]()
    for blend in _earlier(request.folder, others):
        remove = f"dprep cache rm {shlex.quote(blend.output.folder)}"
        forget = f"If no run needs that blend, `{remove}` ends this warning"
        for pair in new.pairs(blend):
            for subject, text in *pair.split_warnings(), *new.exclusion_warnings(blend, pair):
                found.setdefault((pair.new.entry.name, subject), f"{text}. {forget}")
    return list(dict.fromkeys(found.values()))


def _earlier(folder: str, blends: Iterable[StoredBlend]) -> list[StoredBlend]:
    """The latest first. Going back to an old blend is no change from those that came after it."""

    def built_at(folder: str) -> float:
        found = storage.stat(os.path.join(folder, Output("").manifest))
        return found.mtime_ns if found else float("inf")

    now, others = built_at(folder), {b.output.folder: b for b in blends}
    times = {other: built_at(other) for other in others if other != folder}
    return [others[f] for f in sorted(times, key=lambda f: -times[f]) if times[f] <= now]


@dataclass(frozen=True)
class _SplitSource:
    """A source of a blend, with its held-out and its training documents."""

    catalog: BlendCatalog
    entry: SourceEntry
    parts: list[ShardRange]

    @cached_property
    def rule(self) -> SplitRule:
        return self.catalog.split_rule(self.entry)

    @cached_property
    def held_out(self) -> Ranges:
        """Empty under `holdout`, where the rule and the files tell what has moved."""
        sizes, shares = self.entry.shard_documents, self.rule.shares
        if not self.catalog.config.get("megatron"):
            return without((0, sum(sizes)), self.rule.ranges("train", sum(sizes)))
        share = normalized(shares)[0]  # Megatron splits each shard by itself
        shards = pairwise(accumulate(sizes, initial=0))
        return merged((start + round(share * (end - start)), end) for start, end in shards)

    @cached_property
    def training(self) -> Ranges:
        whole = [(0, sum(self.entry.shard_documents))]
        return subtract(whole, merged([*self.held_out, *self.entry.excluded]))

    @property
    def input_files(self) -> list[ShardRange]:
        """The parts that follow its shards."""
        return self.parts[len(self.entry.shard_documents) :]

    @cached_property
    def hashed_files(self) -> set[tuple[str, str]]:
        """The name and any known content of its input files, or else of its shards."""
        if not (files := self.input_files):
            return {(plain_name(part.path), part.content) for part in self.parts}
        # Without the count of documents, which a filter changes and the hash does not follow.
        return {(plain_name(part.path), part.content.rpartition(" ")[0]) for part in files}

    @cached_property
    def by_path(self) -> dict[str, Ranges]:
        found = defaultdict(list)
        for part in self.parts:
            found[part.path].append((part.start, part.end))
        return found

    @cached_property
    def by_content(self) -> dict[str, list[ShardRange]]:
        found = defaultdict(list)
        for part in self.parts:
            if part.content:
                found[part.content].append(part)
        return found


@dataclass(frozen=True)
class _OldAndNew:
    """An earlier blend's source and a new one, which share data or a path."""

    old: _SplitSource
    new: _SplitSource

    @cached_property
    def matches(self) -> list[tuple[int, int, int]]:
        """Each range of new documents that the old source had too, and how far it has shifted."""
        found = []
        for old in self.old.parts:
            for new in self.new.by_content.get(old.content, ()):
                shift = (new.start - new.skipped) - (old.start - old.skipped)
                found.append(
                    (max(new.start, old.start + shift), min(new.end, old.end + shift), shift)
                )
        return [match for match in found if match[0] < match[1]]

    @cached_property
    def matched(self) -> Ranges:
        return merged((start, end) for start, end, _ in self.matches)

    def renumbered(self, old: Ranges) -> Ranges:
        return merged(
            (a + shift, b + shift)
            for start, end, shift in self.matches
            for a, b in intersect([(start - shift, end - shift)], old)
        )

    def split_warnings(self) -> Iterator[tuple[str, str]]:
        old, new = self.old, self.new
        about = f"source {new.entry.name}, since blend {old.catalog.key}"
        harm = "so the two runs' validation and test losses do not compare"
        cure = "Keep the sources and `split` as they were, and add data as a source of its own"
        effect = "held-out ones may have moved into training, or the reverse"
        if old.rule.hashed or new.rule.hashed:
            if cause := self._changed_for_the_hash():
                yield "moved", f"in {about}, {cause}, so {effect}"
            return
        cure += ", or start anew with `holdout`"
        moved = [
            f"{count(documents):,} of its {count(before):,} {what}"
            for before, now, what in (
                (old.held_out, new.training, "held-out documents moved into training"),
                (old.training, new.held_out, "training documents became held out"),
            )
            if (documents := intersect(self.renumbered(before), now))
        ]
        if moved:
            yield "moved", f"in {about}, {' and '.join(moved)}, {harm}. {cure}"
        elif path := self._changed_across_the_split():
            cause = f"the documents of {path} or their order may have changed"
            yield "moved", f"in {about}, {cause}, so {effect}. {cure}"

    def _changed_for_the_hash(self) -> str | None:
        old, new = self.old, self.new
        if (old.rule.shares, bool(old.rule.hashed)) != (new.rule.shares, bool(new.rule.hashed)):
            return "its documents are split by another `holdout` or `split`"
        # Files that come as others go may be those, renamed, edited, cut up or in another format.
        was, now = old.hashed_files, new.hashed_files
        converted = {name for name, content in was ^ now if not content}
        converted &= {name for name, _ in was} & {name for name, _ in now}
        gone, come = ({name for name, _ in files} - converted for files in (was - now, now - was))
        if gone and come:
            return f"the documents of {min(gone)} may have another name or be on other lines"
        return None

    def _changed_across_the_split(self) -> str | None:
        old, new = self.old, self.new
        if not old.parts:  # its data is gone, and only its place was recorded
            return ", ".join(old.entry.paths) if old.held_out or new.held_out else None
        old_matched = merged((start - shift, end - shift) for start, end, shift in self.matches)
        held, trained = subtract(old.held_out, old_matched), subtract(old.training, old_matched)
        holds, trains = subtract(new.held_out, self.matched), subtract(new.training, self.matched)
        # A shard's name says less than an input file's: other files may fill it now.
        parts = old.input_files if old.input_files and new.input_files else old.parts
        for path in dict.fromkeys(part.path for part in parts):
            was, now = old.by_path[path], new.by_path.get(path, ())
            if (intersect(was, held) and intersect(now, trains)) or (
                intersect(was, trained) and intersect(now, holds)
            ):
                return path
        return None


class _NewBlend:
    def __init__(
        self, request: BlendRequest, catalog: BlendCatalog, sources: list[BlendSource]
    ) -> None:
        self._request, self._catalog, self._finder = request, catalog, ShardFinder()
        self._opened = {source.fingerprint: source for source in sources if source.shards}
        self._compared: set[tuple[object, ...]] = set()

    def pairs(self, blend: StoredBlend) -> Iterator[_OldAndNew]:
        alike = _split_rule(blend.catalog) == _split_rule(self._catalog)
        kept = {entry.fingerprint: entry for entry in blend.catalog.sources if alike}
        changed = frozenset(
            entry.name
            for entry in self._catalog.sources
            if entry.weight and not _same_parts(kept.get(entry.fingerprint), entry)
        )
        drawn = {s.source for s in blend.catalog.splits["train"].streams if s.drawn}
        for number in sorted(drawn) if changed else ():
            entry = blend.catalog.sources[number]
            # Compare once: blends that differ only in seed, weights or length split alike.
            case = (
                entry.fingerprint,
                *entry.paths,
                repr(entry.split),
                blend.catalog.key if entry.excluded else None,
            )
            if (key := (*case, _split_rule(blend.catalog), changed)) in self._compared:
                continue
            self._compared.add(key)
            moved = [storage.resolve(path, blend.output.folder) for path in entry.relative_paths]
            places = self._sources_with([*entry.paths, *moved])
            parts = self._old_parts(blend, entry, nearby=bool(places))
            related = places | self._sources_with(k for p in parts for k in (p.path, p.content))
            for new in (each for name, each in related.items() if name in changed):
                yield _OldAndNew(_SplitSource(blend.catalog, entry, parts), new)

    def exclusion_warnings(self, blend: StoredBlend, pair: _OldAndNew) -> Iterator[tuple[str, str]]:
        """Where `exclude` may no longer mean the documents that it meant in the old blend."""
        old, new = pair.old, pair.new
        if not old.entry.excluded:
            return
        blend_name = f"blend {old.catalog.key}"
        effect = "so other documents may be there now"
        cure = "Check them with `dprep inspect --doc`, and correct `exclude`"
        for file, lines in self._shifted_lines(blend, pair):
            cause = f"that may not be the file that {blend_name} excluded from"
            named = f"{file}:{format_ranges(lines)}"
            yield file, f"`exclude` names {named}, but {cause}, {effect}. {cure}"
        entries = self._request.config.steering.exclude
        numbers = (span for e in entries if e.source == new.entry.name for span in e.numbers)
        in_place = merged((start, end) for start, end, shift in pair.matches if not shift)
        if shifted := subtract(intersect(numbers, old.entry.excluded), in_place):
            named = f"documents {format_ranges(shifted)} of source {new.entry.name}"
            cause = f"its data has changed since {blend_name} excluded those numbers"
            yield "numbers", f"`exclude` names {named}, but {cause}, {effect}. {cure}"
        continues = any(ancestor.key == old.catalog.key for ancestor in new.catalog.lineage)
        if continues and (back := intersect(pair.renumbered(old.entry.excluded), new.training)):
            named = f"{count_of(count(back), 'document')} that {blend_name} excluded"
            yield "back", f"source {new.entry.name} brings back {named}. Name them in `exclude`"

    def _shifted_lines(self, blend: StoredBlend, pair: _OldAndNew) -> Iterator[tuple[str, Ranges]]:
        old, new = pair.old, pair.new
        unknown = subtract(new.entry.excluded, pair.matched)
        others = subtract(new.entry.excluded, pair.renumbered(old.entry.excluded))
        named = recorded = self._catalog.excluded_lines or {}
        if old.catalog.excluded_lines is None:  # then only the documents' numbers tell
            unknown = intersect(unknown, old.entry.excluded)
        else:
            recorded = {self._path_now(blend, f): r for f, r in old.catalog.excluded_lines.items()}
        was, now = ({part.path: part.content for part in each.parts} for each in (old, new))
        for file in filter(new.by_path.__contains__, named):
            # A new blank line changes no shard, and still shifts the lines after it.
            edited = was.get(file, now[file]) != now[file]
            lines = intersect(named[file], recorded.get(file, []))
            if lines and intersect(new.by_path[file], others if edited else unknown):
                yield file, lines

    def _old_parts(
        self, blend: StoredBlend, entry: SourceEntry, *, nearby: bool
    ) -> list[ShardRange]:
        """Data elsewhere is not opened: it may lie in a bucket that is slow, or out of reach."""
        if entry.parts:
            return [replace(part, path=self._path_now(blend, part.path)) for part in entry.parts]
        with suppress(DprepError):
            source = self._opened.get(entry.fingerprint)
            if source := source or (blend.find(entry, self._finder) if nearby else None):
                self._opened[entry.fingerprint] = source
                return shard_ranges(source, entry.shard_documents)
        return []

    def _path_now(self, blend: StoredBlend, path: str) -> str:
        """The whole tree may have moved."""
        if blend.catalog.built_in in ("", blend.output.folder) or path in self._by_key:
            return path
        return storage.resolve(storage.relative(path, blend.catalog.built_in), blend.output.folder)

    def _sources_with(self, keys: Iterable[str]) -> dict[str, _SplitSource]:
        return {name: each for key in keys for name, each in self._by_key.get(key, {}).items()}

    @cached_property
    def _by_key(self) -> dict[str, dict[str, _SplitSource]]:
        """By each path and content that a source has, and then by its name."""
        found: dict[str, dict[str, _SplitSource]] = defaultdict(dict)
        for entry in self._catalog.sources:
            if source := self._opened.get(entry.fingerprint):
                parts = shard_ranges(source, entry.shard_documents)
                each = _SplitSource(self._catalog, entry, parts)
                folders = (os.path.dirname(shard.prefix) for shard in source.shards)
                for key in *entry.paths, *folders, *each.by_path, *each.by_content:
                    found[key][entry.name] = each
        return found


def _same_parts(old: SourceEntry | None, new: SourceEntry) -> bool:
    parts = zip(old.parts, new.parts, strict=False) if old else ()
    return (
        old is not None
        and old.split == new.split
        and all(was.content == now.content for was, now in parts)
    )


def _split_rule(catalog: BlendCatalog) -> tuple[str, bool]:
    return catalog.config["split"], bool(catalog.config.get("megatron"))
