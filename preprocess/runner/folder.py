"""The folder that a job works in, and which of its tasks are done."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import DamagedError, OutputError
from dprep.formats.manifest import Output, OutputFile, Receipt


class JobFolder(Struct, frozen=True):
    """An output, and the stamp of the job that is writing it."""

    output: Output
    stamp: str
    in_cache: bool = False
    """There a file is named for its content, so one of that name is replaced whoever wrote it."""

    def receipt(self, task: str, fingerprint: str | None = None) -> Receipt | None:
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
        lost = self._lost([file for receipt in found.values() for file in receipt.files])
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
        return not self._lost(files)

    def _lost(self, files: list[OutputFile]) -> set[OutputFile]:
        paths = {file: self.output.path(file.name) for file in files}
        sizes = {path: found.size for path, found in storage.stats(paths.values()).items()}
        return {file for file, path in paths.items() if sizes.get(path) != file.size}

    def _unchecked_receipt(self, task: str, fingerprint: str | None) -> Receipt | None:
        try:
            receipt = self.output.read_receipt(task)
        except DamagedError:
            return None
        return receipt if receipt and receipt.fingerprint == (fingerprint or self.stamp) else None
