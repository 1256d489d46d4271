"""Finding a built blend, from its config or its folder. Nothing here ever builds."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from dprep.formats import storage
from dprep.formats.blend.catalog import JOB, BlendCatalog, SourceEntry
from dprep.formats.blend.config import BlendConfig, load_config
from dprep.formats.blend.exclusions import Excluded, find_excluded
from dprep.formats.blend.ranges import format_ranges
from dprep.formats.blend.recipe import recipe_checksum
from dprep.formats.blend.source_config import SourceConfig
from dprep.formats.blend.sources import BlendSource, find_source, listing_order
from dprep.formats.blend.splits import hashed_checksum
from dprep.formats.blend.steps import Steps
from dprep.formats.config.cache import cached, key_of, since_nearest
from dprep.formats.config.values import Value
from dprep.formats.errors import DamagedError, DprepError, InputError, NotBuiltError
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.tokens.collection import ShardFinder

_LONGEST_CHAIN = 100
_KEY = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class BlendRequest:
    """A config, with its sources as they are now."""

    config: BlendConfig
    sources: list[BlendSource]
    canonical: dict[str, Any]
    key: str
    excluded: Excluded
    origin: str | None
    """The folder of the blend that it continues, which need not exist any more."""

    @classmethod
    def read(cls, path: str | os.PathLike[str], chain: tuple[str, ...] = ()) -> "BlendRequest":
        """`chain` is the configs that continue this one."""
        return cls.of(load_config(path), chain)

    @classmethod
    def of(
        cls, config: BlendConfig, chain: tuple[str, ...] = (), absent: Set[str] = frozenset()
    ) -> "BlendRequest":
        """The `absent` paths are taken to hold nothing."""
        finder = ShardFinder()
        sources = [_find_stated(source, finder, absent) for source in config.sources]
        origin = key = None
        if config.steering.origin:
            origin, key = _origin(config, config.steering.origin, (*chain, config.path))
            if config.length_is_stated:
                config = config.timed(_past_steps(config, origin, key))
        canonical = config.canonical({source.name: source.fingerprint for source in sources})
        for stated, source in zip(config.sources, sources, strict=True):
            if source.valid:
                canonical["sources"][source.name]["valid"] = {"data": source.valid.fingerprint}
            if stated.hashed and stated.paths:
                canonical["sources"][source.name]["origins"] = hashed_checksum(source.shards)
        for source in sources if config.order else ():
            if (listed := listing_order(source)) != sorted(listed):
                canonical["sources"][source.name]["listing"] = listed
        for name, documents in (excluded := find_excluded(config, sources)).documents.items():
            canonical["sources"][name]["excluded_documents"] = format_ranges(documents)
        if origin:
            canonical["continue"] = {"from": key, "after_step": config.steering.after_step}
        return cls(config, sources, canonical, key_of(canonical), excluded, origin)

    @property
    def folder(self) -> str:
        return os.path.join(self.config.cache_dir, self.key)


@dataclass(frozen=True)
class StoredBlend:
    output: Output
    catalog: BlendCatalog
    files: list[OutputFile]

    @classmethod
    def read(cls, folder: str) -> "StoredBlend | None":
        """None unless the folder holds a finished blend."""
        output = Output(folder)
        found = output.published_by(JOB, BlendCatalog)
        return cls(output, *found) if found else None

    def current_sources(
        self, known: Iterable[BlendSource] = (), *, needed: bool = True
    ) -> list[BlendSource]:
        """Its sources, from `known` or from their recorded paths, which must hold the same data.

        One that is gone has no shards, if it is retired or not `needed`.
        """
        finder = ShardFinder()
        by_key = {
            (data.name, data.fingerprint): data
            for source in known
            for data in (source, source.valid)
            if data
        }

        def current(entry: SourceEntry) -> BlendSource:
            try:
                source = by_key.get((entry.name, entry.fingerprint)) or self.find(entry, finder)
            except DprepError:
                if needed and not entry.retired:
                    raise
                source = BlendSource(entry.name, [], entry.fingerprint)
            return replace(source, valid=current(entry.valid) if entry.valid else None)

        return list(map(current, self.catalog.sources))

    def find(self, entry: SourceEntry, finder: ShardFinder) -> BlendSource:
        """Shards that have been added since are left out."""
        moved = [storage.resolve(p, self.output.folder) for p in entry.relative_paths]
        if moved != entry.paths:
            with suppress(DprepError):
                if source := find_source(entry.name, moved, finder).as_in(entry):
                    return source
        if not (source := find_source(entry.name, entry.paths, finder).as_in(entry)):
            raise DamagedError(
                f"the data of source {entry.name} has changed since {self.output.folder} was built",
                "Run `dprep blend build` on its config again.",
            )
        return source


def _find_stated(stated: SourceConfig, finder: ShardFinder, absent: Set[str]) -> BlendSource:
    for each in stated.tokenize:
        if each.output not in absent and not Output(each.output).read_manifest():
            raise NotBuiltError(
                f"source {stated.name} is not tokenized yet: {each.output} has no manifest",
                f"Run: dprep blend build {shlex.quote(each.place.file)}",
            )
    training, valid = (
        find_source(stated.name, [path for path in paths if path not in absent], finder)
        for paths in (stated.paths, stated.valid_paths)
    )
    return replace(training, valid=valid if stated.valid_paths else None)


def _past_steps(config: BlendConfig, origin: str, key: str) -> Steps | None:
    """The continued blend's steps. If it is gone, a blend that continued it has them too."""
    with suppress(DprepError):
        if blend := StoredBlend.read(origin):
            return blend.catalog.steps
    wanted = key, config.steering.after_step
    heirs = (blend.catalog for blend in cached_blends(config.cache_dir) if blend.catalog.lineage)
    return next(
        (c.steps for c in heirs if (c.lineage[0].key, c.lineage[0].after_step) == wanted), None
    )


