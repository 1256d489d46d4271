"""The shards at a path, whether dprep wrote them or not."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from dprep.formats import storage
from dprep.formats.corpus.source import Numbering
from dprep.formats.errors import DamagedError, InputError
from dprep.formats.inputs import InputFile, natural_key
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.tokens import megatron, origins
from dprep.formats.tokens.catalog import Shard, TokenCatalog
from dprep.formats.tokens.store import TokenStore

_JOBS = "tokenize", "megatron preprocess-data"


class Origin(NamedTuple):
    file: str
    line: int
    numbering: Numbering


@dataclass(frozen=True)
class Provenance:
    """What a manifest knows of its shards. The keys are absolute."""

    output: Output
    catalog: TokenCatalog
    shards: dict[str, Shard]
    files: dict[str, OutputFile]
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


class ShardFinder:
    """Reads each manifest once, however many paths lead to it. An unfinished job is refused."""

    def __init__(self) -> None:
        self._known: dict[Output, Provenance | None] = {}

    def prefixes(self, place: str) -> list[str]:
        """The shards of a folder, a manifest, a prefix, either file of a pair, or a glob."""
        if os.path.basename(place) == Output("").manifest:
            place = os.path.dirname(place)
        # Megatron keeps its own cache in a folder that has the prefix's name.
        if any(storage.stat(place + suffix) for suffix in megatron.SUFFIXES):
            return [place]
        if own := self.of_job(Output(place)) or self.of_job(Output.at_prefix(place)):
            return list(own.shards)
        if storage.is_folder(place):
            found = pairs_in(place)
        else:
            matches = [place] if storage.stat(place) else storage.glob(place)
            folders = [m for m in matches if storage.is_folder(m) and not storage.stat(f"{m}.idx")]
            inside = [prefix for folder in folders for prefix in self.prefixes(folder)]
            found = sorted({*_prefixes(matches), *inside}, key=natural_key)
        if not found:
            problem = "holds no .bin/.idx shards" if storage.stat(place) else "does not exist"
            raise InputError(f"{place} {problem}", "Name a folder of shards, or a shard's prefix.")
        return found

    def provenance(self, prefix: str) -> Provenance | None:
        own = self.of_job(Output.at_prefix(prefix)) or self.of_job(Output(os.path.dirname(prefix)))
        return own if own and prefix in own.shards else None

    def of_job(self, output: Output) -> Provenance | None:
        if output not in self._known:
            self._known[output] = _read_provenance(output)
        return self._known[output]


@dataclass(frozen=True)
class Collection:
    shards: dict[str, Provenance | None]
    """By prefix, in order."""
    jobs: list[Provenance]
    strays: list[str]
    """Shards in a dprep folder that its manifest does not list."""

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Collection":
        place, finder = storage.absolute(path), ShardFinder()
        shards = {prefix: finder.provenance(prefix) for prefix in finder.prefixes(place)}
        folder = finder.of_job(Output(place))
        jobs = {job.output: job for job in (folder, *shards.values()) if job}
        strays = [prefix for prefix in pairs_in(place) if prefix not in shards] if folder else []
        return cls(shards, list(jobs.values()), strays)

    def recorded_files(self) -> dict[str, OutputFile]:
        """The manifests' entries: all of a whole job's, or else those of the shards named."""
        return {
            path: file
            for job in self.jobs
            for whole in [job.shards.keys() <= self.shards.keys()]
            for path, file in job.files.items()
            if whole or os.path.splitext(path)[0] in self.shards
        }

    def open(self, prefix: str) -> TokenStore:
        store = megatron.MegatronStore(prefix)
        if job := self.shards[prefix]:
            expected = job.shards[prefix].documents, job.shards[prefix].tokens, job.catalog.dtype
            if (found := (store.documents, store.tokens, store.dtype.name)) != expected:
                raise DamagedError(
                    f"{prefix}: the manifest gives documents, tokens and dtype as {expected}, "
                    f"but the shard has {found}",
                    "Run the command that wrote it again, with --overwrite.",
                )
        return store


def pairs_in(folder: str) -> list[str]:
    return _prefixes(os.path.join(folder, name) for name in storage.list_folder(folder))


def _prefixes(paths: Iterable[str]) -> list[str]:
    pairs = map(os.path.splitext, paths)
    return sorted({stem for stem, suffix in pairs if suffix in megatron.SUFFIXES}, key=natural_key)


def _read_provenance(output: Output) -> Provenance | None:
    if (manifest := output.finished_manifest()) is None or manifest.recipe.job not in _JOBS:
        return None
    catalog = output.read_contents(manifest, TokenCatalog)
    shards = {output.path(shard.prefix): shard for shard in catalog.shards}
    files = {output.path(file.name): file for file in manifest.files}
    return Provenance(output, catalog, shards, files, manifest.recipe.inputs)
