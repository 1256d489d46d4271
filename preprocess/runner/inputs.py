"""The files that a job reads, less what lies among them and is not data."""

import os
from collections.abc import Iterable, Sequence

from dprep.formats.base.units import name_files
from dprep.formats.errors import InputError
from dprep.formats.manifest import Output
from dprep.formats.storage.inputs import FoundFile, expand, repeated
from dprep.formats.tokens.catalog import TEXT_JOB
from dprep.preprocess.runner.choices import PathLike
from dprep.preprocess.runner.claim import written_in


def find_inputs(
    arguments: Iterable[PathLike], output: Output, command: str
) -> tuple[list[FoundFile], list[str]]:
    """The files, and a warning if a folder among the arguments held another output of dprep's.

    What this command wrote into `output` before is never an input. What another wrote there
    stays one, so that the job is refused instead of replacing it.
    """
    found = expand(arguments, written_in(output) if output.job() == command else set())
    paths = [file.path for file in found if file.in_folder]
    others = {Output(os.path.dirname(path)): os.path.dirname(path) for path in paths}
    prefixes = (path.removesuffix(".idx") for path in paths if path.endswith(".idx"))
    others |= {Output.at_prefix(prefix): prefix for prefix in prefixes}
    not_data, names = set(), []
    for other, name in others.items():
        if (job := other.job()) == TEXT_JOB and other.finished_manifest():
            not_data.add(other.path(other.manifest))  # the rest is a corpus
        elif job not in (None, command) and other == output:
            raise InputError(f"{name} holds the output of `dprep {job}`", "Choose another output.")
        elif job and other != output:
            not_data |= written_in(other)
            names.append(name)
    if not (found := [file for file in found if not (file.in_folder and file.path in not_data)]):
        raise InputError(
            f"{name_files(names or [*others.values()])} is dprep's output, and holds no input",
            "Name the files that it was made from.",
        )
    return found, [f"left out, as dprep's output: {name_files(names)}"] if names else []


def input_warnings(read: Sequence[FoundFile], notes: Sequence[str] = ()) -> list[str]:
    """Of the files that are read, and those that are passed over as notes."""
    files = {
        "left out, as notes on the data": notes,
        "read more than once, so their data repeats": repeated(file.path for file in read),
        "empty, as after a failed download": [f.path for f in read if f.stat and not f.stat.size],
    }
    return [f"{what}: {name_files(paths)}" for what, paths in files.items() if paths]
