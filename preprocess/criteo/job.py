"""A conversion's stages. Which tasks there are depends only on the inputs and the settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from dprep.formats.corpus.source import CorpusFile
from dprep.formats.criteo.catalog import (
    FIRST_KEPT_ID,
    JOB,
    CriteoCatalog,
    Day,
    DayFiles,
    vocabulary_file,
)
from dprep.formats.criteo.columns import FIRST_ID, SPARSE
from dprep.formats.criteo.dlrm import DlrmNames
from dprep.formats.manifest import Output, Recipe
from dprep.preprocess.criteo import multi_hot, shuffle, survey, vocabulary, write
from dprep.preprocess.criteo.days import cut_days
from dprep.preprocess.criteo.dlrm_files import dlrm_tasks
from dprep.preprocess.criteo.parse import ParseCounts, ParseTask, parse_outputs
from dprep.preprocess.criteo.plan import DayPart, InputDay, plan_parts
from dprep.preprocess.criteo.scratch import ids_file
from dprep.preprocess.criteo.settings import CriteoSettings
from dprep.preprocess.criteo.tally import TALLY, Tally, TallyTask
from dprep.preprocess.runner import rejects
from dprep.preprocess.runner.job import PROCESS_BYTES, Job, RunOptions, Stage
from dprep.preprocess.runner.local import share_cores
from dprep.preprocess.runner.task import Task, TaskContext

ALGORITHM = 2
"""Raise it with any change that alters the output or the scratch files of the same job."""

NUMBER_BYTES, HASH_BYTES = 4 * FIRST_ID, 4 * SPARSE
"""The size of one row's label and integers, and of its 32-bit ids."""

MIN_ROWS_FOR_PROCESSES = 1_000_000
"""With fewer rows than this, starting another process takes longer than it saves."""

STREAMING_MEMORY, VOCABULARY_MEMORY, SHUFFLE_MEMORY = 400_000_000, 1_000_000_000, 2_000_000_000
"""The least memory for which another process is started. Multi-hot tasks need the shuffle's.

Stages that spill lose more from a small share of memory than they gain from another core.
"""

# A task's files are written by one thread at a time, so it can use about this many.
_THREADS_PER_TASK = 4


