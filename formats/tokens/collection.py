"""The shards at a path, whether dprep wrote them or not."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dprep.formats import storage
from dprep.formats.corpus.source import Numbering
from dprep.formats.errors import DamagedError, InputError
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.storage.inputs import InputFile, natural_key
from dprep.formats.tokens import origins, registry
from dprep.formats.tokens.catalog import (
    EXPORT_JOB,
    OriginFile,
    ShardEntry,
    TokenCatalog,
    TokenizerInfo,
    loadable_name,
)
from dprep.formats.tokens.format import TokenFormat
from dprep.formats.tokens.origins import LINE_BITS
from dprep.formats.tokens.store import ENTRIES, TOKENS, Counts, TokenStore
from dprep.formats.tokens.tensors import Groups, group_tensors, no_such_tensor, only_tokens

SHARD_JOBS = (
    "tokenize",
    "convert",
    "megatron preprocess-data",
    "megatron merge-datasets",
    EXPORT_JOB,
)


class NoShardsError(InputError):
    pass


class Origin(NamedTuple):
    file: str
    line: int
    numbering: Numbering


@dataclass(frozen=True)
class Provenance:
    """What a manifest records about its shards, by absolute path."""

    output: Output
    catalog: TokenCatalog
    shards: dict[str, ShardEntry]
    files: dict[str, OutputFile]
    inputs: list[InputFile]

    @property
    def format(self) -> TokenFormat:
        return registry.FORMATS[self.catalog.format]

    def open(self, prefix: str) -> TokenStore:
        store, shard = self.format.open(prefix), self.shards[prefix]
        cure = "Delete that shard's files, and run the command that wrote them again."
        expected = shard.documents, shard.tokens, self.catalog.dtype
        if (found := (store.documents, store.tokens, store.dtype.name)) != expected:
            raise DamagedError(
                f"{prefix}: the manifest gives documents, tokens and dtype as {expected}, "
                f"but the shard has {found}",
                cure,
            )
        if self.catalog.masked and not store.has_mask:
            raise DamagedError(f"{prefix}: its loss mask is missing, or cut short", cure)
        return store

    def tokenizer_content(self) -> bytes:
        """The copy that is kept with the shards. A built-in tokenizer has none."""
        if not ((info := self.catalog.tokenizer) and info.file):
            return b""
        content = storage.read(path := self.output.path(info.file))
        if storage.checksum_of(content) != info.checksum:
            raise DamagedError(f"{path} is not the tokenizer that was used", "Pass --tokenizer.")
        return content

    @cached_property
    def origin_files(self) -> list[OriginFile]:
        if self.catalog.origin_files is not None:
            return self.catalog.origin_files
        numberings = {
            s.input: s.numbering for shard in self.catalog.shards for s in shard.stretches
        }
        return [OriginFile(f.path, numberings.get(n, "line")) for n, f in enumerate(self.inputs)]

    def places(self, prefix: str, first: int = 0) -> Iterator[Counts]:
        """For each document from `first` on: `file << LINE_BITS | line`, or 0 if not known."""
        shard = self.shards[prefix]
        if shard.origins is None:
            for start in range(first, shard.documents, ENTRIES):
                yield np.zeros(min(ENTRIES, shard.documents - start), np.int64)
            return
        for lines in origins.read_lines(path := self.output.path(shard.origins), first):
            numbers = np.arange(first, first := first + len(lines))
            if first > shard.documents:
                break
            yield _places_of(shard, numbers, lines)
        if first != shard.documents:
            raise DamagedError(f"{path} does not hold as many documents as its shard")

    def origin(self, prefix: str, document: int) -> Origin | None:
        return self.origins_of(prefix, [document])[document]

    def origins_of(self, prefix: str, documents: Iterable[int]) -> dict[int, Origin | None]:
        shard, numbers = self.shards[prefix], np.array(sorted(set(documents)), np.int64)
        if shard.origins is None:
            return dict.fromkeys(numbers.tolist())
        lines = origins.lines_of(self.output.path(shard.origins), numbers)
        found = (self._origin(prefix, p) for p in _places_of(shard, numbers, lines).tolist())
        return dict(zip(numbers.tolist(), found, strict=True))

    def _origin(self, prefix: str, place: int) -> Origin | None:
        number, line = divmod(place, 1 << LINE_BITS)
        if not line:
            return None
        if not 0 <= number < len(self.origin_files):
            raise DamagedError(f"the origins of {prefix} name a file that its manifest does not")
        file = self.origin_files[number]
        return Origin(file.path, line, file.numbering)


def _places_of(shard: ShardEntry, documents: Counts, lines: Counts) -> Counts:
    """From the lines in an origins file to `file << LINE_BITS | line`."""
    if not shard.stretches:
        return lines
    ends = np.cumsum([stretch.documents for stretch in shard.stretches])
    bases = np.array([(s.input << LINE_BITS) + s.lines_before for s in shard.stretches])
    places: Counts = lines + bases.take(np.searchsorted(ends, documents, "right"), mode="clip")
    return places


@dataclass(frozen=True)
class StoredShard:
    """A shard that was found, and what its manifest says if it has one. It opens on first use."""

    prefix: str
    provenance: Provenance | None

    @cached_property
    def format(self) -> TokenFormat:
        return self.provenance.format if self.provenance else registry.format_of(self.prefix)

    @cached_property
    def store(self) -> TokenStore:
        return (self.provenance or self.format).open(self.prefix)

    @property
    def tokenizer(self) -> TokenizerInfo | None:
        return self.provenance.catalog.tokenizer if self.provenance else None

    @property
    def tokenizer_name(self) -> str | None:
        """Some formats name their tokenizer, but say nothing of its content."""
        if self.tokenizer:
            return loadable_name(self.tokenizer.name)
        if self.provenance:
            return self.provenance.catalog.tokenizer_name
        return self.store.tokenizer_name if self.format.names_tokenizer else None


def hold_pairs(shards: Iterable[StoredShard]) -> bool:
    """Whether they are preference pairs, which nothing else may join."""
    kinds = {bool(s.provenance and s.provenance.catalog.pairs): s.prefix for s in shards}
    if len(kinds) > 1:
        problem = f"{kinds[True]} holds preference pairs, and {kinds[False]} does not"
        raise InputError(problem, "Use the two apart.")
    return True in kinds


class ShardFinder:
    """Reads each manifest once, however many paths lead to it. An unfinished job is refused."""

    def __init__(self, tensor: str = TOKENS, *beside: str) -> None:
        self._tensor, self._names = tensor, (tensor, *beside)
        self._known: dict[Output, Provenance | None] = {}
        self._groups: dict[str, Groups] = {}

    def prefixes(self, place: str) -> list[str]:
        """The shards of a folder, a manifest, a prefix, any file of a shard, or a glob."""
        if os.path.basename(place) == Output("").manifest:
            place = os.path.dirname(place)
        # Megatron keeps its own cache in a folder that has the prefix's name.
        named = (format.prefix(place, self._tensor) for format in registry.FORMATS.values())
        for prefix in dict.fromkeys(named):
            if registry.is_shard(prefix) and (prefix == place or not Output(place).job()):
                return [prefix]
        if own := self.of_job(Output(place)) or self.of_job(Output.at_prefix(place)):
            return list(own.shards)
        if storage.is_folder(place):
            found = self.in_folder(place)
        else:
            matches = [place] if storage.stat(place) else storage.glob(place)
            folders = [m for m in matches if storage.is_folder(m) and not storage.stat(f"{m}.idx")]
            inside = [prefix for folder in folders for prefix in self.prefixes(folder)]
            files = only_tokens(registry.prefixes_of(matches), self._names)
            found = sorted({*files, *inside}, key=natural_key)
        if not found and not storage.stat(place):
            stems = registry.prefixes_of(storage.glob(f"{place}_*.npy"))
            stems = [stem for stem in stems if registry.format_of(stem).has_tensors]
            if stems := [stem for stem in stems if stem.startswith(f"{place}_")]:
                raise no_such_tensor(place, stems, self._tensor)
        if not found:
            problem = "holds no token shards" if storage.stat(place) else "does not exist"
            raise NoShardsError(
                f"{place} {problem}", "Name a folder of shards, or a shard's prefix."
            )
        return found

    def in_folder(self, folder: str) -> list[str]:
        found = only_tokens(shards_in(folder), self._names)
        tensors = [prefix for prefix in found if registry.format_of(prefix).has_tensors]
        others = [prefix for prefix in tensors if not prefix.endswith(f"_{self._tensor}")]
        if others and len(tensors) > 1:
            raise no_such_tensor(folder, others, self._tensor)
        return found

    def tensors(self, prefix: str) -> dict[str, str]:
        """The prefix of each of a shard's tensors by name, its own first."""
        own = self.provenance(prefix)
        if not (own.format if own else registry.format_of(prefix)).has_tensors:
            return {TOKENS: prefix}
        if own:
            stem = prefix.removesuffix(own.catalog.tensors[0])
            return {name: stem + name for name in own.catalog.tensors}
        if not prefix.endswith(f"_{self._tensor}"):
            raise no_such_tensor(os.path.dirname(prefix), [prefix], self._tensor)
        if (folder := os.path.dirname(prefix)) not in self._groups:
            self._groups[folder] = group_tensors(shards_in(folder), self._names)
        if (beside := self._groups[folder].get(prefix)) is None:  # it was taken for a tensor
            stem = prefix.removesuffix(self._tensor)
            nearer = [other for other in shards_in(folder) if other.startswith(stem)]
            beside = group_tensors(nearer, self._names)[prefix]
        return {self._tensor: prefix} | beside

    def open(self, prefix: str) -> TokenStore:
        return self.shard(prefix).store

    def shard(self, prefix: str) -> StoredShard:
        return StoredShard(prefix, self.provenance(prefix))

    def provenance(self, prefix: str) -> Provenance | None:
        own = self.of_job(Output.at_prefix(prefix)) or self.of_job(Output(os.path.dirname(prefix)))
        return own if own and prefix in own.shards else None

    def of_job(self, output: Output) -> Provenance | None:
        if output not in self._known:
            self._known[output] = _read_provenance(output)
        return self._known[output]


