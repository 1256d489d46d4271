"""The options of one run of inspect, and the shards that it has opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from dprep.formats.base.units import MIB
from dprep.formats.errors import DamagedError, DprepError, InputError, StorageError
from dprep.formats.findings import Finding
from dprep.formats.tokens import fairseq
from dprep.formats.tokens.collection import ShardCollection, StoredShard
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.tokenizer.model import TokenizerModel

DEFAULT_MEMORY = 256 * MIB
WHAT_IS_READ = (
    "dprep inspects token shards, Criteo arrays, Megatron caches, blends, speech plans, "
    "and raw JSON Lines, JSON, Parquet, Arrow, CSV, TSV and text."
)


class UnknownFileError(InputError):
    what: str

    @classmethod
    def of(cls, path: str, what: str) -> "UnknownFileError":
        error = cls(f"{path} is {what}", WHAT_IS_READ)
        error.what = what
        return error


class InspectedShard(StoredShard):
    """Also opens fairseq's shards, which no other command reads."""

    @classmethod
    def all_in(cls, collection: ShardCollection) -> "Iterator[InspectedShard]":
        return (cls(prefix, provenance) for prefix, provenance in collection.shards.items())

    @cached_property
    def store(self) -> TokenStore:
        return (not self.provenance and fairseq.open_index(self.prefix)) or super().store

    def origin_note(self, document: int) -> str:
        """For a message: the document's file and line in brackets, if they are known."""
        try:
            origin = self.provenance and self.provenance.origin(self.prefix, document)
        except DprepError:  # the checksums report it
            return ""
        return f" ({origin.file}, {origin.numbering} {origin.line})" if origin else ""


@dataclass(frozen=True)
class Inspection:
    verify: bool = False
    deep: bool = False
    tokenizer: TokenizerModel | None = None
    vocab_size: int | None = None
    memory: int = DEFAULT_MEMORY
    progress: Progress = field(default_factory=Progress)
    scanned: dict[str, list[Finding]] = field(default_factory=dict)
    """The findings of each shard by prefix, so that it is read once however many blends use it."""
    standalone_shards: list[InspectedShard] = field(default_factory=list)
    """The sound shards found outside any blend, which `--deep` compares with each other."""

    @contextmanager
    def stage(self, name: str, size: int) -> Iterator[None]:
        self.progress.start(name, size, 0)
        try:
            yield
        finally:
            self.progress.finish()

    @contextmanager
    def collect_errors(self, found: list[Finding], file: str) -> Iterator[None]:
        """When verifying, add an error about `file` to `found`, so that other checks go on."""
        try:
            yield
        except (DamagedError, InputError, StorageError) as error:
            if not self.verify:
                raise
            found += Finding.from_error(error, file)


def require_steps(first: int, last: int, steps: int) -> None:
    if not 1 <= first <= last <= steps:
        wrong = last if 1 <= first <= steps else first
        raise InputError(f"there is no step {wrong}: there are {steps:,}, counted from 1")
