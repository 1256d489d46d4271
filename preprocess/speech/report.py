"""What building or inspecting a speech plan returns. The fields are the keys of `--json`."""

import os
from collections.abc import Iterator

from msgspec import Struct

from dprep.formats.base.units import count_of
from dprep.formats.findings import Verdict
from dprep.formats.speech.catalog import TRAIN, BatchSchedule, PlannedSet, SpeechCatalog
from dprep.preprocess.runner import rejects
from dprep.preprocess.runner.parts import Remaining

_IMPLICIT_DROPS = {
    "batch_duration": "that alone would exceed batch_duration",
    "batch_tokens": "that alone would exceed batch_tokens",
    "bucket_duration_bins": "past the last of bucket_duration_bins",
}


class SpeechReport(Struct, frozen=True, kw_only=True):
    kind: str = "speech"
    path: str
    key: str
    built: bool = False
    """False on a cache hit."""
    complete: bool
    world_size: int
    steps: int | None
    """Of training, on every rank."""
    bucket_duration_bins: list[float | list[float]] | None
    """Of training."""
    rejected: int = 0
    continues: str | None = None
    """The key of the plan that it goes on with."""
    sets: dict[str, BatchSchedule]
    warnings: list[str]
    verify: Verdict | None = None
    remaining: Remaining | None = None
    """Set, with no sets, if a part is done and the job is not."""


def describe(catalog: SpeechCatalog, folder: str) -> SpeechReport:
    sets = {each.name: each.schedule for each in catalog.sets}
    train = sets.get(TRAIN)
    warnings = [
        f"{each.name}: {doubt}"
        for each in catalog.sets
        for doubt in (*_doubts(each, catalog.world_size), *_line_warnings(each))
    ]
    if rejected := sum(part.rejected for each in catalog.sets for part in each.parts):
        saved = os.path.join(folder, rejects.FILE_NAME)
        warnings.append(
            f"rejected {count_of(rejected, 'line')}: see {saved}. "
            "Once missing audio is restored, build with --overwrite"
        )
    return SpeechReport(
        path=folder,
        key=catalog.key,
        complete=bool(sets),
        world_size=catalog.world_size,
        steps=train.steps if train else None,
        bucket_duration_bins=train.bucket_duration_bins if train else None,
        rejected=rejected,
        continues=catalog.continues.key if catalog.continues else None,
        sets=sets,
        warnings=warnings,
    )


def _doubts(planned: PlannedSet, world_size: int) -> Iterator[str]:
    schedule = planned.schedule
    for use in schedule.sources:
        for reason, words in _IMPLICIT_DROPS.items():
            if count := use.dropped.get(reason):
                yield f"dropped {count_of(count, 'cut')} of {use.name} {words}"
        if not use.drawn:
            yield f"nothing is drawn from {use.name}"
    if schedule.deferred and planned.settings.drop_last:
        yield f"drop_last leaves out {count_of(schedule.deferred, 'cut')} in all"
    elif schedule.deferred:
        yield (
            f"deferred {count_of(schedule.deferred, 'cut')} in all, at most "
            f"{world_size - 1:,} an epoch, since no batch could be split to even out the ranks"
        )
    if schedule.shared:
        yield (
            f"the ranks share {count_of(schedule.shared, 'cut')}: so few cuts repeat so often that "
            "they cannot each stay on one rank. Lower the weight of the most repeated source."
        )
    for part in (part for part in planned.parts if part.cut_short):
        manifest = planned.sources[part.source].shards[part.shard].manifest.path
        yield f"{manifest} is damaged, and what follows the damage is left out uncounted"
    if schedule.batches < world_size:
        yield f"only {schedule.batches:,} of the {world_size:,} ranks get a batch"


def _line_warnings(planned: PlannedSet) -> Iterator[str]:
    found: dict[tuple[int, str], tuple[int, str]] = {}
    for part in planned.parts:
        manifest = planned.sources[part.source].shards[part.shard].manifest.path
        for about, (count, line) in part.doubts.items():
            place = f"{manifest}, {part.numbering} {line}"
            before, first = found.get((part.source, about), (0, place))
            found[part.source, about] = before + count, first
    for (_, about), (count, first) in found.items():
        yield f"{count_of(count, 'cut')} with {about}. The first is at {first}"
