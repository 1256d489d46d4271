"""Keeping free memory quick to use, for every side alike.

A virtual machine hands back each free 2 MB of memory after two seconds, and its host is slow to
return them: writing to a RAM disk then takes up to eight times as long. Touching much memory, and
keeping a page of it here and there, leaves free pieces that are too small to hand back.
"""

import mmap
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

MOST_BYTES = 10_000_000_000
STRIDE = 1 << 20


@contextmanager
def warm_memory() -> Iterator[None]:
    """Another process keeps the pages, since a child's peak memory starts at its parent's."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        keeper.stdout.readline()
        yield


def keep_pages() -> None:
    size = min(MOST_BYTES, psutil.virtual_memory().available // 2) // STRIDE * STRIDE
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    for page in range(0, size, mmap.PAGESIZE):
        memory[page] = 1
    for kept in range(0, size, STRIDE):
        memory.madvise(mmap.MADV_DONTNEED, kept + mmap.PAGESIZE, STRIDE - mmap.PAGESIZE)
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    keep_pages()