@dataclass(frozen=True)
class CriteoConversion:
    inputs: list[InputDay]
    settings: CriteoSettings
    policy: rejects.RejectPolicy
    run: RunOptions

    @cached_property
    def parts(self) -> list[DayPart]:
        # Their receipts say other things after a survey, so they have other names.
        return plan_parts(self.inputs, self.direct_days, "day" if self.surveyed else "part")

    @cached_property
    def sources(self) -> list[CorpusFile]:
        return [table.source for day in self.inputs for table in day.tables]

    @cached_property
    def days(self) -> list[Day]:
        """The output's, with estimated rows."""
        return cut_days([day.estimate for day in self.inputs], self.settings)

    @cached_property
    def shuffled_rows(self) -> int | None:
        """An estimate, or None if no day is shuffled."""
        rows = [day.rows for day in self.days if day.shuffled]
        return sum(rows) if rows else None

    @cached_property
    def direct_days(self) -> list[int]:
        """The days whose ids are final once parsed, and so go straight to the output."""
        if self.settings.contiguous or self.settings.split or self.settings.sub_sample:
            return []
        return [number for number, day in enumerate(self.days) if not day.shuffled]

    @cached_property
    def plain(self) -> bool:
        """Decompressing a file or decoding Parquet takes one thread, and most of the time."""
        return all(source.format == "text" and not source.compression for source in self.sources)

    @property
    def surveyed(self) -> bool:
        """Whether parsing writes the whole output, for which the input is read twice."""
        return self.plain and len(self.direct_days) == len(self.days)

    @property
    def id_bytes(self) -> int:
        """The size of one row's ids in the output."""
        return HASH_BYTES if self.settings.contiguous else 2 * HASH_BYTES

    @property
    def estimated_rows(self) -> int:
        return sum(day.rows for day in self.days)

    def job(self, output: Output) -> Job[CriteoCatalog]:
        inputs = [source.file for source in self.sources]
        options, hints = self.settings.as_flags(), {}
        # The first release shuffled all labelled days but the last, whatever their names.
        labelled = [day.name for day in self.days if day.labelled]
        shuffled = [day.name for day in self.days if day.shuffled]
        if self.settings.shuffle and shuffled != (labelled[:-1] or labelled):
            options["shuffle"], hints["shuffle"] = shuffled, " (the days that it mixes)"
        recipe = Recipe(job=JOB, algorithm=ALGORITHM, options=options, inputs=inputs)
        stages = list(self._stages())
        written = [t.name for s in stages for t in s.tasks if isinstance(t, write.WriteTask)]
        summary = SummaryTask(self.settings, written, name="summary", outputs=())
        return Job(recipe, output, stages, summary, hints=hints)

    def _stages(self) -> Iterator[Stage[Any]]:
        if self.surveyed:
            yield self._survey_stage()
        yield self._parse_stage()
        yield Stage("tally", [self._tally_task()])
        fit = []
        if self.settings.contiguous:
            fit.append(self._vocabulary_stage())
        if self.shuffled_rows is None:
            yield from fit
        else:
            permute = Stage("permute", [self._permute_task(self.shuffled_rows)])
            # The permutation decides which rows of a split are train's.
            yield from [permute, *fit] if self.settings.split else [*fit, permute]
            yield self._stage("scatter", self._scatter_tasks, _THREADS_PER_TASK, SHUFFLE_MEMORY)
        memory = STREAMING_MEMORY if self.shuffled_rows is None else SHUFFLE_MEMORY
        if not self.surveyed:
            yield self._stage("write", self._write_tasks, _THREADS_PER_TASK, memory)
        yield from self._multi_hot_stages()

    def _stage(
        self,
        name: str,
        tasks: Callable[[int], Sequence[Task[Any]]],
        threads: int,
        memory: int,
        at_once: int = 1,
    ) -> Stage[Any]:
        """`tasks` is given each task's share of `--memory`, which depends on how many there are."""
        draft = Stage(name, tasks(0), self._threads(threads), memory, tasks_at_once=at_once)
        return replace(draft, tasks=tasks(self._task_memory(draft)))

    def _task_memory(self, stage: Stage[Any]) -> int:
        """At least a quarter of `--memory` is shared out, even if the processes need it all."""
        memory, workers = self.run.memory_allowed(), 1
        if self.run.engine != "ray":  # under Ray, `--memory` is each task's
            workers = len(share_cores(stage, len(stage.tasks), self.run))
        processes = workers + (workers > 1)
        return max(memory - processes * PROCESS_BYTES, memory // 4) // (
            workers * stage.tasks_at_once
        )

    def _threads(self, usable: int) -> int:
        return self.run.cores() if self.estimated_rows < MIN_ROWS_FOR_PROCESSES else usable

    def _survey_stage(self) -> Stage[survey.Survey]:
        tasks = [
            survey.SurveyTask(part, name=survey.task_name(part.name), outputs=(), size=part.size)
            for part in self.parts
        ]
        threads = self._threads(_THREADS_PER_TASK)
        return Stage("survey", tasks, threads, STREAMING_MEMORY, only_checks=True)

    def _parse_stage(self) -> Stage[ParseCounts]:
        threads = self._threads(_THREADS_PER_TASK if self.plain else 1)
        direct = {day: DayFiles(self.days[day].name) for day in self.direct_days}
        surveyed = [part.name for part in self.parts if self.surveyed]
        tasks = [
            ParseTask(
                name=part.name,
                outputs=parse_outputs(part.name, direct.get(part.day), surveyed=self.surveyed),
                size=part.size,
                part=part,
                policy=self.policy,
                settings=self.settings,
                direct=direct.get(part.day),
                surveyed=surveyed,
            )
            for part in self.parts
        ]
        watch: Callable[[ParseCounts], None] = self.policy.watch(lambda parsed: parsed.rejected)
        return Stage("parse", tasks, threads, STREAMING_MEMORY, watch)

    def _tally_task(self) -> TallyTask:
        return TallyTask(
            name=TALLY,
            outputs=(rejects.FILE_NAME,),
            size=(NUMBER_BYTES + HASH_BYTES) * self.estimated_rows * bool(self.settings.sub_sample),
            settings=self.settings,
            days=[day.estimate for day in self.inputs],
            parts={part.name: part.day for part in self.parts},
            inputs=[(source.file.path, source.numbering) for source in self.sources],
        )

    def _vocabulary_stage(self) -> Stage[Any]:
        """A column takes one thread. On a few cores, one process runs several columns at once."""
        cores, at_once = self.run.cores(), 1
        worthwhile = self.estimated_rows >= MIN_ROWS_FOR_PROCESSES and self.run.engine != "ray"
        if worthwhile and cores <= _THREADS_PER_TASK:
            at_once = max(1, min(cores, self.run.memory_allowed() // VOCABULARY_MEMORY))
        threads = cores if at_once > 1 else 1
        return self._stage(
            "vocabulary", self._vocabulary_tasks, threads, VOCABULARY_MEMORY, at_once
        )

    def _vocabulary_tasks(self, memory: int) -> list[vocabulary.VocabularyTask]:
        return [
            vocabulary.VocabularyTask(
                name=vocabulary.task_name(column),
                outputs=(vocabulary_file(column), ids_file(column)),
                size=4 * self.estimated_rows,
                column=column,
                settings=self.settings,
                memory=memory,
            )
            for column in range(SPARSE)
        ]

    def _permute_task(self, rows: int) -> shuffle.PermuteTask:
        seed, for_dlrm = self.settings.seed, self.settings.for_dlrm
        outputs = (shuffle.DESTINATIONS,)
        return shuffle.PermuteTask(seed, for_dlrm, name="permute", outputs=outputs, size=4 * rows)

    def _scatter_tasks(self, memory: int) -> list[shuffle.ScatterTask]:
        return [
            shuffle.ScatterTask(
                name=shuffle.scatter_name(part.name),
                outputs=(),
                size=shuffle.RECORD_BYTES * part.estimated_rows,
                part=number,
                contiguous=self.settings.contiguous,
                memory=memory,
            )
            for number, part in enumerate(self.parts)
            if self.inputs[part.day].labelled and self.days[part.day].shuffled
        ]

    def _write_tasks(self, memory: int) -> list[Task[int]]:
        if self.settings.for_dlrm:
            names = DlrmNames(kaggle=len(self.inputs) == 1 and self.settings.format == "dlrm")
            return list(dlrm_tasks(self.days, self.settings, names, memory))
        tasks: list[Task[int]] = []
        for number, day in enumerate(self.days):
            files, with_ids = DayFiles(day.name), number not in self.direct_days
            tasks.append(
                write.WriteTask(
                    name=write.task_name(number),
                    outputs=(files.dense, files.labels, *[files.sparse] * with_ids),
                    size=(NUMBER_BYTES + self.id_bytes * with_ids) * day.rows,
                    day=number,
                    settings=self.settings,
                    memory=memory,
                )
            )
        return tasks

    def _multi_hot_stages(self) -> Iterator[Stage[Any]]:
        sizes, wanted = self.settings.table_sizes, self.settings.multi_hot
        if not (sizes and wanted):
            return
        draw = multi_hot.DrawTask(
            name=multi_hot.DRAW,
            outputs=tuple(map(multi_hot.table_file, range(SPARSE))),
            size=4 * sum(size * width for size, width in zip(sizes, wanted.sizes, strict=True)),
            table_sizes=sizes,
            multi_hot=wanted,
            contiguous=self.settings.contiguous,
        )
        yield Stage("draw", [draw])
        yield self._stage("multi-hot", partial(self._expand_tasks, draw), 1, SHUFFLE_MEMORY)

    def _expand_tasks(self, draw: multi_hot.DrawTask, memory: int) -> list[multi_hot.ExpandTask]:
        return [
            multi_hot.ExpandTask(
                name=f"multi-hot-{number}",
                outputs=(DayFiles(day.name).multi_hot,),
                size=4 * sum(draw.multi_hot.sizes) * day.rows,
                day=DayFiles(day.name),
                table_sizes=draw.table_sizes,
                widths=draw.multi_hot.sizes,
                memory=memory,
            )
            for number, day in enumerate(self.days)
        ]


class SummaryTask(Task[CriteoCatalog], frozen=True):
    settings: CriteoSettings
    write_tasks: list[str]

    def run(self, context: TaskContext) -> CriteoCatalog:
        settings, tally = self.settings, context.result(TALLY, Tally)
        vocabularies = vocabulary.vocabulary_counts(context) if settings.contiguous else []
        sizes = [each.size for each in vocabularies]
        needed = [size - FIRST_KEPT_ID * settings.for_dlrm for size in sizes]
        if not settings.contiguous and settings.max_ind_range:
            needed = [settings.max_ind_range] * SPARSE
        earlier = settings.saved.vocabularies if settings.saved else []
        return CriteoCatalog(
            days=tally.days,
            ids=settings.ids,
            dense=settings.dense,
            dense_minimum=settings.dense_minimum(tally.minimum),
            vocabulary_sizes=sizes or None,
            table_sizes=settings.table_sizes or needed or None,
            multi_hot=settings.multi_hot,
            rejected=tally.rejected,
            rejects_file=rejects.FILE_NAME if tally.rejected else None,
            cut_short=tally.cut_short,
            padded=tally.padded,
            clamped=tally.clamped + sum(context.result(name, int) for name in self.write_tasks),
            unseen=sum(each.unseen for each in vocabularies),
            format=settings.format,
            split=bool(settings.split),
            max_ind_range=settings.max_ind_range,
            dropped=tally.draws and tally.draws - sum(day.rows for day in tally.days),
            days_before=settings.first_day,
            extends=earlier if settings.extended else earlier[:-1],
        )
