"""What a speech plan's manifest says: its sets, their sources, and the files of each."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from dprep.formats.config.cache import key_of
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
        return {key: f.content for key, f in (files | {"": self.manifest}).items()}


class Conversation(Struct, frozen=True, kw_only=True):
    """How `lhotse_as_conversation` turns a cut into one."""

    audio_locator_tag: str
    token_equivalent_duration: float | None
    tags: dict[str, Any]
    """Those that the cut has by then. A group's above it come too late to make a turn."""


class SpeechSource(Struct, frozen=True, kw_only=True, omit_defaults=True):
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
    conversation: Conversation | None = None


class SetSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The keys of a section that decide its batches, under NeMo's names.

    One that has its default is not in the MD5.
    """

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
    draws_seed: bool = False
    drop_last: bool = False
    prompt_format: str | None = None
    use_multimodal_sampling: bool = False
    token_equivalent_duration: float | None = None
    measure_total_length: bool = True
    batch_tokens: Count | None = None
    quadratic_factor: float | None = None
    token_bins: list[float] | None = None
    """The second dimension of `bucket_duration_bins`."""
    bucketing_2d_strict_mode: bool = True
    min_tokens: float | None = None
    max_tokens: float | None = None
    min_tps: float | None = None
    max_tps: float | list[float] | None = None

    @property
    def counts_tokens(self) -> bool:
        limits = self.token_bins, self.min_tokens, self.max_tokens, self.min_tps, self.max_tps
        return self.use_multimodal_sampling or any(limit is not None for limit in limits)

    @property
    def batch_length(self) -> float | None:
        """The most that a batch's count times its longest cut may come to."""
        return self.batch_tokens or self.batch_duration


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
    rejected: Count = 0
    rejects_checksum: str = ""
    """Of their line numbers, which decide how the other lines are numbered as records."""
    cut_short: bool = False
    """Whether the last reject is damage that hides the rest of the manifest."""

    @property
    def files(self) -> tuple[str, str, str]:
        return f"{self.name}.records", f"{self.name}-offsets.npy", f"{self.name}-durations.npy"

    @property
    def tokens_file(self) -> str:
        return f"{self.name}-tokens.npy"

    @property
    def rejects_file(self) -> str:
        return f"{self.name}-rejects.jsonl"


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
    bucket_duration_bins: list[float | list[float]] | None
    padding: float
    """The share of the batches' seconds that is padding."""
    splits: Count
    """Batches that were halved to give every rank one."""
    deferred: Count
    """Cuts that sat out an epoch: by `drop_last`, or since no split could even out the ranks."""
    shared: Count = 0
    """Cuts that went to several ranks in an epoch, because they repeat too often for one."""
    sources: list[SpeechSourceUse]
    after_step: Count = 0
    """The steps that are an earlier plan's. `steps` and `epoch_ends` count them too."""
    drawn_seed: Count | None = None
    carried: dict[Count, list[Count]] = {}
    """By epoch, from 0: the cuts that it takes over from a continued epoch that deferred them."""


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


class Continuation(Struct, frozen=True):
    """The plan whose training this one goes on with."""

    key: str
    order: str


class SpeechCatalog(Struct, frozen=True, kw_only=True):
    key: str
    config: dict[str, Any]
    folder: str
    """Where it was built, to find data that has moved along with it."""
    world_size: Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]
    sets: list[PlannedSet]
    continues: Continuation | None = None

    @property
    def train(self) -> PlannedSet | None:
        return next((each for each in self.sets if each.name == TRAIN), None)

    def order(self) -> str:
        """What decides the training steps. A longer plan, or other evaluation, keeps it."""
        train = self.train
        assert train
        inputs = {key: self.config[key] for key in ("key_version", "world_size", TRAIN)}
        inputs["manifests"] = [part.manifest_checksum for part in train.parts]
        rare = {
            "seed": train.schedule.drawn_seed,
            "rejects": [part.rejects_checksum for part in train.parts if part.rejected],
            "continues": self.continues and [self.continues.order, train.schedule.after_step],
        }
        return key_of(inputs | {key: value for key, value in rare.items() if value})

    def contradictions(self, sizes: Mapping[str, int]) -> Iterator[str]:
        if not self.sets or not all(each.parts and each.schedule.epoch_ends for each in self.sets):
            yield "it has no set, or one without cuts or epochs"
        for each in self.sets:
            names = [*schedule_files(each.stem), *(n for part in each.parts for n in part.files)]
            names += [part.tokens_file for part in each.parts if each.settings.counts_tokens]
            names += [given_file(each.stem)] * bool(each.schedule.after_step)
            if each.schedule.after_step >= each.schedule.steps:
                yield f"{each.name} has no steps of its own"
            yield from (f"{name} is not among its files" for name in names if name not in sizes)
            for part in each.parts:
                sources = each.sources[part.source : part.source + 1]
                if not sources or part.shard >= len(sources[0].shards):
                    yield f"{part.name} is of a shard that it does not list"
                elif part.cuts > sizes.get(part.files[2], 0):
                    yield f"{part.name} cannot hold {part.cuts:,} cuts"


def schedule_files(stem: str) -> tuple[str, str]:
    return f"{stem}-cuts.npy", f"{stem}-batches.npy"


def given_file(stem: str) -> str:
    """The cuts that a continued epoch had given before."""
    return f"{stem}-given.npy"
