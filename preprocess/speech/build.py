"""`dprep speech build`."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import msgspec
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.config.cache import key_of
from dprep.formats.errors import DamagedError, NotBuiltError
from dprep.formats.manifest import Output, Recipe
from dprep.formats.speech.audio import Channel
from dprep.formats.speech.built import StoredPlan, find_plan
from dprep.formats.speech.catalog import (
    JOB,
    KEY_VERSION,
    SECTIONS,
    TRAIN,
    BatchSchedule,
    Continuation,
    ManifestIndex,
    PlannedSet,
    SpeechCatalog,
    given_file,
    schedule_files,
)
from dprep.formats.speech.config import ConfigLike, SpeechConfig, load_config
from dprep.formats.speech.manifests import BadEntry, ManifestPiece, SpeechManifest
from dprep.formats.speech.sections import SetConfig
from dprep.preprocess.runner import rejects
from dprep.preprocess.runner.choices import OnError, RunFlags, check_choices
from dprep.preprocess.runner.job import Job, RunOptions, Stage
from dprep.preprocess.runner.parts import Remaining
from dprep.preprocess.runner.rejects import RejectPolicy
from dprep.preprocess.runner.run import run_part
from dprep.preprocess.runner.task import Task, TaskContext
from dprep.preprocess.speech.continued import EarlierSteps
from dprep.preprocess.speech.counting import CountTask, counters
from dprep.preprocess.speech.index import IndexTask, checked_records, checker_for
from dprep.preprocess.speech.report import SpeechReport, describe
from dprep.preprocess.speech.schedule import BatchingTask
from dprep.preprocess.speech.sharing import SeedTask

_INDEX_MEMORY, _NEMO_MEMORY = 256 * MIB, 1024 * MIB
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
        for each in sets:
            scheduled = sum(use.dropped.get("rejected", 0) for use in each.schedule.sources)
            if scheduled != sum(part.rejected for part in each.parts):
                raise DamagedError(
                    f"{each.name} has other rejects than when its batches were planned",
                    "Run it again with --overwrite.",
                )
            for part in (part for part in each.parts if part.rejected):
                file = context.files.get(rejects.FILE_NAME) or context.create(rejects.FILE_NAME)
                for block in storage.read_blocks(context.output.path(part.rejects_file), MIB):
                    file.write(block)
        return replace(self.catalog, sets=sets)


def build_speech(
    config: ConfigLike,
    world_size: int,
    overrides: Iterable[str] | None = None,
    *,
    on_error: OnError = "fail",
    max_errors: int | None = None,
    dry_run: bool = False,
    **flags: Unpack[RunFlags],
) -> SpeechReport:
    """Write the batch plan of a NeMo data config under `cache_dir/<md5>/`, unless it is there.

    `overrides` are spelt as Hydra's, such as `data.train_ds.batch_size=16`.
    """
    check_choices(build_speech, {"on_error": on_error})
    run, policy = RunOptions.of(flags), RejectPolicy(on_error, max_errors)
    loaded = load_config(config, [overrides] if isinstance(overrides, str) else overrides or ())
    report = _build(loaded, world_size, run, policy, dry_run)
    return replace(report, warnings=[*loaded.warnings, *_overrun(loaded, report), *report.warnings])


def _build(
    config: SpeechConfig, world_size: int, run: RunOptions, policy: RejectPolicy, dry_run: bool
) -> SpeechReport:
    canonical = config.canonical(world_size)
    folder = os.path.join(config.cache_dir, key := key_of(canonical))
    catalog = SpeechCatalog(
        key=key, config=canonical, folder=folder, world_size=world_size, sets=[]
    )
    earlier = None
    if named := config.earlier:
        if before := StoredPlan.read(named.folder):
            earlier = EarlierSteps.of(before, named.after_step, canonical)
            catalog = replace(catalog, continues=Continuation(named.key, before.catalog.order()))
        elif StoredPlan.read(folder) and not run.overwrite:
            return describe(find_plan(config, world_size).catalog, folder)
        else:
            raise NotBuiltError(
                f"continue: there is no built speech plan in {named.folder}",
                "Give the folder that was trained on, or build that plan again.",
            )
    plan = StoredPlan.read(folder) if dry_run else None
    if run.overwrite or (dry_run and not plan):
        for each in config.sets:
            _check_first_records(each, policy)
    if dry_run:
        return describe(plan.catalog if plan else catalog, folder)
    with counters:
        outcome = run_part(_job(config, catalog, run, policy, earlier), run)
    if isinstance(outcome, Remaining):
        return replace(describe(catalog, folder), remaining=outcome)
    return replace(describe(outcome.contents, folder), built=outcome.tasks_run > 0)


def _overrun(config: SpeechConfig, report: SpeechReport) -> Iterator[str]:
    """NeMo shuffles afresh for as long as the trainer runs, where a plan would start again."""
    trainer, schedule = config.trainer, report.sets.get(TRAIN)
    if (
        not trainer
        or not schedule
        or (batches := trainer.batches(schedule.steps)) <= schedule.steps
    ):
        return
    overrides = f"{config.steps_override}{trainer.batches(epoch := schedule.epoch_ends[0])}"
    if trainer.max_epochs and isinstance(trainer.limit, float):
        overrides += f" {trainer.limit_override}{trainer.epoch(epoch)}"
    yield (
        f"the trainer's max_steps or max_epochs runs for {batches:,} steps, and the plan has "
        f"{schedule.steps:,}, so its batches would repeat in the same order. "
        f"For fresh orders as in NeMo, pass {overrides}"
    )


def _check_first_records(each: SetConfig, policy: RejectPolicy) -> None:
    """Under `--on-error skip`, only a set with nothing good in it fails."""
    first_bad, good = None, 0
    for source in each.sources:
        channel = Channel.of(each.settings, source)
        answer_key = source.text_field if source.conversation else None
        for shard in source.shards[:_FIRST_SHARDS]:
            checker = checker_for(source.type, shard, source.text_field, channel)
            records = checked_records(SpeechManifest(shard.manifest), checker, None, answer_key)
            enough = good + _FIRST_RECORDS
            while good < enough and (found := next(records, False)) is not False:
                if not isinstance(found, BadEntry):
                    good += 1
                elif policy.on_error == "fail":
                    raise found.error()
                else:
                    first_bad = first_bad or found
    if first_bad and not good:
        raise first_bad.error()


def _job(
    config: SpeechConfig,
    catalog: SpeechCatalog,
    run: RunOptions,
    policy: RejectPolicy,
    earlier: EarlierSteps | None,
) -> Job[SpeechCatalog]:
    cached = [] if run.overwrite else storage.list_folder(config.cache_dir)
    other_plans = [os.path.join(config.cache_dir, name) for name in cached if name != catalog.key]
    other_plans = [folder for folder in other_plans if _is_plan(folder)]
    indexes: list[IndexTask] = []
    counts: list[CountTask] = []
    seeds: list[SeedTask] = []
    schedules = []
    lineage = [catalog.continues] if catalog.continues else []
    for stem, each in _stems(config.sets):
        training = each.name == TRAIN
        continued = earlier if training else None
        own = list(_index_tasks(stem, each, other_plans, policy, continued))
        counts += (_count_task(task, each) for task in own if each.tokenizers)
        seed_task = None
        if each.settings.draws_seed and not continued:
            seed_task = name, fingerprint = f"{stem}-seed", _checksum(each.canonical())
            seeds += [SeedTask(other_plans, name=name, outputs=(), fingerprint=fingerprint)]
        schedule = BatchingTask(
            name=stem,
            outputs=(*schedule_files(stem), *[given_file(stem)] * bool(continued)),
            size=sum(task.size for task in own),
            fingerprint=_checksum([catalog.key, [task.fingerprint for task in own], *lineage]),
            set_name=each.name,
            settings=each.settings,
            sources=each.sources,
            indexes=[(task.name, task.fingerprint) for task in own],
            world_size=catalog.world_size,
            epochs=config.epochs if training else 1,
            steps=config.steps if training else None,
            seed_task=seed_task,
            earlier=continued,
        )
        indexes += own
        schedules.append(schedule)
    # Unlike the key, this covers every byte of the manifests.
    data = _checksum([*(task.fingerprint for task in indexes), *lineage])
    manifests = {task.shard.manifest.path: task.shard.manifest for task in indexes}
    recipe = Recipe(
        job=JOB,
        algorithm=KEY_VERSION,
        options={"key": catalog.key, "data": data},
        inputs=list(manifests.values()),
    )
    large = sum(task.size for task in indexes) > _WORTH_PROCESSES
    threads = 1 if large else run.cores()
    prompted = any(task.settings.prompt_format for task in counts)
    stages: list[Stage[Any]] = [
        Stage("index", indexes, threads, _INDEX_MEMORY, policy.watch(lambda part: part.rejected)),
        Stage("count", counts, threads, _NEMO_MEMORY if prompted else _INDEX_MEMORY),
        Stage("seed", seeds, run.cores()),
        Stage("batch", schedules, run.cores()),
    ]

    def paths_are_current(stored: SpeechCatalog) -> bool:
        shards = [[source.shards for source in each.sources] for each in stored.sets]
        now = [[source.shards for source in task.sources] for task in schedules]
        return stored.folder == catalog.folder and shards == now

    summary = _SpeechCatalogTask(
        name="catalog", outputs=(rejects.FILE_NAME,), catalog=catalog, schedules=schedules
    )
    output, stages = Output(catalog.folder), [stage for stage in stages if stage.tasks]
    return Job(recipe, output, stages, summary, in_cache=True, is_current=paths_are_current)


def _is_plan(folder: str) -> bool:
    return storage.is_folder(os.path.join(folder, "index"))


def _stems(sets: list[SetConfig]) -> Iterator[tuple[str, SetConfig]]:
    """A name for each set's files. It depends neither on their order nor on how they are spelt."""
    for each in sorted(sets, key=lambda each: (SECTIONS.index(each.section), each.name)):
        named = each.name != each.section
        yield each.section + (f"-{_checksum(each.name)[:12]}" if named else ""), each


