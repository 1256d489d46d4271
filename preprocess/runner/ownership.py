"""Which files dprep wrote. Every removal or replacement of a visible file is decided here.

A finished job's files are those in its manifest. Until then, each task records its files
before they take their names, so that a kill cannot leave one that has no record.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from dprep.formats import storage
from dprep.formats.errors import DamagedError, OutputError
from dprep.formats.manifest import FORMAT_VERSION, Output, OutputFile, Receipt

EARLIER = "earlier"
"""Among the tasks' records, that of the files which were there when the job began."""

_EDITABLE = ".json", ".jsonl", ".txt", ".metadata"


def record(output: Output, task: str, files: list[OutputFile]) -> None:
    if files := [file for file in files if not output.is_hidden(file.name)]:
        written = Receipt(format_version=FORMAT_VERSION, fingerprint="", files=files)
        output.write(output.written_path(task), written)


def recorded(output: Output) -> Iterator[OutputFile]:
    """What the latest job in a folder has written."""
    if not (manifest := output.read_manifest()):
        folders = output.written_folder, output.receipts_folder
        yield from _listed_in([os.path.join(f, n) for f in folders for n in storage.list_folder(f)])
        manifest = output.read_manifest()  # another part may have finished it meanwhile
    yield from manifest.files if manifest else ()


def _listed_in(paths: list[str]) -> Iterator[OutputFile]:
    def files_in(path: str) -> list[OutputFile]:
        with suppress(DamagedError, OutputError):
            return receipt.files if (receipt := Receipt.read(path)) else []
        return []

    for files in storage.each(files_in, paths):
        yield from files


def make_way(output: Output, task: str, names: Iterable[str], files: list[OutputFile]) -> set[str]:
    """Record the files that a task is about to publish. Returns the paths that it must leave.

    Under the task's `names` there may be files of a job that this one replaces, or files that
    somebody has saved since this one began.
    """
    present = present_files(output, names)
    paths = [output.written_path(task), output.written_path(EARLIER), output.receipt_path(task)]
    strangers = present.keys() - own_files(output, present, _listed_in(paths))
    for file in files:
        path = output.path(file.name)
        if path in strangers and not _holds(path, present[path], file, read=True):
            refuse_strangers({path: present[path]})
    record(output, task, files)
    return strangers


def _holds(path: str, found: storage.Stat, file: OutputFile, *, read: bool) -> bool:
    return found.size == file.size and (not read or storage.checksum_file(path) == file.xxh3_128)


def own_files(
    output: Output,
    present: Mapping[str, storage.Stat],
    records: Iterable[OutputFile],
    *,
    read: bool = False,
) -> dict[str, OutputFile]:
    """Those of the files present that are still what was written, by path.

    An array that is shorter than its record was cut short, and counts. Text may have been
    edited, so it must have its size, and with `read` its checksum.
    """
    own = {}
    for file in records if present else ():
        found = present.get(path := output.path(file.name))
        if found and found.kind == "file" and path not in own:
            is_text = file.name.endswith(_EDITABLE)
            if _holds(path, found, file, read=read) if is_text else found.size <= file.size:
                own[path] = file
    return own


def present_files(output: Output, names: Iterable[str]) -> dict[str, storage.Stat]:
    return storage.stats(output.path(name) for name in names if not output.is_hidden(name))


def refuse_strangers(strangers: Mapping[str, storage.Stat]) -> None:
    """Of files whose names a job needs."""
    for path, found in strangers.items():
        if storage.stat(path) == found:  # or else another run of the job has just replaced it
            raise OutputError(
                f"{path} is in the way: dprep did not write it, or it has been changed since",
                "Move it, or choose another output.",
            )
