"""Flags that mean the same in every command, and how a command passes its flags to its job."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from dprep.cli.output import Printer
from dprep.cli.parsing import INPUT, OUTPUT, PRINTING, RUNNING, count, flag
from dprep.cli.summaries import describe_remaining
from dprep.preprocess.runner.choices import Dtype, EngineName, OnError

MaxRecordSize = Annotated[str, flag(INPUT, "Refuse larger records.", takes="SIZE")]
OnErrorFlag = Annotated[
    OnError, flag(INPUT, "Stop at a bad record, or save it with the rejects and go on.")
]
MaxErrors = Annotated[
    int | None, count(INPUT, "With --on-error skip, stop past this many.", least=0)
]

Output = Annotated[str, flag(OUTPUT, "Where the files go.", "--output", "-o", takes="DIR")]
DtypeFlag = Annotated[
    Dtype | None, flag(OUTPUT, "The type of the ids.", default="the narrowest that fits")
]
ShardSize = Annotated[str, flag(OUTPUT, "Input for each shard.", takes="SIZE")]
Seed = Annotated[int | None, count(OUTPUT, "The shuffle's seed.", least=0, default="0")]

Workers = Annotated[int | None, count(RUNNING, "Cores to use.", least=1, default="all")]
Memory = Annotated[
    str | None, flag(RUNNING, "Run no more tasks at once than fit in this.", takes="SIZE")
]
SpillMemory = Annotated[str, flag(RUNNING, "Spill to disk to stay in this.", takes="SIZE")]
Overwrite = Annotated[
    bool, flag(RUNNING, "Replace an earlier output. Removes only dprep's files.", "--overwrite")
]
Rebuild = Annotated[bool, flag(RUNNING, "Build it again, even if it is cached.", "--overwrite")]
IgnoreMtime = Annotated[
    bool, flag(RUNNING, "Resume although the inputs were copied or touched.", "--ignore-mtime")
]
DryRun = Annotated[bool, flag(RUNNING, "Show what it would do, and change nothing.", "--dry-run")]
Part = Annotated[
    str | None,
    flag(RUNNING, "Run one share of the tasks. auto follows a Slurm array.", takes="I/N|auto"),
]
Engine = Annotated[EngineName, flag(RUNNING, "Run the tasks on this machine, or on Ray.")]
RayAddress = Annotated[
    str | None,
    flag(RUNNING, "The Ray cluster to join.", takes="HOST:PORT|auto", default="start one"),
]

Json = Annotated[bool, flag(PRINTING, "Print the result as one JSON object.", "--json")]
Quiet = Annotated[bool, flag(PRINTING, "Print only warnings and errors.", "--quiet", "-q")]

_JOB_FLAGS = {
    "workers": (Workers, None),
    "memory": (Memory, None),
    "part": (Part, None),
    "engine": (Engine, "local"),
    "ray_address": (RayAddress, None),
    "overwrite": (Overwrite, False),
    "ignore_mtime": (IgnoreMtime, False),
    "dry_run": (DryRun, False),
    "json": (Json, False),
    "quiet": (Quiet, False),
}


def with_job_flags(command: Any) -> Any:
    """Show Typer the flags that every job takes, in place of a command's `**job_flags`.

    One that the command declares itself keeps its own help and default.
    """
    own = dict(signature(command).parameters)
    del own["job_flags"]
    shared = {
        name: Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (annotation, default) in _JOB_FLAGS.items()
        if name not in own
    }
    command.__signature__ = Signature([*own.values(), *shared.values()])
    command.__annotations__ |= {name: each.annotation for name, each in shared.items()}
    return command


def run_job(job: Callable[..., Any], flags: dict[str, Any], describe: Callable[[Any], str]) -> None:
    """Call a function whose parameters are named as the flags are, and print its report."""
    arguments = dict(flags)
    printer = Printer(arguments.pop("json"), arguments.pop("quiet"))
    report = job(**arguments, progress=printer.progress())
    if getattr(report, "remaining", None):
        describe = describe_remaining
    printer.result(report, describe, report.warnings)