def _index_tasks(
    stem: str,
    each: SetConfig,
    other_plans: list[str],
    policy: RejectPolicy,
    earlier: EarlierSteps | None,
) -> Iterator[IndexTask]:
    continued = earlier.output.folder if earlier else None
    for source_number, source in enumerate(each.sources):
        channel = Channel.of(each.settings, source)
        checked_for = f"channel {[*channel]}" if channel else "all channels"
        checked_for += ", answers" * bool(source.conversation)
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
                    checked_for=checked_for,
                )
                inputs = source.type, source.text_field, shard.identity(), shard.first_audio
                yield IndexTask(
                    name=name,
                    outputs=(*part.files, part.rejects_file),
                    size=(piece.end or shard.manifest.size) - piece.start,
                    fingerprint=_checksum([KEY_VERSION, checksum, piece, *inputs]),
                    part=part,
                    type=source.type,
                    text_field=source.text_field,
                    channel=channel,
                    shard=shard,
                    piece=piece,
                    other_plans=[continued, *other_plans] if continued else other_plans,
                    needs_answer=bool(source.conversation),
                    policy=policy,
                    continued=continued,
                )


def _count_task(index: IndexTask, each: SetConfig) -> CountTask:
    source, settings = each.sources[index.part.source], each.settings
    identities = {language: tokenizer.identity for language, tokenizer in each.tokenizers.items()}
    prompt = settings.prompt_format and [settings.prompt_format, source.tags, source.conversation]
    return CountTask(
        name=f"{index.name}-tokens",
        outputs=(index.part.tokens_file,),
        size=index.size,
        fingerprint=_checksum([index.fingerprint, identities, source.lang_field, prompt]),
        other_plans=index.other_plans,
        index=(index.name, index.fingerprint),
        source=replace(source, shards=[index.shard]),
        settings=settings,
        tokenizers={language: tokenizer.name for language, tokenizer in each.tokenizers.items()},
    )


def _checksum(value: object) -> str:
    return storage.checksum_of(msgspec.json.encode(value, order="sorted"))
