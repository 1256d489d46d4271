"""What a blend takes from each source. The fields are the keys of `--json`."""

from msgspec import Struct

from dprep.formats.blend.catalog import BlendCatalog
from dprep.formats.blend.config import Split
from dprep.preprocess.inspecting.reports import Verdict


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
    sequence_length: int
    splits: dict[Split, SplitUse]
    index_bytes: int
    megatron_flags: list[str] | None
    warnings: list[str]
    verify: Verdict | None = None


def usage(catalog: BlendCatalog, split: Split) -> list[SourceUse]:
    index = catalog.splits[split]
    totals = [[0, 0, 0] for _ in catalog.sources]
    for stream in index.streams:
        own = stream.tokens, stream.samples_per_epoch, stream.drawn
        totals[stream.source] = [a + b for a, b in zip(totals[stream.source], own, strict=True)]
    return [
        SourceUse(
            name=entry.name,
            shards=len(entry.shard_documents),
            weight=entry.weight,
            tokens_available=tokens,
            tokens_drawn=drawn * catalog.sequence_length,
            samples=drawn,
            samples_per_epoch=per_epoch,
            share=drawn / max(1, index.samples),
            epochs=drawn / max(1, per_epoch),
        )
        for entry, (tokens, per_epoch, drawn) in zip(catalog.sources, totals, strict=True)
    ]


def describe(catalog: BlendCatalog, folder: str, *, complete: bool) -> BlendReport:
    return BlendReport(
        path=folder,
        key=catalog.key,
        complete=complete,
        sequence_length=catalog.sequence_length,
        splits={
            s: SplitUse(index.samples, usage(catalog, s)) for s, index in catalog.splits.items()
        },
        index_bytes=catalog.index_bytes,
        megatron_flags=catalog.megatron_flags,
        warnings=catalog.warnings,
    )
