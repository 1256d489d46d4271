"""The Megatron releases whose rules dprep knows."""

import re
from importlib import metadata

from dprep.formats.errors import UsageError

OLDEST, NEWEST = 12, 21


def minor_version(version: str | None) -> int:
    """16 for `0.16` or `0.16.1`. None means the installed megatron-core, or else the newest."""
    origin = "--megatron-version"
    if version is None:
        try:
            version, origin = metadata.version("megatron-core"), "the installed megatron-core"
        except metadata.PackageNotFoundError:
            return NEWEST
    match = re.match(r"(?:core_)?v?0\.(\d+)", version)
    if not match or not OLDEST <= int(match[1]) <= NEWEST:
        raise UsageError(
            f"{origin} is {version}, and dprep knows Megatron 0.{OLDEST} to 0.{NEWEST}",
            "If you train with one of those, give it as --megatron-version. "
            "Another may look for other files, and has to prepare its own.",
        )
    return int(match[1])
