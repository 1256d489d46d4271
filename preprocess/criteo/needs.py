"""The disk and memory that a conversion takes, checked before it starts."""

from collections.abc import Iterator
from typing import Any

from dprep.formats import storage
from dprep.formats.base.units import format_size
from dprep.formats.criteo.catalog import CriteoCatalog
from dprep.formats.criteo.columns import SPARSE
from dprep.formats.errors import DprepError, StorageError
from dprep.preprocess.criteo import shuffle
from dprep.preprocess.criteo.job import HASH_BYTES, NUMBER_BYTES, CriteoConversion
from dprep.preprocess.runner.job import Job, RunOptions, Stage
from dprep.preprocess.runner.machine import machine_memory
from dprep.preprocess.runner.parts import rounds_needed
from dprep.preprocess.runner.report import JobPreview
from dprep.preprocess.runner.run import preview_job

# Vocabularies, and what the running tasks spill.
_SPARE_BYTES_PER_ROW = 16


class CriteoPreview(JobPreview, frozen=True, kw_only=True):
    rounds: int
    """How many times, at most, every `--part` has to run."""
    estimated_rows: int
    output_bytes: int
    permutation_bytes: int
    """The memory that the permute stage takes on top of `--memory`."""

    def shortfalls(self, run: RunOptions) -> Iterator[DprepError]:
        """An error for each reason that the job would fail part-way."""
        cure = "If the estimate is wrong, pass --ignore-space."
        if self.disk_needed > self.disk_free:
            yield StorageError(
                f"the job needs about {format_size(self.disk_needed)} more disk space, with its "
                f"scratch files, and {format_size(self.disk_free)} is free",
                f"Free some space, or choose another output. {cure}",
            )
        # A Ray cluster may have a larger machine than this one.
        if self.permutation_bytes > (memory := machine_memory()) and not run.ray_address:
            yield DprepError(
                f"the permutation needs about {format_size(self.permutation_bytes)} of memory, "
                f"at 4 bytes a row, and this machine has {format_size(memory)}",
                f"Use a larger machine, or leave out --shuffle. {cure}",
            )
        # Terabyte is within 3% of the limit, which is closer than an estimate can tell.
        if self.permutation_bytes // 4 > shuffle.MAX_ROWS * 5 // 4:
            yield shuffle.too_many_rows(self.permutation_bytes // 4)


def estimate(work: CriteoConversion, job: Job[CriteoCatalog]) -> CriteoPreview:
    stages = preview_job(job, work.run)
    sizes = {stage.name: _bytes_written(work, stage) for stage in job.stages}
    peak = sum(sizes.values()) + _SPARE_BYTES_PER_ROW * work.estimated_rows
    if work.settings.multi_hot:
        widest = SPARSE + max(work.settings.multi_hot.sizes)
        peak += 4 * widest * max(day.rows for day in work.days) * stages[-1].processes
    if work.settings.format == "dlrm":  # the integers wait while an archive's ids are written
        peak += NUMBER_BYTES * work.estimated_rows
    present = sum(file.size for file in storage.stats(map(job.output.path, job.outputs)).values())
    # The scatter stage's files have no declared names.
    present += sum(sizes[s.name] * s.done // s.tasks for s in stages if s.name == "scatter")
    pending = {stage.name for stage in stages if stage.done < stage.tasks}
    arrays = (NUMBER_BYTES + work.id_bytes) * work.estimated_rows
    return CriteoPreview(
        stages=stages,
        rounds=rounds_needed([stage.tasks for stage in stages if stage.name in pending]),
        estimated_rows=work.estimated_rows,
        output_bytes=(sizes["write"] if work.settings.for_dlrm else arrays)
        + sizes.get("multi-hot", 0),
        disk_needed=max(0, peak - present) if pending else 0,
        disk_free=storage.free_bytes(job.output.folder),
        permutation_bytes=sizes["permute"] if "permute" in pending else 0,
    )


def _bytes_written(work: CriteoConversion, stage: Stage[Any]) -> int:
    settings = work.settings
    sizes, wanted = settings.table_sizes, settings.multi_hot
    if stage.name == "survey":
        return 0
    if stage.name == "parse":
        direct = sum(work.days[day].rows for day in work.direct_days)
        return (NUMBER_BYTES + HASH_BYTES) * work.estimated_rows + HASH_BYTES * direct
    if stage.name == "draw" and settings.contiguous and not settings.saved and sizes and wanted:
        rows = (min(size, work.estimated_rows) for size in sizes)
        return 4 * sum(count * width for count, width in zip(rows, wanted.sizes, strict=True))
    return sum(task.size for task in stage.tasks)
