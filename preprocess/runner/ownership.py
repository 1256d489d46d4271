"""Which files dprep wrote. Every removal or replacement of a visible file is decided here.

A finished job's files are those in its manifest. Until then, each task records its files
before they take their names, so that a kill cannot leave one that has no record.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from dprep.formats import storage
from dprep.formats.errors import DamagedError, OutputError, StorageError
from dprep.formats.manifest import FORMAT_VERSION, Output, OutputFile, Receipt

EARLIER = "earlier"
"""Among the tasks' records, that of the files which were there when the job began."""

Records = Iterable[tuple[OutputFile, int]]
"""Each file, and when it was recorded."""


def record(output: Output, task: str, files: list[OutputFile]) -> None:
    if files := [file for file in files if not output.is_hidden(file.name)]:
        written = Receipt(format_version=FORMAT_VERSION, fingerprint="", files=files)
        output.write(output.written_path(task), written)


def recorded(output: Output) -> Records:
    """What the latest job in a folder has written, and an unfinished append to it."""
    if not (manifest := output.read_manifest()):
        folders = output.receipts_folder, output.written_folder
        yield from _listed_in(os.path.join(f, n) for f in folders for n in storage.list_folder(f))
        manifest = output.read_manifest()  # another part may have finished it meanwhile
    if manifest and (found := storage.stat(output.path(output.manifest))):
        yield from ((file, found.mtime_ns) for file in manifest.files)
        yield from recorded(output.appending(manifest))


def _listed_in(paths: Iterable[str]) -> Records:
    def files_in(path: str) -> list[OutputFile]:
        with suppress(DamagedError, OutputError):
            return receipt.files if (receipt := Receipt.read(path)) else []
        return []

    present = storage.stats(paths)
    for found, files in zip(present.values(), storage.each(files_in, [*present]), strict=True):
        yield from ((file, found.mtime_ns) for file in files)


def present_files(output: Output, names: Iterable[str]) -> dict[str, storage.Stat]:
    return storage.stats(output.path(name) for name in names if not output.is_hidden(name))


def own_files(
    output: Output, present: Mapping[str, storage.Stat], records: Records
) -> dict[str, OutputFile]:
    """Those of the files present that are still what was written, by path.

    Only a file that was touched after its record is read, to compare its checksum.
    """
    own = {}
    for file, recorded_at in records if present else ():
        found = present.get(path := output.path(file.name))
        if not found or path in own or found.kind != "file" or found.size not in (0, file.size):
            continue
        with suppress(StorageError):  # another part has just removed it
            touched = found.size and found.mtime_ns and found.mtime_ns >= recorded_at
            if not touched or storage.checksum_file(path) == file.xxh3_128:
                own[path] = file
    return own


def no_larger(output: Output, present: Mapping[str, storage.Stat], records: Records) -> set[str]:
    """The files that are dprep's, or may be what a failed copy left of them."""
    sizes = ((output.path(file.name), file.size) for file, _ in (records if present else ()))
    return {path for path, size in sizes if path in present and present[path].size <= size}


def make_way(
    output: Output, task: str, names: Iterable[str], files: Mapping[str, storage.StagedFile]
) -> set[str]:
    """Before a task publishes its files. Returns the paths that it must not remove.

    Under the task's `names` there may be files of a job that this one replaces, or files that
    somebody has saved since. One of those may go only if the new file starts with all its bytes.
    """
    present = present_files(output, names)
    paths = output.receipt_path(task), output.written_path(EARLIER), output.written_path(task)
    others = present.keys() - own_files(output, present, _listed_in(paths))
    replaced = (file for file in files.values() if file.path in others)
    refuse({f.path: present[f.path] for f in replaced if not f.starts_with(f.path)})
    return others


def refuse(in_the_way: Mapping[str, storage.Stat]) -> None:
    for path, found in in_the_way.items():
        if storage.stat(path) == found:  # or else another run of the job has just replaced it
            raise OutputError(
                f"{path} is in the way: dprep did not write it, or it has been changed since",
                "Move it or delete it, or choose another output.",
            )
