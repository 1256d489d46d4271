"""`dprep speech build`."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any, Unpack

import msgspec
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.config.cache import key_of
from dprep.formats.manifest import Output, Recipe
from dprep.formats.speech.audio import Channel
from dprep.formats.speech.built import StoredPlan
from dprep.formats.speech.catalog import (
    JOB,
    KEY_VERSION,
    SECTIONS,
    TRAIN,
    BatchSchedule,
    ManifestIndex,
    PlannedSet,
    SpeechCatalog,
    schedule_files,
)
from dprep.formats.speech.config import ConfigLike, SetConfig, SpeechConfig, load_config
from dprep.formats.speech.manifests import ManifestPiece, SpeechManifest
from dprep.preprocess.runner.choices import RunFlags
from dprep.preprocess.runner.job import Job, Remaining, RunOptions, Stage
from dprep.preprocess.runner.run import run_part
from dprep.preprocess.runner.task import Task, TaskContext
from dprep.preprocess.runner.threads import available_cores
from dprep.preprocess.speech.index import IndexTask, checked_records, checker_for
from dprep.preprocess.speech.report import SpeechReport, describe
from dprep.preprocess.speech.schedule import BatchingTask

_INDEX_MEMORY = 256 * MIB
# For less than this, starting more processes takes longer than the work.
_WORTH_PROCESSES = 4 * MIB
_FIRST_SHARDS, _FIRST_RECORDS = 16, 100


class _SpeechCatalogTask(Task[SpeechCatalog], frozen=True):
    catalog: SpeechCatalog
    schedules: list[BatchingTask]

    def run(self, context: TaskContext) -> SpeechCatalog:
        sets = [
            PlannedSet(
                name=task.set_name,
                settings=task.settings,
                sources=task.sources,
                parts=task.parts(context),
                stem=task.name,
                schedule=context.result(task.name, BatchSchedule, task.fingerprint),
            )
            for task in self.schedules
        ]
        return replace(self.catalog, sets=sets)


def build_speech(
    config: ConfigLike, world_size: int, *, dry_run: bool = False, **flags: Unpack[RunFlags]
) -> SpeechReport:
    """Write the batch plan of a NeMo data config under `cache_dir/<md5>/`, unless it is there."""
    run = RunOptions.of(flags)
    loaded = load_config(config)
    canonical = loaded.canonical(world_size)
    folder = os.path.join(loaded.cache_dir, key := key_of(canonical))
    catalog = SpeechCatalog(
        key=key, config=canonical, folder=folder, world_size=world_size, sets=[]
    )
    plan = StoredPlan.read(folder) if dry_run else None
    if run.overwrite or (dry_run and not plan):
        _check_first_records(loaded)
    if dry_run:
        return describe(plan.catalog if plan else catalog, folder)
    if isinstance(outcome := run_part(_job(loaded, catalog, run), run), Remaining):
        return replace(describe(catalog, folder), remaining=outcome)
    return replace(describe(outcome.contents, folder), built=outcome.tasks_run > 0)


def _check_first_records(config: SpeechConfig) -> None:
    for each in config.sets:
        for source in each.sources:
            channel = Channel.of(each.settings, source)
            for shard in source.shards[:_FIRST_SHARDS]:
                checker = checker_for(source.type, shard, source.text_field, channel)
                records = checked_records(SpeechManifest(shard.manifest), checker)
                list(islice(records, _FIRST_RECORDS))


def _job(config: SpeechConfig, catalog: SpeechCatalog, run: RunOptions) -> Job[SpeechCatalog]:
    cached = [] if run.overwrite else storage.list_folder(config.cache_dir)
    other_plans = [os.path.join(config.cache_dir, name) for name in cached if name != catalog.key]
    other_plans = [folder for folder in other_plans if _is_plan(folder)]
    indexes: list[IndexTask] = []
    schedules = []
    for stem, each in _stems(config.sets):
        own = list(_index_tasks(stem, each, other_plans))
        training = each.name == TRAIN
        schedule = BatchingTask(
            name=stem,
            outputs=schedule_files(stem),
            size=sum(task.size for task in own),
            fingerprint=_checksum([catalog.key, [task.fingerprint for task in own]]),
            set_name=each.name,
            settings=each.settings,
            sources=each.sources,
            indexes=[(task.name, task.fingerprint) for task in own],
            world_size=catalog.world_size,
            epochs=config.epochs if training else 1,
            steps=config.steps if training else None,
        )
        indexes += own
        schedules.append(schedule)
    # Unlike the key, this covers every byte of the manifests.
    data = _checksum([task.fingerprint for task in indexes])
    manifests = {task.shard.manifest.path: task.shard.manifest for task in indexes}
    recipe = Recipe(
        job=JOB,
        algorithm=KEY_VERSION,
        options={"key": catalog.key, "data": data},
        inputs=list(manifests.values()),
    )
    cores = run.workers or available_cores()
    large = sum(task.size for task in indexes) > _WORTH_PROCESSES
    stages: list[Stage[Any]] = [
        Stage("index", indexes, 1 if large else cores, _INDEX_MEMORY),
        Stage("batch", schedules, cores),
    ]

    def paths_are_current(stored: SpeechCatalog) -> bool:
        shards = [[source.shards for source in each.sources] for each in stored.sets]
        now = [[source.shards for source in task.sources] for task in schedules]
        return stored.folder == catalog.folder and shards == now

    summary = _SpeechCatalogTask(name="catalog", outputs=(), catalog=catalog, schedules=schedules)
    output = Output(catalog.folder)
    return Job(recipe, output, stages, summary, in_cache=True, is_current=paths_are_current)


def _is_plan(folder: str) -> bool:
    return storage.is_folder(os.path.join(folder, "index"))


def _stems(sets: list[SetConfig]) -> Iterator[tuple[str, SetConfig]]:
    """A name for each set's files. It depends neither on their order nor on how they are spelt."""
    for each in sorted(sets, key=lambda each: (SECTIONS.index(each.section), each.name)):
        named = each.name != each.section
        yield each.section + (f"-{_checksum(each.name)[:12]}" if named else ""), each


def _index_tasks(stem: str, each: SetConfig, other_plans: list[str]) -> Iterator[IndexTask]:
    for source_number, source in enumerate(each.sources):
        channel = Channel.of(each.settings, source)
        for shard_number, shard in enumerate(source.shards):
            checksum, pieces = SpeechManifest(shard.manifest).checksum_and_pieces()
            if source.type == "lhotse_shar":  # its files are read side by side
                pieces = [ManifestPiece()]
            for number, piece in enumerate(pieces):
                name = f"{stem}-{source_number}-{shard_number}-{number}"
                part = ManifestIndex(
                    name=f"index/{name}",
                    source=source_number,
                    shard=shard_number,
                    manifest_checksum=checksum,
                    checked_for=f"channel {[*channel]}" if channel else "all channels",
                )
                inputs = source.type, source.text_field, shard.identity(), shard.first_audio
                yield IndexTask(
                    name=name,
                    outputs=part.files,
                    size=(piece.end or shard.manifest.size) - piece.start,
                    fingerprint=_checksum([KEY_VERSION, checksum, piece, *inputs]),
                    part=part,
                    type=source.type,
                    text_field=source.text_field,
                    channel=channel,
                    shard=shard,
                    piece=piece,
                    other_plans=other_plans,
                )


def _checksum(value: object) -> str:
    return storage.checksum_of(msgspec.json.encode(value, order="sorted"))
