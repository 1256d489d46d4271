"""The shards at a path, whether dprep wrote them or not."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dprep.formats import storage
from dprep.formats.corpus.source import Numbering
from dprep.formats.errors import DamagedError, InputError
from dprep.formats.inputs import InputFile, natural_key
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.tokens import megatron, origins
from dprep.formats.tokens.catalog import Shard, TokenCatalog
from dprep.formats.tokens.store import TokenStore


class Origin(NamedTuple):
    file: str
    line: int
    numbering: Numbering


@dataclass(frozen=True)
class Provenance:
    """What is known of shards that dprep wrote."""

    output: Output
    catalog: TokenCatalog
    shards: dict[str, Shard]
    """By absolute prefix."""
    files: list[OutputFile]
    inputs: list[InputFile]

    def origin(self, prefix: str, document: int) -> Origin | None:
        shard = self.shards[prefix]
        if shard.origins is None:
            return None
        path = self.output.path(shard.origins)
        lines = next(origins.read_lines(path, document), None)
        for stretch in shard.stretches:
            if document < stretch.documents and lines is not None:
                line = stretch.lines_before + int(lines[0])
                return Origin(self.inputs[stretch.input].path, line, stretch.numbering)
            document -= stretch.documents
        raise DamagedError(f"{path} holds fewer documents than its shard")


@dataclass(frozen=True)
class Collection:
    prefixes: list[str]
    provenance: Provenance | None
    strays: list[str] = field(default_factory=list)
    """Shards in a dprep folder that its manifest does not list."""

    def recorded_files(self) -> dict[str, OutputFile]:
        """The manifest's entries by path: all of them, or those of the shards that were named."""
        if not (known := self.provenance):
            return {}
        whole, named = len(self.prefixes) == len(known.shards), set(self.prefixes)
        files = {known.output.path(file.name): file for file in known.files}
        return {p: f for p, f in files.items() if whole or os.path.splitext(p)[0] in named}

    def open(self, prefix: str) -> TokenStore:
        store = megatron.MegatronStore(prefix)
        if self.provenance:
            shard = self.provenance.shards[prefix]
            found = store.documents, store.tokens, store.dtype.name
            if found != (
                expected := (shard.documents, shard.tokens, self.provenance.catalog.dtype)
            ):
                raise DamagedError(
                    f"{prefix}: the manifest gives documents, tokens and dtype as {expected}, "
                    f"but the shard has {found}",
                    "Run the command that wrote it again, with --overwrite.",
                )
        return store


def find_shards(path: str | os.PathLike[str]) -> Collection:
    """Resolve a folder, a manifest, a prefix, either file of a pair, or a glob."""
    place = storage.absolute(path)
    if os.path.basename(place) == Output("").manifest:
        place = os.path.dirname(place)
    if storage.is_folder(place):
        present = _prefixes(os.path.join(place, name) for name in storage.list_folder(place))
        if provenance := _provenance(Output(place)):
            strays = [prefix for prefix in present if prefix not in provenance.shards]
            return Collection(list(provenance.shards), provenance, strays)
    else:
        candidates = [place, *(place + suffix for suffix in megatron.SUFFIXES)]
        present = _prefixes(list(filter(storage.stat, candidates)) or storage.glob(place))
    first = present[0] if present else place
    provenance = _provenance(Output.at_prefix(first))
    if present and not provenance:
        provenance = _provenance(Output(os.path.dirname(first)))
    if provenance and provenance.shards.keys() >= {first, *present}:
        return Collection(present or [first], provenance)
    if not present:
        problem = "holds no .bin/.idx shards" if storage.stat(place) else "does not exist"
        raise InputError(
            f"{os.fspath(path)} {problem}", "Name a folder of shards, or a shard's prefix."
        )
    return Collection(present, None)


def _prefixes(paths: Iterable[str]) -> list[str]:
    pairs = map(os.path.splitext, paths)
    return sorted({stem for stem, suffix in pairs if suffix in megatron.SUFFIXES}, key=natural_key)


def _provenance(output: Output) -> Provenance | None:
    if (manifest := output.finished_manifest()) is None:
        return None
    catalog = output.read_contents(manifest, TokenCatalog)
    shards = {output.path(shard.prefix): shard for shard in catalog.shards}
    return Provenance(output, catalog, shards, manifest.files, manifest.recipe.inputs)
