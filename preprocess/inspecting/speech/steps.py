"""The cuts in some steps of a speech plan."""

import numpy as np
from msgspec import Struct

from dprep.formats.errors import InputError
from dprep.formats.speech.batches import Batches, Located, durations_of
from dprep.preprocess.inspecting.inspection import require_steps
from dprep.preprocess.inspecting.speech.describe import find_plan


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


def inspect_speech_steps(
    place: str, first: int, last: int, rank: int | None = None, world_size: int | None = None
) -> SpeechStepsReport:
    """Steps of the training set, or of the first set if there is none. They count from 1."""
    plan = find_plan(place, world_size)
    batches = Batches(plan, plan.catalog.sets[0].name)
    require_steps(first, last, batches.steps)
    if (continues := plan.catalog.continues) and first <= batches.first_step:
        raise InputError(
            f"this plan begins after step {batches.first_step:,}",
            f"Inspect the plan that it continues, {continues.key}.",
        )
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


def _describe_cut(step: int, rank: int, located: Located, duration: float) -> StepCut:
    record, source, shard = located[:3]
    text = " ".join(text for text, _ in located.transcripts() if text) or None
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
