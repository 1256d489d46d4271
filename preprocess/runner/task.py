"""A task, and running it on any engine: stage its files, publish them, leave a receipt."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, Generic, TypeVar, get_type_hints

import msgspec
from msgspec import Raw, Struct

from dprep.formats import storage
from dprep.formats.errors import DamagedError, InputError, OutputError
from dprep.formats.manifest import FORMAT_VERSION, Output, OutputFile, Receipt
from dprep.preprocess.runner import ownership
from dprep.preprocess.runner.threads import Threads

Result = TypeVar("Result")


class JobFolder(Struct, frozen=True):
    """An output, and the stamp of the job that is writing it."""

    output: Output
    stamp: str
    in_cache: bool = False
    """There a file is named for its content, so one of that name is replaced whoever wrote it."""

    def receipt(self, task: str, fingerprint: str | None) -> Receipt | None:
        """The task's receipt, if it is this job's and its files are still whole."""
        receipt = self._unchecked_receipt(task, fingerprint)
        return receipt if receipt and self.holds(receipt.files) else None

    def receipts(self, fingerprints: Mapping[str, str | None]) -> dict[str, Receipt]:
        """The same for many tasks, by name."""
        by_path = {self.output.receipt_path(name): name for name in fingerprints}
        written = list(storage.stats(by_path))
        read = storage.each(
            lambda path: self._unchecked_receipt(by_path[path], fingerprints[by_path[path]]),
            written,
        )
        found = {by_path[path]: it for path, it in zip(written, read, strict=True) if it}
        lost = self.lost([file for receipt in found.values() for file in receipt.files])
        return {name: receipt for name, receipt in found.items() if lost.isdisjoint(receipt.files)}

    def require_open(self) -> None:
        """Stop a straggler from writing into an output that is finished, or is another job's."""
        output = self.output
        if not output.is_planned(self.stamp):
            raise OutputError(
                f"another job has taken over {output.folder}, or it was removed",
                "Give every part the same inputs and options, and each job its own output.",
            )
        if storage.file_size(output.path(output.manifest)) is not None:
            raise OutputError(
                f"another dprep has finished {output.folder} meanwhile",
                "Run the same command again.",
            )

    def retract(self, task: str, outputs: Sequence[str]) -> None:
        """Remove what is left of a task, starting with what marks it as done."""
        storage.remove(self.output.receipt_path(task))
        for name in reversed(outputs):
            storage.remove(self.output.path(name))

    def holds(self, files: list[OutputFile]) -> bool:
        return not self.lost(files)

    def lost(self, files: list[OutputFile]) -> set[OutputFile]:
        paths = {file: self.output.path(file.name) for file in files}
        sizes = {path: found.size for path, found in storage.stats(paths.values()).items()}
        return {file for file, path in paths.items() if sizes.get(path) != file.size}

    def _unchecked_receipt(self, task: str, fingerprint: str | None) -> Receipt | None:
        try:
            receipt = self.output.read_receipt(task)
        except DamagedError:
            return None
        return receipt if receipt and receipt.fingerprint == (fingerprint or self.stamp) else None


class Task(Struct, Generic[Result], frozen=True, kw_only=True):
    """Deterministic, and safe to run twice. Its result is kept in its receipt."""

    name: str
    outputs: tuple[str, ...]
    """The files that it may create, relative to the output folder, besides scratch files."""
    size: int = 0
    """The bytes that it works through, for progress."""
    fingerprint: str | None = None
    """What decides its bytes, for a task that jobs in one cache may have in common."""

    @property
    def memory(self) -> int:
        """The bytes that it holds beyond a process's usual needs."""
        return 0

    def heads(self) -> "Task[Result] | None":
        """The same task over only the first record of each file, if it reads records."""
        return None

    def run(self, context: "TaskContext") -> Result:
        raise NotImplementedError

    @classmethod
    @cache
    def result_type(cls) -> Any:
        return get_type_hints(cls.run)["return"]


class TaskContext:
    """All that a task may touch besides its inputs."""

    def __init__(
        self,
        task: Task[Any],
        folder: JobFolder,
        threads: Threads,
        advance: Callable[[int], None],
        cleanup: ExitStack,
        known: Mapping[str, Receipt],
        staging: str | None,
    ) -> None:
        self.output = folder.output
        self.threads = threads
        self.advance = advance
        self.files: dict[str, storage.StagedFile] = {}
        self.adopted: list[OutputFile] = []
        self.records_kept = 0
        self.first_reject: Callable[[], InputError] | None = None
        """With `records_kept`, it tells a trial whether the input is of any use."""
        self._staging = staging
        self._task = task
        self._folder = folder
        self._cleanup = cleanup
        self._known = known

    def create(self, name: str) -> storage.StagedFile:
        declared = name in self._task.outputs or self.output.is_scratch(name)
        assert declared, f"{self._task.name} did not declare {name}"
        file = storage.StagedFile(self.output.path(name), self._staging)
        self._cleanup.callback(file.discard)
        self.files[name] = file
        return file

    def adopt(self, donor: Output, files: list[OutputFile]) -> bool:
        """Share another output's files of the same names, if they are sound and can be linked."""
        assert {file.name for file in files} <= set(self._task.outputs)
        for file in files:
            path = self.output.path(file.name)
            linked = storage.link(donor.path(file.name), path)
            if not linked or storage.checksum_file(path) != file.xxh3_128:
                return False
        self.adopted += files
        return True

    def spill(self) -> storage.Spill:
        spill = storage.Spill(self._staging)
        self._cleanup.callback(spill.close)
        return spill

    def find_result(
        self, task: str, kind: type[Result], fingerprint: str | None = None
    ) -> Result | None:
        known = None if fingerprint else self._known.get(task)
        receipt = known or self._folder.receipt(task, fingerprint)
        return msgspec.json.decode(receipt.result, type=kind) if receipt else None

    def result(self, task: str, kind: type[Result], fingerprint: str | None = None) -> Result:
        """What a task of an earlier stage returned."""
        if (result := self.find_result(task, kind, fingerprint)) is None:
            raise DamagedError(
                f"the files of {task} in {self.output.folder} were removed or changed mid-job",
                "Run the same command again.",
            )
        return result


def perform(
    task: Task[Any],
    folder: JobFolder,
    threads: Threads,
    advance: Callable[[int], None],
    known: Mapping[str, Receipt],
) -> Receipt:
    """`known` holds receipts that the caller has already read and checked."""
    output = folder.output
    with ExitStack() as cleanup:
        context = TaskContext(task, folder, threads, advance, cleanup, known, output.staging_folder)
        result = Raw(msgspec.json.encode(task.run(context)))
        folder.require_open()
        files = [OutputFile(name, f.size, str(f.checksum)) for name, f in context.files.items()]
        kept = {output.path(file.name) for file in (*files, *context.adopted)}
        if not folder.in_cache:
            kept |= ownership.make_way(output, task.name, task.outputs, context.files)
            ownership.record(output, task.name, files)
        # What this run did not write may be left from a job that this one replaces.
        declared = {output.path(name) for name in task.outputs if not output.is_scratch(name)}
        storage.remove_all(declared - kept)
        for file in context.files.values():
            file.commit()
    return Receipt(
        format_version=FORMAT_VERSION,
        fingerprint=task.fingerprint or folder.stamp,
        files=context.adopted + files,
        result=result,
    )


def execute(
    task: Task[Any], folder: JobFolder, threads: Threads, advance: Callable[[int], None]
) -> None:
    receipt = perform(task, folder, threads, advance, {})
    folder.output.write(folder.output.receipt_path(task.name), receipt)