def _origin(config: BlendConfig, value: Value, chain: tuple[str, ...]) -> tuple[str, str]:
    """The folder and key of a blend that is named by its folder, its key or its config."""
    place = config.resolve(value.text())
    if _KEY.fullmatch(value.text()) and not storage.stat(place):
        place = os.path.join(config.cache_dir, value.text())
    if storage.is_folder(place):
        if blend := StoredBlend.read(place):
            return place, blend.catalog.key
    elif storage.stat(place):
        if place in chain or len(chain) > _LONGEST_CHAIN:
            raise value.error(
                f"the chain of configs comes back to {place}, or is over {_LONGEST_CHAIN} long",
                "Name the old blend's folder, as in `from: cache/<md5>`.",
            )
        earlier = BlendRequest.read(place, chain)
        return earlier.folder, earlier.key
    if not _KEY.fullmatch(key := os.path.basename(place)):
        raise value.error(f"{place} is not a built blend", "Give a blend's folder or config.")
    return place, key


def cached_blends(cache_dir: str) -> Iterator[StoredBlend]:
    return cached(cache_dir, StoredBlend.read)


def is_blend(place: str) -> bool:
    """Whether a path is a blend's config or folder, finished or not."""
    if not storage.is_folder(place):
        return place.lower().endswith((".yaml", ".yml"))
    return Output(place).job() == JOB


def find_blend(path: str | os.PathLike[str]) -> tuple[StoredBlend, list[BlendSource] | None]:
    """The blend, and its sources if it was found by its config."""
    place = storage.absolute(path)
    if storage.is_folder(place):
        Output(place).finished_manifest()
        if not (blend := StoredBlend.read(place)):
            raise InputError(f"{place} is not a built blend", "Give a blend's config or folder.")
        return blend, None
    request = BlendRequest.read(place)
    if not (blend := StoredBlend.read(request.folder)):
        raise _not_built(request)
    if recipe_checksum(request.config.tokenize) not in (None, *blend.catalog.recipes):
        raise NotBuiltError(
            f"the `tokenize` settings of {place} have changed since its tokens were checked",
            f"Run: dprep blend build {shlex.quote(place)}",
        )
    return blend, blend.current_sources(request.sources)


def _not_built(request: BlendRequest) -> NotBuiltError:
    config = request.config
    lines = [f"the blend of {config.path} is not built: {request.folder} has no manifest"]
    configs = {blend.catalog.key: blend.catalog.config for blend in cached_blends(config.cache_dir)}
    lines += since_nearest("blend", configs, request.canonical)
    return NotBuiltError("\n".join(lines), f"Run: dprep blend build {shlex.quote(config.path)}")
