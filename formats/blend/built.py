"""Finding a built blend, from its config or its folder. Nothing here ever builds."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dprep.formats import storage
from dprep.formats.blend.catalog import JOB, BlendCatalog, SourceEntry
from dprep.formats.blend.config import BlendConfig, differences, key_of, load_config
from dprep.formats.blend.sources import Source, find_source, listing_order
from dprep.formats.errors import DamagedError, DprepError, InputError, NotBuiltError
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.tokens.collection import ShardFinder

_DIFFERENCES_SHOWN = 8


@dataclass(frozen=True)
class BlendRequest:
    """A config, with its sources as they are now."""

    config: BlendConfig
    sources: list[Source]
    canonical: dict[str, Any]
    key: str

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "BlendRequest":
        config, finder = load_config(path), ShardFinder()
        sources = [find_source(source.name, source.paths, finder) for source in config.sources]
        canonical = config.canonical({source.name: source.fingerprint for source in sources})
        for source in sources if config.order else ():
            if (listed := listing_order(source)) != sorted(listed):
                canonical["sources"][source.name]["listing"] = listed
        return cls(config, sources, canonical, key_of(canonical))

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
        if (manifest := output.read_manifest()) is None or manifest.recipe.job != JOB:
            return None
        return cls(output, output.read_contents(manifest, BlendCatalog), manifest.files)

    def current_sources(self) -> list[Source]:
        """The sources where the blend left them, which must still hold the same data."""
        finder = ShardFinder()
        return [self._find(entry, finder) for entry in self.catalog.sources]

    def _find(self, entry: SourceEntry, finder: ShardFinder) -> Source:
        moved = [
            os.path.normpath(os.path.join(self.output.folder, p)) for p in entry.relative_paths
        ]
        if moved != entry.paths:
            with suppress(DprepError):
                source = find_source(entry.name, moved, finder)
                if source.fingerprint == entry.fingerprint:
                    return source
        if (
            source := find_source(entry.name, entry.paths, finder)
        ).fingerprint != entry.fingerprint:
            raise DamagedError(
                f"the data of source {entry.name} has changed since {self.output.folder} was built",
                "Run `dprep blend build` on its config again.",
            )
        return source


def cached_blends(cache_dir: str) -> Iterator[StoredBlend]:
    for name in storage.list_folder(cache_dir):
        with suppress(DprepError):  # another folder's trouble is not this blend's
            if blend := StoredBlend.read(os.path.join(cache_dir, name)):
                yield blend


def is_blend(place: str) -> bool:
    """Whether a path is a blend's config or folder, finished or not."""
    if not storage.is_folder(place):
        return place.lower().endswith((".yaml", ".yml"))
    return Output(place).job() == JOB


def find_blend(path: str | os.PathLike[str]) -> tuple[StoredBlend, list[Source] | None]:
    """The blend, and its sources if it was found by its config."""
    place = storage.absolute(path)
    if storage.is_folder(place):
        Output(place).finished_manifest()
        if not (blend := StoredBlend.read(place)):
            raise InputError(f"{place} is not a built blend", "Give a blend's config or folder.")
        return blend, None
    request = BlendRequest.read(place)
    if not (blend := StoredBlend.read(request.folder)):
        raise _miss(request)
    return blend, request.sources


def _miss(request: BlendRequest) -> NotBuiltError:
    config = request.config
    lines = [f"the blend of {config.path} is not built: {request.folder} has no manifest"]
    changes = {
        blend.catalog.key: list(differences(blend.catalog.config, request.canonical))
        for blend in cached_blends(config.cache_dir)
    }
    if changes:
        nearest = min(changes, key=lambda key: len(changes[key]))
        lines.append(f"Since the nearest cached blend, {nearest}:")
        lines += [f"  {change}" for change in changes[nearest][:_DIFFERENCES_SHOWN]]
        if (more := len(changes[nearest]) - _DIFFERENCES_SHOWN) > 0:
            lines.append(f"  and {more:,} more")
    return NotBuiltError("\n".join(lines), f"Run: dprep blend build {shlex.quote(config.path)}")
