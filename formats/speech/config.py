"""A NeMo data config as dprep reads it, and the canonical form that its MD5 is taken of."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import msgspec

from dprep.formats import storage
from dprep.formats.config.cache import key_of
from dprep.formats.errors import UsageError, list_choices
from dprep.formats.manifest import Output
from dprep.formats.speech.catalog import (
    KEY_VERSION,
    MAX_WORLD_SIZE,
    SECTIONS,
    TRAIN,
    SetSettings,
    SpeechSource,
)
from dprep.formats.speech.keys import check_keys
from dprep.formats.speech.paths import candidate_paths, local_path
from dprep.formats.speech.sources import PATH_KEYS, SOURCE_KEYS, given, read_sources
from dprep.formats.speech.values import Setting

Parsed = TypeVar("Parsed")
ConfigLike = str | os.PathLike[str] | Mapping[Any, Any]

MAX_EPOCHS = 100_000
MAX_BUCKETS = 10_000

_OWN_KEYS = ("epochs", "steps", "cache_dir", "ignore")
_LOADER_KEYS = ("num_workers", "pin_memory", "pretokenize")
_SECTION_KEYS = (*SOURCE_KEYS, *SetSettings.__struct_fields__, "use_bucketing", *_LOADER_KEYS)


@dataclass(frozen=True)
class SetConfig:
    """What one data loader reads: a section, or one of its `datasets`."""

    name: str
    settings: SetSettings
    sources: list[SpeechSource]
    num_workers: int
    pin_memory: bool
    pretokenize: bool

    @property
    def section(self) -> str:
        return self.name.partition(".")[0]

    def canonical(self) -> dict[str, Any]:
        sources = {
            str(number): {
                "data": key_of({"shards": [shard.identity() for shard in source.shards]}),
                **{key: getattr(source, key) for key in ("type", "weight", "pool", "tags")},
                **{key: getattr(source, key) for key in ("text_field", "lang_field")},
            }
            for number, source in enumerate(self.sources)
        }
        return msgspec.structs.asdict(self.settings) | {"sources": sources}


@dataclass(frozen=True)
class SpeechConfig:
    path: str | None
    sets: list[SetConfig]
    epochs: int | None
    steps: int | None
    cache_dirs: list[str]
    """Plans are built in the first. The second, beside the config, is only looked in."""

    @property
    def cache_dir(self) -> str:
        return self.cache_dirs[0]

    def canonical(self, world_size: int) -> dict[str, Any]:
        if not 1 <= world_size <= MAX_WORLD_SIZE:
            raise UsageError(f"--world-size {world_size}: expected 1 to {MAX_WORLD_SIZE:,}")
        lengths = {"epochs": self.epochs, "steps": self.steps}
        sets = {each.name: each.canonical() for each in self.sets}
        return {"key_version": KEY_VERSION, "world_size": world_size} | lengths | sets

    def folder(self, world_size: int) -> str:
        """Where its plan is, or else would be built."""
        key = key_of(self.canonical(world_size))
        places = [os.path.join(cache_dir, key) for cache_dir in self.cache_dirs]
        return next((place for place in places if Output(place).read_manifest()), places[0])


def load_config(config: ConfigLike) -> SpeechConfig:
    """From a YAML file, a DictConfig or a dict, which is never changed."""
    if isinstance(config, Mapping):
        top = Setting.of(config)
    else:
        top = Setting.load(storage.absolute(config))
    data = _data(top)
    entries = data.entries()
    own = _own_keys(top, data)
    if "epochs" in own and "steps" in own:
        raise own["steps"].error("epochs is given too", "Keep one of them.")
    ignore = [item.text() for item in own["ignore"].items()] if "ignore" in own else []
    sets = [
        each
        for section, node in given(entries, SECTIONS).items()
        for each in _read_section(section, node, ignore)
    ]
    if not sets:
        raise data.error("no section names any data", f"Give one of: {', '.join(PATH_KEYS)}")
    steps = _get(own, "steps", Setting.count)
    epochs = None if steps else _get(own, "epochs", lambda node: node.count(1, MAX_EPOCHS)) or 1
    cache_dirs = candidate_paths(top, _get(own, "cache_dir", local_path) or "cache")
    return SpeechConfig(top.file or None, sets, epochs, steps, cache_dirs)


def _data(top: Setting) -> Setting:
    """The mapping that holds the sections: speechlm2 calls it `data`, and ASR recipes `model`."""
    for node in (top, *map(top.entries().get, ("data", "model"))):
        if node and node.is_set and node.is_mapping:
            _refuse_misspelt(entries := node.entries())
            if entries.keys() & SECTIONS:
                return node
    raise top.error(f"found none of {', '.join(SECTIONS)}", "Put them at the top, or under data.")


def _refuse_misspelt(entries: Mapping[str, Setting]) -> None:
    """Other keys here are the model's, so a section under another spelling would go unread."""
    for key, node in entries.items():
        meant = re.sub(r"[\s-]+", "_", key.strip().lower())
        if meant in (*SECTIONS, "dprep") and meant not in entries:
            raise node.error(f"expected the key {meant!r}, found {key!r}", "Spell it that way.")


