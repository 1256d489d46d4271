"""Flags that mean the same in every command."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any

from typer import Option

from dprep.preprocess.choices import EngineName, OnError

Workers = Annotated[
    int | None, Option(min=1, metavar="N", help="Cores to use.", show_default="all")
]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="Run no more tasks at once than fit in this.")
]
OnErrorFlag = Annotated[
    OnError, Option(help="Stop at a bad record, or save it with the rejects and go on.")
]
MaxErrors = Annotated[
    int | None, Option(min=0, metavar="N", help="With --on-error skip, stop past this many.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an earlier output. Removes only dprep's files.")
]
IgnoreMtime = Annotated[
    bool, Option("--ignore-mtime", help="Resume although the inputs were copied or touched.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Show the plan and the disk needed, and write nothing.")
]
Part = Annotated[
    str | None,
    Option(metavar="I/N|auto", help="Run one share of the tasks. auto follows a Slurm array."),
]
Engine = Annotated[EngineName, Option(help="Run the tasks on this machine, or on Ray.")]
RayAddress = Annotated[
    str | None,
    Option(metavar="HOST:PORT|auto", help="The Ray cluster to join.", show_default="start one"),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")]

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
        command(**{name: flag for name, flag in flags.items() if name in own}, run=run)

    expanded.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
