"""What the modules of this folder declare their targets with."""

import functools
import importlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from dprep.formats.errors import DprepError

SCRATCH_VARIABLE = "DPREP_FUZZ_SCRATCH"


class Target(NamedTuple):
    check: Callable[[bytes], object]
    seeds: Callable[[], Iterable[bytes | str]]
    words: tuple[bytes | str, ...]
    max_size: int
    compiled: bool

    def __call__(self, data):
        try:
            self.check(data)
        except DprepError as error:
            if not error.message:
                raise


def target(seeds, *, words=(), max_size=4096, compiled=False):
    """Make a target of a function of bytes, which may return, or raise a `DprepError`.

    `seeds()` gives valid inputs, and `words` are spliced into them. numba's kernels run as Python,
    which gives coverage, unless `compiled`: then they run with bounds checks.
    """
    return lambda check: Target(check, seeds, tuple(words), max_size, compiled)


def targets_in(module):
    """By name, which is the module's and the function's: `corpora.json_lines`."""
    declared = vars(importlib.import_module(f"{__package__}.{module}"))
    return {f"{module}.{name}": it for name, it in declared.items() if isinstance(it, Target)}


@functools.cache
def scratch():
    """A folder that is removed after the run."""
    return Path(os.environ[SCRATCH_VARIABLE])


def saved(data, name="input"):
    (path := scratch() / name).write_bytes(data)
    return str(path)
