"""From what a user typed to a list of files, and the identity of each."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple, TypeVar

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.units import KIB
from dprep.formats.errors import InputError

Result = TypeVar("Result")
Content = tuple[int, str]
"""What an input file is known by, wherever it lies."""

_SAMPLES, _SAMPLE_BYTES = 8, 8 * KIB
_IGNORED_NAMES = re.compile(r"\..*|_SUCCESS|_(common_)?metadata|__MACOSX|Thumbs\.db|desktop\.ini")
_COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)$")
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|notice|manifest|changelog|(md5|sha\d+)sums)(\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state)\.json|.*\.(md5|sha\d+|crc)",
    re.IGNORECASE,
)


class InputFile(Struct, frozen=True):
    path: str
    size: int
    mtime_ns: int
    sample_checksum: str
    """For an object, the checksum of its ETag, which covers every byte. `mtime_ns` is then 0."""
    read_as: str = ""

    @property
    def content(self) -> Content:
        return self.size, self.sample_checksum

    @property
    def wholly_sampled(self) -> bool:
        return self.size <= _SAMPLES * _SAMPLE_BYTES

    def require_unchanged(self) -> None:
        now = storage.stat(self.path)
        same = now and now[:3] == ("file", self.size, self.mtime_ns)
        if not same or (now and now.etag and _checksum(self.path, now) != self.sample_checksum):
            raise InputError(
                f"{self.path} changed while it was being read",
                "Wait until it is complete, then run the command again.",
            )


class FoundFile(NamedTuple):
    path: str
    in_folder: bool
    """Whether it was found by searching a folder, rather than named or matched by a glob."""
    stat: storage.Stat | None

    def identify(self) -> InputFile:
        return identify(self.path, self.stat)

    @property
    def is_documentation(self) -> bool:
        """Whether it is a README, a licence or a similar file that came with the data."""
        return self.in_folder and bool(_DOCUMENTATION.fullmatch(os.path.basename(self.path)))


def plain_name(path: str) -> str:
    """A file's name, the same however it is compressed and however its accents are stored."""
    return _COMPRESSED.sub("", unicodedata.normalize("NFC", os.path.basename(path)))


def natural_key(path: str) -> tuple[list[list[int | str]], str]:
    """Sorts `day_2` before `day_10`."""
    return [
        [int(run) if odd % 2 else run for odd, run in enumerate(re.split(r"([0-9]+)", name))]
        for name in path.split("/")
    ], path


def expand(
    arguments: Iterable[str | os.PathLike[str]], leave_out: Set[str] = frozenset()
) -> list[FoundFile]:
    """Files in the order given, with folders and globs in natural order.

    Folders are searched to any depth, except for hidden files. No folder or glob yields the
    paths in `leave_out`.
    """
    found: list[FoundFile] = []
    patterns = list(map(storage.absolute, arguments := list(arguments)))
    literals = storage.each(storage.stat, patterns)
    for argument, pattern, literal in zip(arguments, patterns, literals, strict=True):
        matches = {pattern: literal} if literal else storage.glob_stats(pattern)
        # `**` matches a folder and its files too, so drop the duplicates.
        files = {
            file.path: file
            for file in _files_among(matches)
            if file.path == pattern or file.path not in leave_out
        }
        if not files:
            problem = "holds no files" if literal else "is not a file, and matches none"
            raise InputError(f"{os.fspath(argument)} {problem}", _cure_for(pattern))
        found += files.values()
    if not found:
        raise InputError("there are no inputs", "Name a file, a folder or a glob.")
    return found


def _cure_for(pattern: str) -> str:
    """macOS stores an accent apart from its letter, and keyboards type the two as one."""
    for form in ("NFC", "NFD"):
        other = unicodedata.normalize(form, pattern)
        if other != pattern and (storage.stat(other) or storage.glob(other)):
            return (
                f"A name that looks the same exists, with its accents in Unicode's form {form}. "
                "Copy it from a listing, or put * for each accented letter."
            )
    return "Check the path."


def examine(files: Sequence[FoundFile], look: Callable[[InputFile], Result]) -> list[Result]:
    """Identify each file and call `look` on it. Remote files are done concurrently."""
    return storage.each(lambda file: look(file.identify()), files, lambda file: file.path)


def repeated(paths: Iterable[str]) -> list[str]:
    """The paths that lead to the same file as an earlier one."""
    first: dict[str, int] = {}
    real = storage.real_paths(paths := list(paths))
    return [path for n, path in enumerate(paths) if first.setdefault(real[n], n) != n]


def _files_among(
    entries: Mapping[str, storage.Stat | None], parents: tuple[str, ...] = ()
) -> Iterator[FoundFile]:
    # A folder's entries differ only in their names, which sort several times quicker.
    key = (lambda path: natural_key(os.path.basename(path))) if parents else natural_key
    for path in sorted(entries, key=key):
        if parents and _IGNORED_NAMES.fullmatch(os.path.basename(path)):
            continue
        if not (found := entries[path]) or found.kind != "folder":
            yield FoundFile(path, bool(parents), found)
        elif (real := storage.real_path(path)) not in parents:  # a link may lead back up
            yield from _files_among(storage.folder_stats(path), (*parents, real))


def identify(path: str, found: storage.Stat | None = None) -> InputFile:
    """Size, time and a checksum of evenly spaced samples: cheap at any size."""
    if (found := found or storage.stat(path)) is None:
        raise InputError(f"{path} is missing, or is a link to nothing", "Restore it or remove it.")
    if found.kind != "file":
        raise InputError(
            f"{path} is a pipe or a device, and dprep reads its inputs more than once",
            "Save the data to a file first.",
        )
    if re.search("[\ud800-\udfff]", path):
        raise InputError(f"the name {path!a} is not UTF-8", "Rename the file.")
    return InputFile(path, found.size, found.mtime_ns, _checksum(path, found))


def _checksum(path: str, found: storage.Stat) -> str:
    if found.etag:
        return storage.checksum_of(found.etag.encode())
    return sample_checksum(path, found.size)


def sample_checksum(path: str, size: int) -> str:
    if size <= _SAMPLES * _SAMPLE_BYTES:
        return storage.checksum_of(storage.read(path, 0, size))
    starts = ((size - _SAMPLE_BYTES) * index // (_SAMPLES - 1) for index in range(_SAMPLES))
    return storage.checksum_of(*storage.read_ranges(path, starts, _SAMPLE_BYTES))
