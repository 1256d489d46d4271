"""Saving the tables of a tokenizer, so that only its first run makes them."""

import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import tokenizers

from dprep.formats.base import saved

_MAKERS = saved.digest(
    tokenizers.__version__,
    unicodedata.unidata_version,
    *(path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("**/*.py"))),
)

Arrays = Sequence[npt.NDArray[Any]]


def saved_arrays(make: Callable[[], Arrays], *key: str) -> Arrays:
    """`key` must tell all that they depend on, besides this package and the versions of Unicode."""

    def as_bytes() -> bytes:
        return msgspec.msgpack.encode([(a.dtype.str, a.shape, a.tobytes()) for a in make()])

    data = saved.load_or_make(f"{saved.digest(_MAKERS, *key)}.tables", as_bytes)
    return [np.ndarray(shape, dtype, own) for dtype, shape, own in msgspec.msgpack.decode(data)]
