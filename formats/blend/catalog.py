"""What a manifest says about a built blend. docs/formats.md describes its arrays."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from dprep.formats.blend.config import Split
from dprep.formats.blend.ranges import Ranges
from dprep.formats.blend.splits import SplitRule
from dprep.formats.blend.steps import Steps
from dprep.formats.manifest import Count

JOB = "blend build"
STREAM_ARRAYS = "document_index.npy", "sample_index.npy", "shuffle_index.npy"
BLEND_ARRAYS = "dataset_index.npy", "dataset_sample_index.npy"
WINDOW_ARRAYS = ("window_index.npy",)

Cut = Literal["concat", "packed", "windows"]
"""How a stream's documents are cut into samples."""
Positive = Annotated[int, Meta(ge=1, lt=1 << 62)]


def tally_name(split: Split) -> str:
    """The array of how many samples each stream has given, at regular intervals."""
    return f"{split}-tally_index.npy"


def tally_stride(streams: int) -> int:
    """The samples from one row of tallies to the next."""
    return max(1 << 16, 64 * streams)


class ShardRange(Struct, frozen=True, array_like=True):
    """The documents `start` to `end` of a source are those of a shard, or of an input file."""

    path: str
    content: str
    """The same for the same documents. Empty if the file's lie anywhere among these."""
    start: Count
    end: Count
    skipped: Count = 0
    """The file's documents before the first of these."""


class SourceEntry(Struct, frozen=True, kw_only=True):
    name: str
    paths: list[str]
    relative_paths: list[str]
    """From the blend's folder, for when the whole tree has been moved."""
    fingerprint: str
    weight: float
    eod_id: Count | None
    shard_documents: list[Count]
    excluded: Ranges = []
    """The documents that training no longer gets."""
    retired: bool = False
    """Whether it is listed only for the samples that it gave to a blend that this continues."""
    parts: list[ShardRange] = []
    """Lets a later blend recognise the same documents. Not every manifest has them."""
    split: SplitRule | None = None
    """If it is not simply the config's `split`."""
    valid: "SourceEntry | None" = None
    """Its own evaluation data."""

    def data_for(self, split: Split) -> "SourceEntry":
        return self.valid if split == "valid" and self.valid else self


class Packing(Struct, frozen=True, kw_only=True):
    """The counts of one packed epoch."""

    padding_tokens: Count
    split_documents: Count
    dropped_documents: Count
    lost_tokens: Count
    most_documents: Count
    """In one sample."""
    truncated_documents: Count = 0
    lost_trained_tokens: Count | None = None
    """Known only where documents are truncated."""


class PhaseEntry(Struct, frozen=True):
    end: Count
    """The samples from the start of the run to its end."""
    weights: dict[str, float]


class Ancestor(Struct, frozen=True):
    """A blend that was continued."""

    key: str
    after_step: Count
    skip_steps: Ranges


class Stream(Struct, frozen=True, kw_only=True):
    """The shuffled samples of one source in one split, or of one shard in Megatron's order."""

    files: str
    """What the names of its arrays start with. Empty if nothing is drawn."""
    source: Count
    shard: Count | None = None
    """If set, `document_index` counts this shard's sequences, not the source's documents."""
    tokens: Count = 0
    """In one epoch."""
    samples_per_epoch: Count = 0
    drawn: Count = 0
    epoch_ends: list[Count] | None = None
    """Where each epoch ends, for a stream whose epochs may differ in length."""
    left_out: Count = 0
    """The samples that `skip_steps` and `exclude` took from epochs that were already cut."""
    packing: Packing | None = None


class SplitIndex(Struct, frozen=True, kw_only=True):
    samples: Count
    files: str
    """What the names of its arrays start with. Empty for one stream that is read in order."""
    streams: list[Stream]
    period: Count | None = None
    """If set, the arrays hold this many samples, and the order repeats them."""


class _Config(Struct):
    """The keys of a stored config that are read, and not only compared."""

    samples: Count | None
    global_batch_size: Annotated[int, Meta(ge=1)] | None
    split: Annotated[str, Meta(pattern="^[1-9][0-9]*,[0-9]+,[0-9]+$", max_length=1000)]


