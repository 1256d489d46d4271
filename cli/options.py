"""Flags that mean the same in every command."""

from typing import Annotated

from typer import Option

from dprep.preprocess.choices import OnError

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
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")]
