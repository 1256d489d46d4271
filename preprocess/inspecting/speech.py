"""Describe or verify a speech plan, or show the cuts of its steps."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.config import read_config
from dprep.formats.errors import DprepError, InputError, NotBuiltError, UsageError
from dprep.formats.inputs import sample_checksum
from dprep.formats.manifest import Output
from dprep.formats.speech import built
from dprep.formats.speech.batches import Batches, Located, read_array, read_durations
from dprep.formats.speech.built import StoredPlan
from dprep.formats.speech.catalog import JOB, SECTIONS, TRAIN, PlannedSet, schedule_files
from dprep.formats.speech.manifests import audio_sources, beside, data_cuts
from dprep.preprocess.inspecting.reports import Verdict
from dprep.preprocess.inspecting.verify import check_file
from dprep.preprocess.progress import Progress
from dprep.preprocess.speech.batching import costs, shared_cuts
from dprep.preprocess.speech.report import SpeechReport, describe

_MISSING_SHOWN = 10


class Origin(Struct, frozen=True):
    file: str
    line: int


class StepCut(Struct, frozen=True, kw_only=True):
    step: int
    rank: int
    source: str
    audio: list[str]
    duration: float
    text: str | None
    documents: list[Origin]
    """The one line of a manifest that it comes from."""


class SpeechStepsReport(Struct, frozen=True, kw_only=True):
    kind: str = "speech"
    path: str
    set: str
    samples: list[StepCut]


def is_speech(place: str) -> bool:
    """Whether a path is a speech config, or a plan's folder, finished or not."""
    if storage.is_folder(place):
        return Output(place).job() == JOB
    with suppress(DprepError):
        if place.lower().endswith((".yaml", ".yml")):
            return bool(read_config(place).mapping().entries.keys() & {*SECTIONS, "data", "model"})
    return False


def inspect_speech(place: str, *, verify: bool, progress: Progress) -> SpeechReport:
    plan = _find(place)
    report = describe(plan.catalog, plan.output.folder)
    if not verify:
        return report
    findings: list[str] = []
    progress.start("verify", sum(file.size for file in plan.files), 0)
    try:
        for file in plan.files:
            findings += check_file(plan.output.path(file.name), file)
            progress.advance(file.size)
    finally:
        progress.finish()
    for each in [] if findings else plan.catalog.sets:
        findings += [f"{each.name}: {finding}" for finding in _check_batches(plan, each)]
        findings += _check_data(each)
        findings += islice(_check_audio(Batches(plan, each.name)), _MISSING_SHOWN)
    checked = ["checksums", "batch limits", "ranks", "manifests", "tars", "audio files"]
    return replace(report, verify=Verdict(not findings, checked, findings))


def inspect_speech_steps(
    place: str, first: int, last: int, rank: int | None = None, world_size: int | None = None
) -> SpeechStepsReport:
    """Of training, or of the first set if there is none. Steps count from 1."""
    plan = _find(place, world_size)
    batches = Batches(plan, plan.catalog.sets[0].name)
    if not 1 <= first <= last <= batches.steps:
        wrong = last if 1 <= first <= batches.steps else first
        raise InputError(f"there is no step {wrong}: there are {batches.steps:,}, counted from 1")
    durations = read_durations(plan.output, batches.set.parts)
    ranks = range(batches.world_size) if rank is None else [rank]
    samples = [
        _describe_cut(step, rank, batches.record(number), float(durations[number]))
        for step in range(first, last + 1)
        for rank in ranks
        if step <= batches.steps_of(rank)
        for number in batches.numbers(step - 1, rank)
    ]
    return SpeechStepsReport(path=plan.output.folder, set=batches.set.name, samples=samples)


