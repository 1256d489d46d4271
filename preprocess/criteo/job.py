"""A conversion's stages. Which tasks there are depends only on the inputs and the settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dprep.formats.criteo.catalog import JOB, CriteoCatalog, Day, DayFiles, vocabulary_file
from dprep.formats.criteo.columns import FIRST_ID, SPARSE
from dprep.formats.manifest import Output, Recipe
from dprep.preprocess.criteo import multi_hot, shuffle, vocabulary, write
from dprep.preprocess.criteo.budget import working_memory
from dprep.preprocess.criteo.parse import Parsed, ParseTask
from dprep.preprocess.criteo.plan import DayPart, InputDay, plan_parts, shuffled_days
from dprep.preprocess.criteo.scratch import ids_file
from dprep.preprocess.criteo.settings import Settings
from dprep.preprocess.criteo.summary import SummaryTask
from dprep.preprocess.criteo.tally import TALLY, TallyTask
from dprep.preprocess.runner import rejects
from dprep.preprocess.runner.job import Job, RunOptions, Stage
from dprep.preprocess.runner.task import Task

ALGORITHM = 2
"""Raise it with any change that alters the output or the scratch files of the same job."""

NUMBER_BYTES, HASH_BYTES = 4 * FIRST_ID, 4 * SPARSE
"""Of one row."""

# A task's files are written by one thread at a time, so it can use about this many.
_THREADS_PER_TASK = 4
# With fewer rows than this, starting another process takes longer than it saves.
_ROWS_FOR_PROCESSES = 1_000_000
_STREAMING_MEMORY = 400_000_000
# Stages that spill lose more from a small share of memory than they gain from another core.
_VOCABULARY_MEMORY = 1_000_000_000
_SHUFFLE_MEMORY = _EXPAND_MEMORY = 2_000_000_000


@dataclass(frozen=True)
class CriteoConversion:
    days: list[InputDay]
    settings: Settings
    policy: rejects.RejectPolicy
    run: RunOptions

    @cached_property
    def parts(self) -> list[DayPart]:
        return plan_parts(self.days, whole=self.direct)

    @cached_property
    def shuffled(self) -> list[int]:
        return [] if self.settings.seed is None else shuffled_days(self.days)

    @cached_property
    def direct(self) -> list[int]:
        """The days whose ids are final as they are parsed, and so skip the scratch files."""
        days = range(0 if self.contiguous else len(self.days))
        return [day for day in days if day not in self.shuffled]

    @property
    def contiguous(self) -> bool:
        return self.settings.ids == "contiguous"

    @property
    def id_bytes(self) -> int:
        """Of one row of the output."""
        return HASH_BYTES if self.contiguous else 2 * HASH_BYTES

    @property
    def estimated_rows(self) -> int:
        return sum(day.estimated_rows for day in self.days)

    @property
    def estimated_shuffled_rows(self) -> int:
        return sum(self.days[day].estimated_rows for day in self.shuffled)

    @property
    def estimated_days(self) -> list[Day]:
        return [
            Day(day.name, day.estimated_rows, day.labelled, number in self.shuffled)
            for number, day in enumerate(self.days)
        ]

    def job(self, output: Output) -> Job[CriteoCatalog]:
        inputs = [table.source.file for day in self.days for table in day.tables]
        options = self.settings.as_flags()
        recipe = Recipe(job=JOB, algorithm=ALGORITHM, options=options, inputs=inputs)
        summary = SummaryTask(name="summary", outputs=(), settings=self.settings)
        return Job(recipe, output, list(self._stages()), summary)

    def _stages(self) -> Iterator[Stage[Any]]:
        yield self._parse_stage()
        yield Stage("tally", [self._tally_task()])
        if self.contiguous:
            yield self._stage("vocabulary", self._vocabulary_tasks, 1, _VOCABULARY_MEMORY)
        if self.shuffled:
            yield Stage("permute", [self._permute_task()])
            yield self._stage("scatter", self._scatter_tasks, _THREADS_PER_TASK, _SHUFFLE_MEMORY)
        memory = _SHUFFLE_MEMORY if self.shuffled else _STREAMING_MEMORY
        yield self._stage("write", self._write_tasks, _THREADS_PER_TASK, memory)
        if self.settings.multi_hot:
            yield Stage("draw", [self._draw_task()])
            yield self._stage("multi-hot", self._expand_tasks, 1, _EXPAND_MEMORY)

    def _stage(
        self, name: str, tasks: Callable[[int], Sequence[Task[Any]]], threads: int, memory: int
    ) -> Stage[Any]:
        """`tasks` is told how much each may hold."""
        shape = Stage(name, tasks(0), self._threads(threads), memory)
        return Stage(name, tasks(working_memory(shape, self.run)), shape.threads_per_task, memory)

    def _threads(self, usable: int) -> int:
        if self.estimated_rows < _ROWS_FOR_PROCESSES:
            return self.run.cores()
        return usable

    def _parse_stage(self) -> Stage[Parsed]:
        # Decompressing a file or decoding Parquet takes one thread, and most of the time.
        sources = [table.source for day in self.days for table in day.tables]
        plain = all(source.format == "text" and not source.compression for source in sources)
        threads = self._threads(_THREADS_PER_TASK if plain else 1)
        sparse = {day: DayFiles(self.days[day].name).sparse for day in self.direct}
        tasks = [ParseTask.of(part, self.policy, sparse.get(part.day)) for part in self.parts]
        return Stage(
            "parse",
            tasks,
            threads,
            _STREAMING_MEMORY,
            self.policy.watch(lambda parsed: parsed.rejected),
        )

    def _tally_task(self) -> TallyTask:
        sources = [table.source for day in self.days for table in day.tables]
        return TallyTask(
            name=TALLY,
            outputs=(rejects.FILE_NAME,),
            days=self.estimated_days,
            parts={part.name: part.day for part in self.parts},
            inputs=[(source.file.path, source.numbering) for source in sources],
        )

    def _vocabulary_tasks(self, memory: int) -> list[vocabulary.VocabularyTask]:
        return [
            vocabulary.VocabularyTask(
                name=vocabulary.task_name(column),
                outputs=(vocabulary_file(column), ids_file(column)),
                size=4 * self.estimated_rows,
                column=column,
                min_count=self.settings.min_count,
                saved=self.settings.saved,
                memory=memory,
            )
            for column in range(SPARSE)
        ]

    def _permute_task(self) -> shuffle.PermuteTask:
        assert self.settings.seed is not None
        return shuffle.PermuteTask(
            name="permute",
            outputs=(shuffle.DESTINATIONS,),
            size=4 * self.estimated_shuffled_rows,
            seed=self.settings.seed,
        )

    def _scatter_tasks(self, memory: int) -> list[shuffle.ScatterTask]:
        return [
            shuffle.ScatterTask(
                name=shuffle.scatter_name(part.name),
                outputs=(),
                size=shuffle.RECORD_BYTES * part.estimated_rows,
                part=number,
                contiguous=self.contiguous,
                memory=memory,
            )
            for number, part in enumerate(self.parts)
            if part.day in self.shuffled
        ]

    def _write_tasks(self, memory: int) -> list[write.WriteTask]:
        tasks = []
        for number, day in enumerate(self.days):
            files, with_ids = DayFiles(day.name), number not in self.direct
            tasks.append(
                write.WriteTask(
                    name=write.task_name(number),
                    outputs=(files.dense, files.labels, *[files.sparse] * with_ids),
                    size=(NUMBER_BYTES + self.id_bytes * with_ids) * day.estimated_rows,
                    day=number,
                    settings=self.settings,
                    memory=memory,
                )
            )
        return tasks

    def _draw_task(self) -> multi_hot.DrawTask:
        sizes, wanted = self.settings.table_sizes, self.settings.multi_hot
        assert sizes
        assert wanted
        return multi_hot.DrawTask(
            name=multi_hot.DRAW,
            outputs=tuple(map(multi_hot.table_file, range(SPARSE))),
            size=4 * sum(size * width for size, width in zip(sizes, wanted.sizes, strict=True)),
            table_sizes=sizes,
            multi_hot=wanted,
            contiguous=self.contiguous,
        )

    def _expand_tasks(self, memory: int) -> list[multi_hot.ExpandTask]:
        draw = self._draw_task()
        return [
            multi_hot.ExpandTask(
                name=f"multi-hot-{number}",
                outputs=(DayFiles(day.name).multi_hot,),
                size=4 * sum(draw.multi_hot.sizes) * day.estimated_rows,
                day=DayFiles(day.name),
                table_sizes=draw.table_sizes,
                widths=draw.multi_hot.sizes,
                memory=memory,
            )
            for number, day in enumerate(self.days)
        ]