@dataclass(frozen=True)
class ShardCollection:
    shards: dict[str, Provenance | None]
    """By prefix, in order."""
    jobs: list[Provenance]
    unlisted: list[str]
    """Shards in a dprep folder that its manifest does not list."""

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "ShardCollection":
        place, finder = storage.absolute(path), ShardFinder()
        shards = {prefix: finder.provenance(prefix) for prefix in finder.prefixes(place)}
        folder = finder.of_job(Output(place))
        jobs = {job.output: job for job in (folder, *shards.values()) if job}
        unlisted = []
        if folder:
            unlisted = [p for p in shards_in(place) if registry.files_of(p)[0] not in folder.files]
        return cls(shards, list(jobs.values()), unlisted)

    @classmethod
    def of(cls, shards: dict[str, Provenance | None]) -> "ShardCollection":
        return cls(shards, list({job.output: job for job in shards.values() if job}.values()), [])

    def recorded_files(self) -> dict[str, OutputFile]:
        """The manifests' entries: all of a whole job's, or else those of the shards named."""
        recorded = {}
        for job in self.jobs:
            named = job.shards.keys() & self.shards.keys()
            whole = len(named) == len(job.shards)
            own = {p for prefix in named for p in job.format.outputs(prefix, masked=False)}
            for path, file in job.files.items():
                if whole or path in own or os.path.splitext(path)[0] in named:
                    recorded[path] = file
        return recorded

    def open(self, prefix: str) -> TokenStore:
        return job.open(prefix) if (job := self.shards[prefix]) else registry.open_store(prefix)


def shards_in(folder: str) -> list[str]:
    return registry.prefixes_of(os.path.join(folder, name) for name in storage.list_folder(folder))


def _read_provenance(output: Output) -> Provenance | None:
    if (manifest := output.finished_manifest()) is None or manifest.recipe.job not in SHARD_JOBS:
        return None
    catalog = output.read_contents(manifest, TokenCatalog)
    shards = {output.path(shard.prefix): shard for shard in catalog.shards}
    files = {output.path(file.name): file for file in manifest.files}
    return Provenance(output, catalog, shards, files, manifest.recipe.inputs)
