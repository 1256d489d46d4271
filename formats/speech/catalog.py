"""What a speech plan's manifest says: its sets, their sources, and the files of each."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from dprep.formats.manifest import Count
from dprep.formats.storage.inputs import InputFile

JOB = "speech build"
KEY_VERSION = 2
"""Raised whenever the same config would give other files."""
MAX_WORLD_SIZE = 1 << 20
TRAIN = "train_ds"
SECTIONS = (TRAIN, "validation_ds", "test_ds", "predict_ds")

SourceType = Literal["nemo", "nemo_tarred", "lhotse", "lhotse_shar"]


class SpeechShard(Struct, frozen=True):
    manifest: InputFile
    companions: dict[str, InputFile]
    """NeMo's tars by shard number, or the files of Shar's fields by field."""
    first_audio: str
    """Checksums the first cut's audio, since equal manifests may lie beside different audio."""

    def identity(self) -> dict[str, tuple[int, str]]:
        files = {f"with {key}": file for key, file in self.companions.items()}
        return {
            key: (f.size, f.sample_checksum) for key, f in (files | {"": self.manifest}).items()
        }


class SpeechSource(Struct, frozen=True, kw_only=True):
    name: str
    type: SourceType
    shards: list[SpeechShard]
    weight: str
    """The share of its pool, as a fraction."""
    pool: Count
    """Sources in one pool divide its weight by their sizes."""
    tags: dict[str, Any]
    text_field: str
    lang_field: str


class SetSettings(Struct, frozen=True, kw_only=True):
    """The keys of a section that decide its batches, under NeMo's names."""

    batch_size: Count | None
    batch_duration: float | None
    quadratic_duration: float | None
    num_buckets: Count
    """1 without bucketing."""
    bucket_duration_bins: list[float] | None
    bucket_batch_size: list[Count] | None
    min_duration: float | None
    max_duration: float | None
    shuffle: bool
    seed: Count
    force_finite: bool
    sample_rate: Count
    channel_selector: int | str | None


class ManifestIndex(Struct, frozen=True, kw_only=True):
    """The index of a manifest, or of a stretch of a long one."""

    name: str
    source: Count
    shard: Count
    manifest_checksum: str
    cuts: Count = 0
    skipped: Count = 0
    """Lines that are marked to be left out."""
    numbering: Literal["line", "item"] = "line"
    doubts: dict[str, tuple[Count, Count]] = {}
    """For each thing that is odd but allowed: how many lines have it, and the first."""
    checked_for: str = ""
    """What its audio was checked for. Another plan adopts it only if it would check the same."""

    @property
    def files(self) -> tuple[str, str, str]:
        return f"{self.name}.records", f"{self.name}-offsets.npy", f"{self.name}-durations.npy"


class SpeechSourceUse(Struct, frozen=True, kw_only=True):
    name: str
    type: SourceType
    cuts: Count
    """Those kept: all but the dropped."""
    hours: float
    dropped: dict[str, Count]
    """By reason."""
    dropped_hours: float
    drawn: Count
    """How many of the plan's cuts come from it."""
    drawn_hours: float
    share: float
    repeats: float
    """Cuts drawn over cuts kept."""


class BatchSchedule(Struct, frozen=True, kw_only=True):
    steps: Count
    batches: Count
    epoch_ends: list[Count]
    """How many steps are done at the end of each epoch."""
    bucket_duration_bins: list[float] | None
    padding: float
    """The share of the batches' seconds that is padding."""
    splits: Count
    """Batches that were halved to give every rank one."""
    deferred: Count
    """Cuts that sat out an epoch, because no split could even out the ranks."""
    shared: Count = 0
    """Cuts that went to several ranks in an epoch, because they repeat too often for one."""
    sources: list[SpeechSourceUse]


class PlannedSet(Struct, frozen=True, kw_only=True):
    name: str
    """The section, followed by a dot and the name if it is one of several `datasets`."""
    settings: SetSettings
    sources: list[SpeechSource]
    parts: list[ManifestIndex]
    """Records are numbered through these in order."""
    stem: str
    schedule: BatchSchedule

    def manifest_checksums(self) -> dict[tuple[int, int], str]:
        """By source and shard."""
        return {(part.source, part.shard): part.manifest_checksum for part in self.parts}


class SpeechCatalog(Struct, frozen=True, kw_only=True):
    key: str
    config: dict[str, Any]
    folder: str
    """Where it was built, to find data that has moved along with it."""
    world_size: Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]
    sets: list[PlannedSet]

    def contradictions(self, sizes: Mapping[str, int]) -> Iterator[str]:
        if not self.sets or not all(each.parts and each.schedule.epoch_ends for each in self.sets):
            yield "it has no set, or one without cuts or epochs"
        for each in self.sets:
            names = [*schedule_files(each.stem), *(n for part in each.parts for n in part.files)]
            yield from (f"{name} is not among its files" for name in names if name not in sizes)
            for part in each.parts:
                sources = each.sources[part.source : part.source + 1]
                if not sources or part.shard >= len(sources[0].shards):
                    yield f"{part.name} is of a shard that it does not list"
                elif part.cuts > sizes.get(part.files[2], 0):
                    yield f"{part.name} cannot hold {part.cuts:,} cuts"


def schedule_files(stem: str) -> tuple[str, str]:
    return f"{stem}-cuts.npy", f"{stem}-batches.npy"
