"""From a format's name, or from a shard's files, to the format."""

from collections.abc import Iterable
from importlib import import_module
from typing import get_args

from dprep.formats import storage
from dprep.formats.storage.inputs import natural_key
from dprep.formats.tokens.choices import FormatName
from dprep.formats.tokens.format import TokenFormat
from dprep.formats.tokens.store import TokenStore

FORMATS: dict[FormatName, TokenFormat] = {
    name: import_module(f"{__package__}.{name}").FORMAT for name in get_args(FormatName)
}
DEFAULT_FORMAT = next(iter(FORMATS.values()))


def format_of(prefix: str) -> TokenFormat:
    return next((format for format in FORMATS.values() if format.owns(prefix)), DEFAULT_FORMAT)


def open_store(prefix: str) -> TokenStore:
    return format_of(prefix).open(prefix)


def files_of(prefix: str) -> list[str]:
    return format_of(prefix).files(prefix)


def is_shard(prefix: str) -> bool:
    """Whether it has either of its two files."""
    names = format_of(prefix).suffixes
    return any(storage.file_size(prefix + suffix) is not None for suffix in names)


def prefixes_of(paths: Iterable[str]) -> list[str]:
    """The shards that these files belong to, in natural order."""
    found = {format.prefix_of(path) for path in paths for format in FORMATS.values()}
    return sorted(filter(None, found), key=natural_key)
