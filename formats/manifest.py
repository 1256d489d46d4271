"""What a job leaves beside its data: a plan first, a receipt per task, and a manifest last."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Generic, Protocol, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from dprep.formats import storage
from dprep.formats.base.text import decode_text
from dprep.formats.errors import DamagedError, OutputError
from dprep.formats.storage.inputs import InputFile
from dprep.formats.storage.npy import REWRITE_CURE

FORMAT_VERSION = 1
MEGATRON_CACHE_JOB = "megatron prepare-cache"
_HEAD_BYTES = 128
_SMALL_BYTES = 1 << 20
_REORDERED = re.compile(r'\W*"(contents|files|fingerprint|recipe|outputs|result|stamp|tasks)"')

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]


class Catalog(Protocol):
    def contradictions(self, sizes: Mapping[str, int], /) -> Iterator[str]:
        """What its readers rely on and is not so, given the sizes of the manifest's files."""


Checked = TypeVar("Checked", bound=Catalog)
Contents = TypeVar("Contents")
Document = TypeVar("Document")


class Recipe(Struct, kw_only=True, omit_defaults=True):
    """Everything that decides a job's bytes, and nothing about how it is run."""

    job: str
    algorithm: int
    options: dict[str, Any]
    inputs: list[InputFile]
    appends: list[int] = []
    """How many of the inputs it had before each `--append`."""

    def fingerprint(self) -> str:
        inputs = [(file.size, file.sample_checksum, file.read_as) for file in self.inputs]
        parts = self.job, self.algorithm, self.options, inputs, *self.appends
        return storage.checksum_of(msgspec.json.encode(parts, order="sorted"))


class OutputFile(Struct, frozen=True):
    name: str
    """Relative to the output folder."""
    size: Count
    xxh3_128: str


class Plan(Struct, kw_only=True):
    format_version: int
    stamp: str = ""
    """What this job's receipts carry. It differs from that of any job that this one replaced."""
    recipe: Recipe
    tasks: int
    outputs: list[str]
    """Every name that the job may write."""


class Receipt(Struct, kw_only=True):
    format_version: int
    fingerprint: str
    files: list[OutputFile]
    result: Raw = Raw(b"null")

    @classmethod
    def read(cls, path: str) -> "Receipt | None":
        return _read(path, cls)


class Manifest(Struct, Generic[Contents], kw_only=True):
    format_version: int
    fingerprint: str
    contents: Contents
    files: list[OutputFile]
    recipe: Recipe


