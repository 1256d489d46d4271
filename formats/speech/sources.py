"""A section's sources, flattened from whichever of NeMo's notations names them."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache
from typing import Any, get_args

from msgspec import structs

from dprep.formats import storage
from dprep.formats.errors import DprepError, list_choices
from dprep.formats.speech.catalog import Conversation, SourceType, SpeechShard, SpeechSource
from dprep.formats.speech.keys import check_keys
from dprep.formats.speech.manifests import SpeechManifest, audio_sources, beside
from dprep.formats.speech.paths import locate, locate_shards, split_commas
from dprep.formats.speech.problems import Problems
from dprep.formats.speech.values import Setting
from dprep.formats.storage.inputs import InputFile, identify, natural_key

MAX_SOURCES = 32_767
MAX_GROUP_DEPTH = 16
PATH_KEYS = ("input_cfg", "manifest_filepath", "cuts_path", "shar_path")
_FIELD_KEYS = ("text_field", "lang_field")
SOURCE_KEYS = (*PATH_KEYS, "tarred_audio_filepaths", *_FIELD_KEYS)

_CONVERSATION = "lhotse_as_conversation"
_CONVERSATION_KEYS = "audio_locator_tag", "token_equivalent_duration"
# On an entry, `shuffle` only orders the shards of a stream.
_ENTRY_KEYS = ("type", "weight", "tags", *SOURCE_KEYS, "shuffle", "force_finite")
_TYPES = (*get_args(SourceType), "group", _CONVERSATION)
_SHAR_FILE = re.compile(r"([^.]+)\.(?:\d+\.)?(?:tar|jsonl)(?:\.(?:gz|bz2|xz|zst))?")
_SHARD_NUMBER = re.compile(r".*_(\d+)")


@dataclass(frozen=True)
class _Inherited:
    weight: Fraction = Fraction(1)
    tags: dict[str, Any] = field(default_factory=dict)
    text_field: str = "text"
    lang_field: str = "lang"
    depth: int = 0
    conversation_keys: dict[str, Setting] = field(default_factory=dict)
    conversation: Conversation | None = None


def read_sources(
    place: Setting,
    entries: Mapping[str, Setting],
    ignore: Collection[str],
    problems: Problems,
    *,
    finite: bool,
) -> list[SpeechSource]:
    walk = _SourceCollector(ignore, problems, finite)
    walk.count(entries, 0)
    if temperatures := problems.get(entries, "reweight_temperature", walk.read_temperatures):
        walk.temperatures = temperatures
    walk.visit(place, entries, _Inherited())
    return walk.sources


def given(entries: Mapping[str, Setting], keys: Collection[str]) -> dict[str, Setting]:
    """Those that are not null. Only a path may be left as `???`, since another may be given."""
    return {
        key: node
        for key in keys
        if (node := entries.get(key))
        and (node.is_set if key in PATH_KEYS else node.value is not None)
    }


class _SourceCollector:
    def __init__(self, ignore: Collection[str], problems: Problems, finite: bool) -> None:
        self.sources: list[SpeechSource] = []
        self.temperatures = [1.0] * MAX_GROUP_DEPTH
        self._ignore, self._problems, self._finite = ignore, problems, finite
        self._levels = 0
        self._load = cache(Setting.load)
        self._counts: dict[tuple[int, int], tuple[Setting, int]] = {}

    def count(self, entries: Mapping[str, Setting], depth: int) -> int:
        """The sources, before any is opened. A group that is met again is not walked again."""
        paths = given(entries, PATH_KEYS)
        if (node := paths.pop("input_cfg", None)) is None:
            return max((len(path.value) for path in paths.values() if path.is_list), default=1)
        if depth >= MAX_GROUP_DEPTH:
            raise node.error(f"groups are nested more than {MAX_GROUP_DEPTH} deep")
        group, self._levels = self._members(node), max(self._levels, depth + 1)
        if (key := (id(group.value), depth)) not in self._counts:
            total = sum(self.count(item.entries(), depth + 1) for item in group.items())
            self._counts[key] = group, total  # which keeps its id from being used again
        if (total := self._counts[key][1]) > MAX_SOURCES:
            raise node.error(f"there are more than {MAX_SOURCES:,} sources")
        return total

    def read_temperatures(self, node: Setting) -> list[float]:
        """One for each level of `input_cfg`, once the sources are counted."""
        if node.is_list and not node.value:
            return []
        items = node.items() if node.is_list else [node] * self._levels
        if len(items) != self._levels:
            raise node.error(f"expected one for each of the {self._levels} levels of input_cfg")
        if not items and node.real() != 1:
            self._problems.warn(node, "it has no effect here, as in NeMo: there is no input_cfg")
        if not all(0 <= item.real() <= 100 for item in items):
            raise node.error("expected temperatures from 0 to 100")
        return [item.real() for item in items]

    def visit(self, place: Setting, entries: Mapping[str, Setting], above: _Inherited) -> None:
        fields = {k: node.text() for k, node in given(entries, _FIELD_KEYS).items()}
        above = replace(above, **fields)  # type: ignore[arg-type]
        own = {key: entries[key] for key in _CONVERSATION_KEYS if key in entries}
        above = replace(above, conversation_keys=above.conversation_keys | own)
        if len(paths := given(entries, PATH_KEYS)) != 1:
            unfilled = [node for key, node in entries.items() if key in PATH_KEYS and not paths]
            for node in unfilled:
                node.plain()  # names a `???`
            found = " and ".join(paths) or "none"
            raise place.error(f"expected one of {', '.join(PATH_KEYS)}; found {found}")
        ((key, node),) = paths.items()
        tars = given(entries, ["tarred_audio_filepaths"]).get("tarred_audio_filepaths")
        if tars and key != "manifest_filepath":
            raise tars.error(f"tars go with manifest_filepath, not with {key}")
        if key == "input_cfg":
            self._group(node, above)
        elif key == "manifest_filepath" and (listed := split_commas(node)) is not node:
            self._leaves(key, listed, tars and split_commas(tars), above)
        else:
            self._leaves(key, node, tars, above)

    def _members(self, node: Setting) -> Setting:
        return node if node.is_list else self._load(locate(node))

    def _group(self, node: Setting, above: _Inherited) -> None:
        items = self._members(node).items()
        members = [item.entries() for item in items]
        weights = [given(entries, ["weight"]).get("weight") for entries in members]
        shares = [Fraction(1, len(items))] * len(items)
        with self._problems.noting():
            shares = _shares(items, weights, self.temperatures[above.depth]) or shares
        for item, entries, share in zip(items, members, shares, strict=True):
            with self._problems.noting():
                self._entry(item, entries, replace(above, weight=above.weight * share))

    def _entry(self, item: Setting, entries: Mapping[str, Setting], above: _Inherited) -> None:
        _check_type(item, entries)
        check_keys(entries, _ENTRY_KEYS, self._ignore, self._problems)
        if self._problems.get(entries, "force_finite", Setting.switch) and not self._finite:
            self._problems.add(
                entries["force_finite"].error(
                    "one entry of a blend cannot be finite on its own",
                    "Set force_finite on the section, or lower this entry's weight.",
                )
            )
        tags = self._problems.get(entries, "tags", _tags) or {}
        conversation = above.conversation
        if entries["type"].value == _CONVERSATION:
            with self._problems.noting():
                conversation = _conversation(item, above.conversation_keys | dict(entries), tags)
        elif conversation:
            conversation = structs.replace(conversation, tags=tags | conversation.tags)
        below = replace(
            above, tags=tags | above.tags, depth=above.depth + 1, conversation=conversation
        )
        self.visit(item, entries, below)

    def _leaves(self, key: str, node: Setting, tars: Setting | None, above: _Inherited) -> None:
        """One path, or a list of `path`, `[path]` or `[path, weight]`."""
        items = node.items() if node.is_list else [node]
        if len(items) > MAX_SOURCES:
            raise node.error(f"there are more than {MAX_SOURCES:,} sources")
        rows = [item.items() if item.is_list else [item] for item in items]
        if wide := next((row for row in rows if len(row) > 2), None):
            raise wide[2].error("expected only a path and its weight")
        archives = tars.items() if tars and node.is_list else [tars] * len(rows)
        if len(archives) != len(rows):
            raise node.error(f"{len(rows)} manifests, but {len(archives)} tarred_audio_filepaths")
        shares = _shares(items, [row[1] if len(row) == 2 else None for row in rows])
        pool = len(self.sources)
        for number, ((path, *_), archive) in enumerate(zip(rows, archives, strict=True)):
            with self._problems.noting():
                kind, shards = _shards(key, path, archive)
                source = SpeechSource(
                    name=shards[0].manifest.path if path.is_mapping else path.text(),
                    type=kind,
                    shards=shards,
                    weight=str(above.weight * (shares[number] if shares else 1)),
                    pool=len(self.sources) if shares else pool,
                    tags=above.tags,
                    text_field=above.text_field,
                    lang_field=above.lang_field,
                    conversation=above.conversation,
                )
                self.sources.append(source)


def _tags(node: Setting) -> dict[str, Any]:
    """Norwegian is `no`, which YAML reads as false."""
    return {
        key: tag.text() if "lang" in key and tag.unquoted == "no" else tag.plain()
        for key, tag in node.entries().items()
    }


def _conversation(item: Setting, entries: dict[str, Setting], tags: dict[str, Any]) -> Conversation:
    locator, frame = map(given(entries, _CONVERSATION_KEYS).get, _CONVERSATION_KEYS)
    if not locator:
        raise item.error(f"the type {_CONVERSATION} needs audio_locator_tag")
    return Conversation(
        audio_locator_tag=locator.text(),
        token_equivalent_duration=frame.positive() if frame else None,
        tags=tags,
    )


def _check_type(item: Setting, entries: Mapping[str, Setting]) -> None:
    if "type" not in entries:
        raise item.error("the key 'type' is missing", f"The types are: {', '.join(_TYPES)}")
    if (kind := entries["type"].text()) not in _TYPES:
        raise entries["type"].error(
            f"the type {kind!r} is not supported", f"The types are: {list_choices(kind, _TYPES)}"
        )
    needs = {"group": ["input_cfg"], "nemo": ["manifest_filepath"], _CONVERSATION: []}
    needs["nemo_tarred"] = ["manifest_filepath", "tarred_audio_filepaths"]
    either = [] if "shar_path" in entries or "cuts_path" in entries else ["cuts_path or shar_path"]
    if missing := next((key for key in needs.get(kind, either) if key not in entries), None):
        raise item.error(f"the type {kind} needs {missing}")


def _shares(
    items: list[Setting], weights: list[Setting | None], temperature: float = 1
) -> list[Fraction] | None:
    if not any(weights):
        return None
    exact = []
    for item, weight in zip(items, weights, strict=True):
        if weight is None:
            raise item.error("it has no weight, and others do", "Weight them all, or none.")
        exact.append(Fraction(str(weight.positive())) if weight.real() else Fraction(0))
    if not (most := max(exact)):
        raise items[0].error("every weight in this list is 0")
    if temperature != 1:  # rounded, so that the key is the same on every machine
        exact = [each and Fraction(f"{float(each / most) ** temperature:.12g}") for each in exact]
    total = sum(exact)
    return [weight / total for weight in exact]


def _shards(key: str, path: Setting, tars: Setting | None) -> tuple[SourceType, list[SpeechShard]]:
    if key == "shar_path":
        return "lhotse_shar", list(_shar_shards(path))
    if tars:
        return "nemo_tarred", list(_tarred_shards(path, tars))
    files = [_identify(path, name) for name in locate_shards(path)]
    shards = [SpeechShard(file, {}, _first_audio(file)) for file in files]
    return "lhotse" if key == "cuts_path" else "nemo", shards


def _identify(node: Setting, path: str) -> InputFile:
    if storage.is_folder(path):
        raise node.error(f"{path} is a folder", "Name a file, or give a Shar folder as shar_path.")
    return identify(path)


def _first_audio(manifest: InputFile) -> str:
    # Whatever is wrong here, the build names with its line.
    with suppress(DprepError, StopIteration, LookupError, TypeError, AttributeError, ValueError):
        _, entry = next(SpeechManifest(manifest).entries())
        name = entry.get("audio_filepath") or next(audio_sources(entry))["source"]
        if storage.file_size(path := beside(manifest.path, name)):
            return identify(path).sample_checksum
    return ""


def _tarred_shards(path: Setting, tars: Setting) -> Iterator[SpeechShard]:
    manifests, archives = locate_shards(path), locate_shards(tars)
    if len(manifests) == len(archives) == 1:
        yield SpeechShard(_identify(path, manifests[0]), {"": _identify(tars, archives[0])}, "")
        return
    numbered = {key: _identify(tars, name) for key, name in _numbered(tars, archives).items()}
    if len(manifests) == 1:
        yield SpeechShard(_identify(path, manifests[0]), numbered, "")
        return
    own = _numbered(path, manifests)
    if lone := sorted(own.keys() ^ numbered.keys(), key=int):
        lacks = "tar" if lone[0] in own else "manifest"
        raise path.error(f"shard {lone[0]} has no {lacks}", "Give both the same range.")
    for key, name in own.items():
        yield SpeechShard(_identify(path, name), {"": numbered[key]}, "")


def _numbered(node: Setting, paths: list[str]) -> dict[str, str]:
    numbered: dict[str, str] = {}
    for path in paths:
        if not (match := _SHARD_NUMBER.match(os.path.basename(path))):
            raise node.error(f"{path} has no shard number in its name, as audio_7.tar has")
        if (other := numbered.setdefault(str(int(match[1])), path)) != path:
            raise node.error(f"{other} and {path} have the same shard number")
    return numbered


def _shar_shards(node: Setting) -> Iterator[SpeechShard]:
    fields: dict[str, list[str]] = defaultdict(list)
    if node.is_mapping:
        fields |= {name: locate_shards(files) for name, files in node.entries().items()}
    else:
        for name in sorted(storage.list_folder(folder := locate(node)), key=natural_key):
            if match := _SHAR_FILE.fullmatch(name):
                fields[match[1]].append(os.path.join(folder, name))
    if not (cuts := fields.pop("cuts", None)):
        raise node.error("found no cuts", "Name a folder that holds cuts.000000.jsonl.gz.")
    fields.pop("features", None)  # NeMo drops them
    for name, files in fields.items():
        if len(files) != len(cuts):
            raise node.error(f"{len(cuts):,} shards of cuts, but {len(files):,} of {name}")
    for number, manifest in enumerate(cuts):
        companions = {name: _identify(node, files[number]) for name, files in fields.items()}
        yield SpeechShard(_identify(node, manifest), companions, "")
