"""What a blend takes from each source. The fields are the keys of `--json`."""

from bisect import bisect_left

from msgspec import Struct

from dprep.formats.blend.catalog import BlendCatalog, Packing, Stream
from dprep.formats.blend.config import Split
from dprep.formats.blend.ranges import count, format_ranges
from dprep.formats.findings import Verdict


class SourceUse(Struct, frozen=True, kw_only=True):
    name: str
    shards: int
    weight: float
    tokens_available: int
    tokens_drawn: int
    samples: int
    samples_per_epoch: int
    share: float
    epochs: float
    excluded_documents: int = 0
    samples_left_out: int = 0
    """By `skip_steps` and `exclude`, from epochs that were already cut."""
    packing: Packing | None = None
    padding: float | None = None
    """Its share of a packed epoch."""


class TokenizedSource(Struct, frozen=True, kw_only=True):
    source: str
    path: str
    built: bool
    """Whether this run made it, finished it or added to it."""
    documents: int
    tokens: int
    estimated: bool
    """If so, the two counts are estimates of what is still to be tokenized."""


class PhaseUse(Struct, frozen=True):
    until_step: int | None
    until_sample: int
    weights: dict[str, float]


class BatchSize(Struct, frozen=True):
    from_step: int
    global_batch_size: int


class Continued(Struct, frozen=True):
    key: str
    after_step: int
    skip_steps: str


class SplitUse(Struct, frozen=True):
    samples: int
    sources: list[SourceUse]


class BlendReport(Struct, frozen=True, kw_only=True):
    kind: str = "blend"
    path: str
    key: str
    complete: bool
    """Whether it is in the cache."""
    built: bool = False
    """Whether this run built it."""
    reused: int = 0
    """How many of its sources' indices came from other blends in the cache."""
    estimated: bool = False
    """Whether some sources are not tokenized yet. There is then no key, and `path` is the cache."""
    tokenized: list[TokenizedSource] = []
    sequence_length: int
    splits: dict[Split, SplitUse]
    steps: int | None = None
    batch_sizes: list[BatchSize] = []
    phases: list[PhaseUse] = []
    continues: list[Continued] = []
    """The blend that this continues, then the one that that continued, and so on."""
    index_bytes: int
    megatron_flags: list[str] | None
    warnings: list[str]
    verify: Verdict | None = None


def usage(catalog: BlendCatalog, split: Split) -> list[SourceUse]:
    index = catalog.splits[split]
    owned: list[list[Stream]] = [[] for _ in catalog.sources]
    for stream in index.streams:
        owned[stream.source].append(stream)
    uses = []
    for entry, streams in zip(catalog.sources, owned, strict=True):
        drawn = sum(stream.drawn for stream in streams)
        per_epoch = sum(stream.samples_per_epoch for stream in streams)
        packing = streams[0].packing if streams else None
        slots = per_epoch * catalog.sample_length
        uses.append(
            SourceUse(
                name=entry.name,
                shards=len(entry.data_for(split).shard_documents),
                weight=entry.weight,
                tokens_available=sum(stream.tokens for stream in streams),
                tokens_drawn=drawn * catalog.sample_length,
                samples=drawn,
                samples_per_epoch=per_epoch,
                share=drawn / max(1, index.samples),
                epochs=_epochs(streams, drawn, per_epoch),
                excluded_documents=count(entry.excluded) if split == "train" else 0,
                samples_left_out=sum(stream.left_out for stream in streams),
                packing=packing,
                padding=packing.padding_tokens / slots if packing else None,
            )
        )
    return uses


def _epochs(streams: list[Stream], drawn: int, per_epoch: int) -> float:
    ends = [0, *map(sum, zip(*(stream.epoch_ends or () for stream in streams), strict=True))]
    if len(ends) == 1 or not drawn:
        return drawn / max(1, per_epoch)
    whole = bisect_left(ends, drawn) - 1
    return float(whole + (drawn - ends[whole]) / (ends[whole + 1] - ends[whole]))


def describe(catalog: BlendCatalog, folder: str, *, complete: bool) -> BlendReport:
    steps = catalog.steps
    return BlendReport(
        path=folder,
        key=catalog.key,
        complete=complete,
        sequence_length=catalog.sequence_length,
        splits={
            s: SplitUse(index.samples, usage(catalog, s)) for s, index in catalog.splits.items()
        },
        phases=[
            PhaseUse(steps.count(p.end) if steps else None, p.end, p.weights)
            for p in catalog.phases
        ],
        steps=steps.count(catalog.samples) if steps else None,
        batch_sizes=[BatchSize(*stage) for stage in steps.sizes] if steps else [],
        continues=[
            Continued(a.key, a.after_step, format_ranges(a.skip_steps)) for a in catalog.lineage
        ],
        index_bytes=catalog.index_bytes,
        megatron_flags=catalog.megatron_flags,
        warnings=catalog.warnings,
    )