class BlendCatalog(Struct, frozen=True, kw_only=True):
    key: str
    config: dict[str, Any]
    """The canonical config, whose MD5 is `key`."""
    sequence_length: Annotated[int, Meta(ge=1, lt=1 << 31)]
    dtype: Annotated[str, Meta(pattern="^u?int(8|16|32|64)$")] | None
    """Of the tokens, if all shards agree."""
    sources: list[SourceEntry]
    splits: dict[Split, SplitIndex]
    index_bytes: Count
    megatron_flags: list[str] | None
    warnings: list[str]
    cut: Cut = "concat"
    masked: bool = False
    """Whether any shard has a loss mask."""
    phases: list[PhaseEntry] = []
    """Of a steered run, from its first step."""
    lineage: list[Ancestor] = []
    """The blend that this continues, then the one that that continued, and so on."""
    excluded_lines: dict[str, Ranges] | None = None
    """What `exclude` names of each input file, unless that is all of it. None if not recorded."""
    built_in: str = ""
    """The folder that it was built in, to follow the paths in `parts` if the tree has moved."""
    recipes: list[str] = []
    """Checksums of the `tokenize` settings that were found to give its sources."""
    derived_samples: Count = 0
    """The run's length, if budgets or `epochs` gave it."""
    batch_sizes: list[tuple[Positive, Positive]] = []
    """Each after the first step that has it, if they are not simply `global_batch_size`."""
    pairs: bool = False
    """Whether a sample is a preference pair: two documents, each of up to `sequence_length`."""

    @property
    def sample_length(self) -> int:
        return self.sequence_length * (1 + self.pairs)

    @property
    def samples(self) -> int:
        """Those that are trained on. Megatron's arrays hold a few more."""
        return self.config["samples"] or self.derived_samples

    @property
    def steps(self) -> Steps | None:
        """None if the config has no `global_batch_size`."""
        size = self.config["global_batch_size"]
        return Steps(self.batch_sizes or [(1, size)]) if size else None

    def sources_in(self, split: Split) -> list[str]:
        """The names of those that give it samples."""
        drawn = (stream for stream in self.splits[split].streams if stream.drawn)
        return list(dict.fromkeys(self.sources[stream.source].name for stream in drawn))

    def split_rule(self, entry: SourceEntry) -> SplitRule:
        train, valid, test = map(int, self.config["split"].split(","))
        return entry.split or SplitRule((train, valid, test))

    def contradictions(self, sizes: Mapping[str, int]) -> Iterator[str]:
        try:
            msgspec.convert(self.config, _Config)
        except msgspec.ValidationError as error:
            yield f"in its config: {error}"
        if (firsts := [step for step, _ in self.batch_sizes]) and firsts != sorted({1, *firsts}):
            yield "its batch sizes are out of order"
        if any(entry.split and not entry.split.has("train") for entry in self.sources):
            yield "a source's split leaves nothing to train on"
        if "train" not in self.splits:
            yield "it has no training split"
        for index in self.splits.values():
            by_source = defaultdict(list)
            for stream in index.streams:
                by_source[stream.source].append(stream)
            for source, streams in by_source.items():
                if source >= len(self.sources):
                    yield f"it draws from source {source}, and lists {len(self.sources)}"
                elif not _counts_agree(streams, self.sources[source]):
                    yield f"its counts for source {self.sources[source].name} do not agree"

    def samples_shared_with(self, key: str) -> int | None:
        """How many first training samples are those of that blend, if this descends from it."""
        after_steps, steps = [], self.steps
        for ancestor in self.lineage:
            after_steps.append(ancestor.after_step)
            if ancestor.key == key and steps:
                return steps.consumed_by(min(after_steps))
        return None


def _counts_agree(streams: list[Stream], source: SourceEntry) -> bool:
    """Whether a source's streams in one split agree with it, and with one another."""
    ends = [stream.epoch_ends or [] for stream in streams]
    drawn = sum(stream.drawn for stream in streams)
    return (
        all(s.shard is None or s.shard < len(source.shard_documents) for s in streams)
        and all(stream.samples_per_epoch for stream in streams if stream.packing)
        and all(len(own) == len(ends[0]) and own == sorted(own) for own in ends)
        and (not ends[0] or drawn <= sum(own[-1] for own in ends))
    )
