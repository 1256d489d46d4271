"""The cores and memory that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_GROUPS, _OWN_GROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_cores() -> int:
    """Within its affinity, and the quota of its container or Slurm job."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in _limits("cpu.max"))])


def machine_memory() -> int:
    """All of it, or the limit of its container or Slurm job."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([memory, *(limit for [limit] in _limits("memory.max"))])


def _limits(name: str) -> Iterator[list[int]]:
    """The numbers in that file of its cgroup (v2), and of each one above it."""
    group = Path()
    with suppress(OSError):
        group = Path(_OWN_GROUP.read_text().partition("0::/")[2].strip())
    for level in (group, *group.parents):
        with suppress(OSError, ValueError):  # a level without a limit says "max"
            yield [int(word) for word in (_GROUPS / level / name).read_text().split(" ")]
