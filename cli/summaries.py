"""The titles and rows that several commands' summaries have."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from dprep.cli.drawing import Fact, table
from dprep.formats.base.units import UNLIMITED, count_of, format_size

if TYPE_CHECKING:
    from dprep.formats.findings import Verdict
    from dprep.preprocess.runner.report import JobPreview, JobReport
    from dprep.preprocess.runner.run import StagePreview

_PARTS_SHOWN = 20


def describe_job(report: "JobReport", rows: Iterable[Fact]) -> str:
    verb = "Wrote" if report.built else "Already finished:" if report.complete else "Would write"
    return f"{verb} {report.path}\n{table(rows)}"


def cache_title(path: str, *, built: bool, kept: bool) -> str:
    return f"{'Built' if built else 'Cached:' if kept else 'Would build'} {path}"


def share_of(part: int | None, whole: int) -> str | None:
    return None if part is None else f"{part:,} ({part / max(1, whole):.0%})"


def input_row(files: int, size: int) -> Fact:
    return "input", f"{count_of(files, 'file')}, {format_size(size)}"


def output_row(shards: int, size: int) -> Fact:
    return "output", f"{count_of(shards, 'shard')}, {format_size(size)}"


def trainer_row(tokenizer_name_or_path: str | None) -> Fact:
    """For a format whose trainer must be given the very name that the shards record."""
    name = tokenizer_name_or_path
    return "to train", name and f"set tokenizer_name_or_path: {name}"


def verified_row(verdict: "Verdict | None") -> Fact:
    return "verified", ", ".join(verdict.checked) if verdict else None


def disk_row(needed: int, free: int) -> Fact:
    room = " in the bucket" if free == UNLIMITED else f", {format_size(free)} free"
    return "disk", f"about {format_size(needed)} needed{room}"


def stage_rows(stages: Iterable["StagePreview"]) -> list[Fact]:
    return [
        (
            stage.name,
            f"{count_of(stage.tasks, 'task')}, {stage.done:,} done; "
            f"{stage.processes} at a time on {count_of(stage.threads, 'core')}",
        )
        for stage in stages
    ]


def plan_rows(plan: "JobPreview", shards: int) -> list[Fact]:
    disk = disk_row(plan.disk_needed, plan.disk_free)
    return [("output", count_of(shards, "shard")), *stage_rows(plan.stages), disk]


def describe_remaining(report: "JobReport") -> str:
    """What a command says when its `--part` is done and the job is not."""
    path, left = report.path, report.remaining
    assert left
    owners = ", ".join(map(str, left.parts[:_PARTS_SHOWN]))
    if (more := len(left.parts) - _PARTS_SHOWN) > 0:
        owners += f" and {more:,} more"
    rounds = f"run all the parts up to {left.rounds} more times, one round after another"
    rows = [
        ("remaining", count_of(left.tasks, f"{left.stage} task")),
        ("for parts" if len(left.parts) > 1 else "for part", owners),
        ("rounds", rounds if left.rounds > 1 else None),
    ]
    ran = count_of(left.tasks_run, "task")
    return f"Part {left.part} ran {ran}, and {path} is not complete yet\n{table(rows)}"
