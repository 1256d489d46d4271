"""Character classes, each worked out when its character first appears.

Python, Rust and the regex engine in `tokenizers` each know a different release of Unicode, so no
table is kept here: where a class decides the ids, `tokenizers` itself is asked.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
from tokenizers import Tokenizer

from dprep.formats.base.jit import kernel
from dprep.formats.base.simd import Text, Word, word_at
from dprep.preprocess.tokenizer.kernels.spans import CODE_POINTS, Flags, char_at

ClassTable = npt.NDArray[np.uint8]

_HIGH_BITS = Word(0x8080808080808080)


class CharClasses:
    def __init__(self, classify: Callable[[str], int]) -> None:
        """No class may be 0. Threads need no lock, since they can only write the same classes."""
        self._classify = classify
        self._table = np.zeros(CODE_POINTS, np.uint8)
        self._table[:0x80] = [classify(chr(code)) for code in range(0x80)]

    def table_for(self, text: Text) -> ClassTable:
        """The class of each code point, filled in for all those in the text."""
        unknown = np.zeros(CODE_POINTS, np.bool_)
        _mark_unknown(text, self._table, unknown)
        for code in np.flatnonzero(unknown).tolist():
            self._table[code] = self._classify(chr(code))
        return self._table


def tokenizer_with(**step: dict[str, Any]) -> Tokenizer:
    """A tokenizer that has only this `normalizer` or `pre_tokenizer`."""
    model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    return Tokenizer.from_buffer(msgspec.json.encode({"model": model, **step}))


@kernel
def _mark_unknown(text: Text, table: ClassTable, unknown: Flags) -> None:
    for start in range(0, len(text), 8):
        if word_at(text, start) & _HIGH_BITS:
            for at in range(start, min(start + 8, len(text))):
                if 0xC0 <= text[at] < 0xF8:
                    code = char_at(text, at)[0]
                    unknown[code] = not table[code]
