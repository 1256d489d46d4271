"""Flags that mean the same in every command."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any

from dprep.cli.parsing import INPUT, OUTPUT, PRINTING, RUNNING, count, flag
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

_RUN_FLAGS = {
    "workers": (Workers, None),
    "memory": (Memory, None),
    "part": (Part, None),
    "engine": (Engine, "local"),
    "ray_address": (RayAddress, None),
    "overwrite": (Overwrite, False),
    "ignore_mtime": (IgnoreMtime, False),
}


def with_run_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `run: RunFlags` into the flags that say how a job is run.

    A flag that the command declares itself keeps its own help and default, and is in `run` too.
    """
    own = signature(command).parameters
    shared = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (annotation, default) in _RUN_FLAGS.items()
        if name not in own
    ]
    parameters = [p for name in own for p in (shared if name == "run" else [own[name]])]

    @wraps(command)
    def expanded(**flags: Any) -> None:
        run = {name: flags[name] for name in _RUN_FLAGS}
        command(**{name: flags[name] for name in flags if name in own}, run=run)

    expanded.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