def _own_keys(top: Setting, data: Setting) -> dict[str, Setting]:
    inside = given(data.entries(), ["dprep"]).get("dprep")
    above = {} if data is top else given(top.entries(), ["dprep"])
    outside = above.get("dprep") or data.neighbour("dprep")
    if inside and outside:
        raise inside.error("dprep is also given a level above", "Keep one of them.")
    entries = node.entries() if (node := inside or outside) else {}
    for key, entry in entries.items():
        if key not in _OWN_KEYS:
            raise entry.error("unknown key", f"The keys are: {list_choices(key, _OWN_KEYS)}")
    return {key: entry for key, entry in entries.items() if entry.value is not None}


def _read_section(section: str, node: Setting, ignore: Collection[str]) -> Iterator[SetConfig]:
    shared = node.entries()
    datasets = shared.pop("datasets", None)
    if datasets is None or datasets.value is None:
        paths = [shared[key] for key in PATH_KEYS if key in shared]
        # NeMo's recipes turn a section off with `manifest_filepath: null`.
        off = paths and not given(shared, PATH_KEYS) and all(path.value is None for path in paths)
        if section == TRAIN or not off:
            yield _read_set(section, node, shared, ignore)
        return
    if section == TRAIN:
        raise datasets.error("training takes one blend", "List its sources under input_cfg.")
    if not (named := datasets.entries()):
        raise datasets.error("it names no set")
    for name, dataset in named.items():
        own = dataset.entries()
        replaced = PATH_KEYS if given(own, PATH_KEYS) else ()
        inherited = {key: entry for key, entry in shared.items() if key not in replaced}
        yield _read_set(f"{section}.{name}", dataset, inherited | own, ignore)


def _read_set(
    name: str, place: Setting, entries: dict[str, Setting], ignore: Collection[str]
) -> SetConfig:
    check_keys(entries, _SECTION_KEYS, ignore)
    settings = _settings(place, entries, training=name == TRAIN)
    return SetConfig(
        name,
        settings,
        read_sources(place, entries, ignore, finite=settings.force_finite),
        num_workers=_get(entries, "num_workers", lambda node: node.count(0)) or 0,
        pin_memory=bool(_get(entries, "pin_memory", Setting.switch)),
        pretokenize=_get(entries, "pretokenize", Setting.switch) is not False,
    )


def _settings(place: Setting, entries: dict[str, Setting], *, training: bool) -> SetSettings:
    """Whatever has no effect is given one value, so that it cannot change the key."""
    bins = _get(entries, "bucket_duration_bins", _bins)
    sizes = _get(entries, "bucket_batch_size", lambda node: [n.count() for n in node.items()])
    if sizes and len(sizes) != len(bins or ()):
        raise entries["bucket_batch_size"].error(
            f"expected one size for each of the {len(bins or ())} bucket_duration_bins"
        )
    size = None if sizes else _get(entries, "batch_size", Setting.count)
    seconds = None if sizes else _get(entries, "batch_duration", Setting.positive)
    if not (size or seconds or sizes):
        raise place.error("no batch is limited", "Set batch_size, batch_duration or both.")
    buckets = len(bins) + 1 if bins else 1
    if not bins and _get(entries, "use_bucketing", Setting.switch):
        buckets = _get(entries, "num_buckets", lambda node: node.count(1, MAX_BUCKETS)) or 30
    shortest, longest = (_get(entries, f"{end}_duration", Setting.real) for end in ("min", "max"))
    shuffle = bool(_get(entries, "shuffle", Setting.switch))
    return SetSettings(
        batch_size=size,
        batch_duration=seconds,
        quadratic_duration=seconds and _get(entries, "quadratic_duration", Setting.positive),
        num_buckets=buckets,
        bucket_duration_bins=bins,
        bucket_batch_size=sizes,
        min_duration=shortest if shortest and shortest > 0 else None,
        max_duration=None if longest == math.inf else longest,
        shuffle=shuffle,
        seed=(shuffle and _get(entries, "seed", lambda node: node.count(0, 2**32 - 1))) or 0,
        force_finite=not training or bool(_get(entries, "force_finite", Setting.switch)),
        sample_rate=_get(entries, "sample_rate", Setting.count) or 16000,
        channel_selector=_get(entries, "channel_selector", _channel),
    )


def _bins(node: Setting) -> list[float]:
    if any(item.is_list for item in node.items()):
        raise node.error("buckets by duration and tokens are not supported", "Give durations.")
    bins = [item.positive() for item in node.items()]
    if len(bins) > MAX_BUCKETS or any(low >= high for low, high in pairwise(bins)):
        raise node.error(f"expected up to {MAX_BUCKETS:,} durations in rising order")
    return bins


def _channel(node: Setting) -> int | str:
    return node.value if isinstance(node.value, str) else node.count(0)


def _get(
    entries: Mapping[str, Setting], key: str, parse: Callable[[Setting], Parsed]
) -> Parsed | None:
    return parse(entries[key]) if key in entries and entries[key].value is not None else None
