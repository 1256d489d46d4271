"""Describe or verify a speech plan, or show the cuts of its steps."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.errors import InputError, NotBuiltError, UsageError
from dprep.formats.speech import built
from dprep.formats.speech.batches import Batches, Located, durations_of
from dprep.formats.speech.built import StoredPlan
from dprep.formats.speech.manifests import data_cuts
from dprep.preprocess.inspecting.inspection import Inspection
from dprep.preprocess.inspecting.speech_checks import verify_plan
from dprep.preprocess.speech.report import SpeechReport, describe


class CutOrigin(Struct, frozen=True):
    file: str
    line: int


class StepCut(Struct, frozen=True, kw_only=True):
    step: int
    rank: int
    source: str
    audio: list[str]
    duration: float
    text: str | None
    documents: list[CutOrigin]
    """The one line of a manifest that it comes from."""


class SpeechStepsReport(Struct, frozen=True, kw_only=True):
    kind: str = "speech"
    path: str
    set: str
    samples: list[StepCut]


def inspect_speech(place: str, inspection: Inspection) -> SpeechReport:
    plan = _find(place)
    report = describe(plan.catalog, plan.output.folder)
    return replace(report, verify=verify_plan(plan, inspection)) if inspection.verify else report


def inspect_speech_steps(
    place: str, first: int, last: int, rank: int | None = None, world_size: int | None = None
) -> SpeechStepsReport:
    """Of training, or of the first set if there is none. Steps count from 1."""
    plan = _find(place, world_size)
    batches = Batches(plan, plan.catalog.sets[0].name)
    if not 1 <= first <= last <= batches.steps:
        wrong = last if 1 <= first <= batches.steps else first
        raise InputError(f"there is no step {wrong}: there are {batches.steps:,}, counted from 1")
    ranks = range(batches.world_size) if rank is None else [rank]
    drawn = [
        (step, rank, number)
        for step in range(first, last + 1)
        for rank in ranks
        if step <= batches.steps_of(rank)
        for number in batches.numbers(step - 1, rank)
    ]
    numbers = np.array([number for *_, number in drawn], np.int64)
    durations = durations_of(plan.output, batches.set.parts, numbers).tolist()
    samples = [
        _describe_cut(step, rank, batches.record(number), duration)
        for (step, rank, number), duration in zip(drawn, durations, strict=True)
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
        audio=[*members, *located.audio_files()],
        duration=duration,
        text=text,
        documents=[CutOrigin(shard.manifest.path, record.line)],
    )