class Output(Struct, frozen=True):
    """Where a job's files lie. `state` and `manifest` are relative to `folder`."""

    folder: str
    state: str = ".dprep"
    manifest: str = "manifest.json"

    @classmethod
    def at_prefix(cls, prefix: str) -> "Output":
        """For files that share a folder with others: all but the data is hidden beside them."""
        folder, name = os.path.split(prefix)
        return cls(folder, f".{name}.dprep", f".{name}.dprep/manifest.json")

    def appending(self, manifest: Manifest[Raw]) -> "Output":
        """For a job that adds files to this finished one."""
        state = f"{self.appends}/{storage.checksum_of(manifest.fingerprint.encode())}"
        return Output(self.folder, state, f"{state}/manifest.json")

    @property
    def appends(self) -> str:
        return f"{self.state}/appends"

    def path(self, name: str) -> str:
        if os.path.isabs(name) or ".." in name.split("/") or "\0" in name:
            raise DamagedError(f"the job in {self.folder} names {name}, which lies outside it")
        return os.path.join(self.folder, name)

    @property
    def plan_path(self) -> str:
        return self.path(f"{self.state}/plan.json")

    @property
    def receipts_folder(self) -> str:
        return self.path(f"{self.state}/receipts")

    @property
    def written_folder(self) -> str:
        return self.path(f"{self.scratch}/written")

    @property
    def staging_folder(self) -> str:
        return self.path(f"{self.state}/staging")

    @property
    def scratch(self) -> str:
        """The relative folder for files that only later stages need."""
        return f"{self.state}/scratch"

    def clear_staging(self) -> None:
        if not storage.is_url(self.folder):  # whose files are staged elsewhere, without names
            storage.remove_folder(self.staging_folder)

    def is_scratch(self, name: str) -> bool:
        return name.startswith(f"{self.scratch}/")

    def is_hidden(self, name: str) -> bool:
        return name.startswith(f"{self.state}/")

    def written_path(self, task: str) -> str:
        return os.path.join(self.written_folder, f"{task}.json")

    def receipt_path(self, task: str) -> str:
        return os.path.join(self.receipts_folder, f"{task}.json")

    def read_plan(self) -> Plan | None:
        return _read(self.plan_path, Plan)

    def is_planned(self, stamp: str) -> bool:
        """Whether the plan has this stamp. Only its start is read, since it may be huge."""
        return stamp.encode() in (storage.read_if_present(self.plan_path, _HEAD_BYTES) or b"")

    def read_receipt(self, task: str) -> Receipt | None:
        return Receipt.read(self.receipt_path(task))

    def read_manifest(self) -> Manifest[Raw] | None:
        return _read(self.path(self.manifest), Manifest[Raw])

    def read_contents(self, manifest: Manifest[Raw], kind: type[Contents]) -> Contents:
        return _decode(self.path(self.manifest), manifest.contents, kind)

    def published_by(
        self, job: str, kind: type[Checked]
    ) -> tuple[Checked, list[OutputFile]] | None:
        """The manifest's contents and files, if there is one and it is that job's."""
        if (manifest := self.read_manifest()) is None or manifest.recipe.job != job:
            return None
        contents = self.read_contents(manifest, kind)
        for problem in contents.contradictions({file.name: file.size for file in manifest.files}):
            raise DamagedError(f"{self.path(self.manifest)} is damaged: {problem}", REWRITE_CURE)
        return contents, manifest.files

    def job(self) -> str | None:
        """Which of dprep's jobs worked here last, if any."""
        with suppress(ForeignFileError):
            found = self.read_plan() or self.read_manifest()
            return found.recipe.job if found else None
        return None

    def finished_manifest(self) -> Manifest[Raw] | None:
        """The manifest, or None if dprep never worked here. An unfinished job is refused."""
        plan = self.read_plan()
        try:
            manifest = self.read_manifest()
        except ForeignFileError:
            if plan is not None:
                raise
            return None
        # A Megatron cache may keep its plan here, but never its manifest.
        elsewhere = plan and (plan.recipe.job, self) == (MEGATRON_CACHE_JOB, Output(self.folder))
        if manifest is None and plan is not None and not elsewhere:
            command = plan.recipe.job.partition(" --")[0]
            done = len(storage.list_folder(self.receipts_folder))
            raise OutputError(
                f"{self.folder} holds an unfinished {command} job: "
                f"{done:,} of {plan.tasks:,} tasks are done, and there is no manifest",
                "Run the same command again to finish it.",
            )
        return manifest

    def write(self, path: str, document: Struct) -> None:
        file = storage.StagedFile(path, self.staging_folder)
        try:
            file.write(msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n")
            file.commit()
        finally:
            file.discard()


class ForeignFileError(OutputError):
    """A file with one of dprep's names that another program wrote."""


class _Header(Struct):
    format_version: int = 0


def _read(path: str, kind: type[Document]) -> Document | None:
    if (data := storage.read_if_present(path, _SMALL_BYTES)) is None:
        return None
    head = decode_text(data[:256], "replace")
    # A formatter may have sorted the keys. Other files of this name can be huge.
    if not (ours := '"format_version"' in head[:64]) and not _REORDERED.match(head):
        raise _foreign(path)
    if len(data) == _SMALL_BYTES and (data := storage.read_if_present(path)) is None:
        return None
    if not data.startswith(b"{\n "):  # an editor may have chosen another encoding
        data = decode_text(data, "replace").encode()
    if not ours and not (b'"format_version"' in data and re.search(b'"(recipe|result)"', data)):
        raise _foreign(path)
    if (version := _decode(path, data, _Header).format_version) > FORMAT_VERSION:
        raise OutputError(
            f"{path} has format version {version}, and this dprep reads up to {FORMAT_VERSION}",
            "Upgrade dprep.",
        )
    return _decode(path, data, kind)


def _foreign(path: str) -> ForeignFileError:
    return ForeignFileError(
        f"{path} was not written by dprep, or is damaged", "Move it, or choose another folder."
    )


def _decode(path: str, data: bytes | Raw, kind: type[Document]) -> Document:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        if re.search(b"^<{7} ", data, re.MULTILINE):
            raise DamagedError(f"{path} holds git's marks of a conflict", REWRITE_CURE) from error
        raise DamagedError(f"{path} is damaged: {error}", REWRITE_CURE) from error
