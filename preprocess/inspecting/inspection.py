"""What one run of inspect was asked, and what it has already read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from dprep.formats.base.units import MIB
from dprep.formats.blend.config import Split
from dprep.formats.errors import DamagedError, DprepError, InputError, StorageError
from dprep.formats.findings import Finding
from dprep.formats.tokens.collection import Provenance
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.tokenizer.model import TokenizerModel

DEFAULT_MEMORY = 256 * MIB
READS = (
    "dprep inspects token shards, Criteo arrays, Megatron caches, blends, speech plans, "
    "and raw JSON Lines, JSON, Parquet, Arrow, CSV, TSV and text."
)


class UnknownFileError(InputError):
    what: str

    @classmethod
    def of(cls, path: str, what: str) -> "UnknownFileError":
        error = cls(f"{path} is {what}", READS)
        error.what = what
        return error


class Shard(NamedTuple):
    prefix: str
    store: TokenStore
    job: Provenance | None

    def source_of(self, document: int) -> str:
        """Its file and line in brackets, where those are known."""
        try:
            origin = self.job and self.job.origin(self.prefix, document)
        except DprepError:  # the checksums report it
            return ""
        return f" ({origin.file}, {origin.numbering} {origin.line})" if origin else ""


class SplitDocuments(NamedTuple):
    """Documents of a shard that serve one purpose."""

    shard: Shard
    documents: range
    split: Split


@dataclass(frozen=True)
class Inspection:
    verify: bool = False
    deep: bool = False
    tokenizer: TokenizerModel | None = None
    vocab_size: int | None = None
    memory: int = DEFAULT_MEMORY
    progress: Progress = field(default_factory=Progress)
    scanned: dict[str, list[Finding]] = field(default_factory=dict)
    """By prefix, so that a shard is read once, however many blends use it."""
    loose: list[Shard] = field(default_factory=list)
    """The sound shards that were met outside any blend, to be compared with each other."""

    @contextmanager
    def stage(self, name: str, size: int) -> Iterator[None]:
        self.progress.start(name, size, 0)
        try:
            yield
        finally:
            self.progress.finish()

    @contextmanager
    def noting(self, found: list[Finding], file: str) -> Iterator[None]:
        """While verifying, what stops the reading of one file is a finding, and the rest go on."""
        try:
            yield
        except (DamagedError, InputError, StorageError) as error:
            if not self.verify:
                raise
            found += Finding.behind(error, file)
