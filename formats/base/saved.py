"""What is slow to work out and the same on every run: machine code, and tokenizers' tables.

These files may be deleted at any time. One that is damaged, or cannot be written, only costs time.
"""

import logging
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_digest

_VERSION = b"dprep, version 1"
_DIGEST_BYTES = 16


def digest(*parts: str | bytes) -> str:
    state = xxh3_128()
    for part in parts:
        state.update(xxh3_128_digest(part.encode() if isinstance(part, str) else part))
    return state.hexdigest()


def load_or_make(name: str, make: Callable[[], bytes], beside: Path | None = None) -> memoryview:
    """`name` must tell all that the bytes depend on. `beside` is a folder to try first."""
    for folder in _folders(beside):  # one that is read-only may have been filled before
        with suppress(OSError):
            saved = memoryview((folder / name).read_bytes())
            data = saved[:-_DIGEST_BYTES][: -len(_VERSION)]
            if saved[len(data) :] == _VERSION + xxh3_128_digest(data):
                return data
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.path.isdir(folder) and os.access(folder, os.W_OK):
            made = make()
            with suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as draft:
                Path(draft, name).write_bytes(made + _VERSION + xxh3_128_digest(made))
                os.replace(Path(draft, name), folder / name)
            return memoryview(made)
    return memoryview(make())


@cache
def announce() -> None:
    """Call it before slow work whose result will be saved."""
    logging.getLogger("dprep").info("compiling for this machine; later runs reuse the result")


def _folders(beside: Path | None) -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen, "dprep")
    if beside:
        yield beside
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(home):  # a container's user may have no home
        yield Path(home, "dprep")
    if private := private_folder():
        yield Path(private)


def private_folder() -> str | None:
    """The cache holds code, so nobody else may be able to write there."""
    with suppress(OSError):
        folder = os.path.join(tempfile.gettempdir(), f"dprep-numba-{os.getuid()}")
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77:
            return folder
    return None
