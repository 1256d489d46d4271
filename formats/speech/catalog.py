"""What a speech plan's manifest says: its sets, their sources, and the files of each."""

from typing import Any, Literal

from msgspec import Struct

from dprep.formats.inputs import InputFile

JOB = "speech build"
KEY_VERSION = 2
"""Raised whenever the same config would give other files."""
TRAIN = "train_ds"
SECTIONS = (TRAIN, "validation_ds", "test_ds", "predict_ds")

SourceType = Literal["nemo", "nemo_tarred", "lhotse", "lhotse_shar"]


class Shard(Struct, frozen=True):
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


class Source(Struct, frozen=True, kw_only=True):
    name: str
    type: SourceType
    shards: list[Shard]
    weight: str
    """The share of its pool, as a fraction."""
    pool: int
    """Sources in one pool divide its weight by their sizes."""
    tags: dict[str, Any]
    text_field: str
    lang_field: str


class Settings(Struct, frozen=True, kw_only=True):
    """The keys of a section that decide its batches, under NeMo's names."""

    batch_size: int | None
    batch_duration: float | None
    quadratic_duration: float | None
    num_buckets: int
    """1 without bucketing."""
    bucket_duration_bins: list[float] | None
    bucket_batch_size: list[int] | None
    min_duration: float | None
    max_duration: float | None
    shuffle: bool
    seed: int
    force_finite: bool
    sample_rate: int
    channel_selector: int | str | None


class Part(Struct, frozen=True, kw_only=True):
    """The index of a manifest, or of a stretch of a long one."""

    name: str
    source: int
    shard: int
    manifest_checksum: str
    cuts: int = 0
    skipped: int = 0
    """Lines that are marked to be left out."""
    numbering: Literal["line", "item"] = "line"
    doubts: dict[str, tuple[int, int]] = {}
    """For each thing that is odd but allowed: how many lines have it, and the first."""

    @property
    def files(self) -> tuple[str, str, str]:
        return f"{self.name}.records", f"{self.name}-offsets.npy", f"{self.name}-durations.npy"


class SourceUse(Struct, frozen=True, kw_only=True):
    name: str
    type: SourceType
    cuts: int
    """Those kept: all but the dropped."""
    hours: float
    dropped: dict[str, int]
    """By reason."""
    dropped_hours: float
    drawn: int
    """How many of the plan's cuts come from it."""
    drawn_hours: float
    share: float
    repeats: float
    """Cuts drawn over cuts kept."""


class Schedule(Struct, frozen=True, kw_only=True):
    steps: int
    batches: int
    epoch_ends: list[int]
    """How many steps are done at the end of each epoch."""
    bucket_duration_bins: list[float] | None
    padding: float
    """The share of the batches' seconds that is padding."""
    splits: int
    """Batches that were halved to give every rank one."""
    deferred: int
    """Cuts that sat out an epoch, because no split could even out the ranks."""
    shared: int = 0
    """Cuts that went to several ranks in an epoch, because they repeat too often for one."""
    sources: list[SourceUse]


class PlannedSet(Struct, frozen=True, kw_only=True):
    name: str
    """The section, followed by a dot and the name if it is one of several `datasets`."""
    settings: Settings
    sources: list[Source]
    parts: list[Part]
    """Records are numbered through these in order."""
    stem: str
    schedule: Schedule

    def manifest_checksums(self) -> dict[tuple[int, int], str]:
        """By source and shard."""
        return {(part.source, part.shard): part.manifest_checksum for part in self.parts}


class SpeechCatalog(Struct, frozen=True, kw_only=True):
    key: str
    config: dict[str, Any]
    folder: str
    """Where it was built, to find data that has moved along with it."""
    world_size: int
    sets: list[PlannedSet]


def schedule_files(stem: str) -> tuple[str, str]:
    return f"{stem}-cuts.npy", f"{stem}-batches.npy"