def _find(place: str, world_size: int | None = None) -> StoredPlan:
    if storage.is_folder(place):
        plan = built.open_folder(place)
        if world_size not in (None, own := plan.catalog.world_size):
            raise UsageError(f"{place} is a plan for world size {own}, not {world_size}")
        return plan
    from dprep.formats.speech.config import load_config  # only a config needs OmegaConf

    config = load_config(place)
    if world_size is not None:
        return built.find_plan(config, world_size)
    sizes = sorted({plan.catalog.world_size for plan in built.cached_plans(config)})
    sizes = [size for size in sizes if StoredPlan.read(config.folder(size))]
    if not sizes:
        raise NotBuiltError(f"{place} has no built plan", built.build_advice(config, "N"))
    if len(sizes) > 1:
        folders = (f"  {config.folder(size)} (world size {size})" for size in sizes)
        raise UsageError(f"{place} has several plans", "\n".join(["Give one of:", *folders]))
    return built.find_plan(config, sizes[0])


def _describe_cut(step: int, rank: int, located: Located, duration: float) -> StepCut:
    record, source, shard, _ = located
    text = record.entry.get(source.text_field)
    if not record.span:
        said = [
            s.get("text") for cut in data_cuts(record.entry) for s in cut.get("supervisions", ())
        ]
        text = " ".join(filter(None, said)) or None
    members = [f"{shard.companions[m.companion].path}/{m.name}" for m in record.members]
    return StepCut(
        step=step,
        rank=rank,
        source=source.name,
        audio=[*members, *_audio_files(located)],
        duration=duration,
        text=text,
        documents=[Origin(shard.manifest.path, record.line)],
    )


def _audio_files(located: Located) -> list[str]:
    record, manifest = located.record, located.shard.manifest.path
    if record.span:
        return [] if record.members else [beside(manifest, record.entry["audio_filepath"])]
    sources = audio_sources(record.entry)
    return [beside(manifest, audio["source"]) for audio in sources if audio["type"] == "file"]


def _check_batches(plan: StoredPlan, each: PlannedSet) -> Iterator[str]:
    settings, world_size = each.settings, plan.catalog.world_size
    durations = read_durations(plan.output, each.parts)
    cuts, bounds = (read_array(plan.output, name) for name in schedule_files(each.stem))
    sizes = np.diff(bounds)
    if len(sizes) != each.schedule.batches or bounds[-1] != len(cuts) or sizes.min() < 1:
        yield "its batches do not cover its cuts"
        return
    longest = np.maximum.reduceat(durations[cuts], bounds[:-1])
    over = sizes > (settings.batch_size or np.inf)
    over |= sizes * costs(longest, settings) > (settings.batch_duration or np.inf)
    if settings.bucket_batch_size:
        buckets = np.searchsorted(settings.bucket_duration_bins or [], longest)
        over |= sizes > np.array([*settings.bucket_batch_size, 0])[buckets]
    if over.any():
        step, rank = divmod(int(over.argmax()), world_size)
        yield f"the batch of rank {rank} at step {step + 1} is over its limit"
    if each.name == TRAIN and len(sizes) % world_size:
        yield "the ranks have unequal steps"
    ends = np.minimum(np.array(each.schedule.epoch_ends[:-1], int) * world_size, len(sizes))
    epochs = list(zip(np.split(cuts, bounds[ends]), np.split(sizes, ends), strict=True))
    if settings.force_finite or len(each.sources) == 1:
        if any(np.bincount(drawn).max() > 1 for drawn, _ in epochs):
            yield "a cut comes twice in one epoch"
    elif sum(shared_cuts(*epoch, world_size) for epoch in epochs) > each.schedule.shared:
        yield "a cut goes to two ranks in one epoch"


def _check_data(each: PlannedSet) -> Iterator[str]:
    for (source, number), checksum in each.manifest_checksums().items():
        shard = each.sources[source].shards[number]
        for file in (shard.manifest, *shard.companions.values()):
            if (size := storage.file_size(file.path)) is None:
                yield f"{file.path} is missing"
            elif (size, sample_checksum(file.path, size)) != (file.size, file.sample_checksum) or (
                file is shard.manifest and storage.checksum_file(file.path) != checksum
            ):
                yield f"{file.path} has changed since the plan was built"


def _check_audio(batches: Batches) -> Iterator[str]:
    for located in batches.records():
        for path in _audio_files(located):
            if not storage.file_size(path):
                yield f"{located.place}: the audio file {path} is missing or empty"
