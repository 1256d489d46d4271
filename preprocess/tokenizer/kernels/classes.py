"""Which characters an atom of a pattern matches.

Python, Rust and the regex engine in `tokenizers` each know a different release of Unicode, so no
table is kept here: `tokenizers` itself is asked, and its answer is saved.
"""

import re
from functools import cache
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer

from dprep.formats.base import saved
from dprep.preprocess.tokenizer.kernels.regex import ANY
from dprep.preprocess.tokenizer.kernels.tables import saved_arrays
from dprep.preprocess.tokenizer.kernels.text import CODE_POINTS, Ints
from dprep.preprocess.tokenizer.structure import NoFastEngine

DIGIT, PUNCTUATION, WORD = r"\p{Rust digit}", r"\p{Rust punctuation}", r"\p{Rust word}"
_IN_RUST: dict[str, tuple[dict[str, Any], str]] = {
    DIGIT: ({"type": "Digits", "individual_digits": False}, "1"),
    PUNCTUATION: ({"type": "Punctuation", "behavior": "Contiguous"}, "."),
    WORD: ({"type": "Whitespace"}, "a"),
}
"""Classes that are no regex's: a pre-tokenizer that keeps their runs together, and a member."""
_ASSIGNED = range(0xD800), range(0xE000, 0x40000), range(0xE0000, 0xE1001)
_NAMES_UNASSIGNED = re.compile(r"[\U00040000-\U0010ffff]|\\x\{0*([4-9a-fA-F]|10)\w{4}\}")
_UP_TO_THE_LAST = re.compile(r"(?<=[^\\[^])-(\U0010ffff|\\x\{10[fF]{4}\})")


@cache
def sampled_codes() -> Ints:
    """Each stands for those up to the next: the other planes are unassigned or private."""
    planes = np.arange(0x40000, CODE_POINTS, 0x10000)
    ranges = (np.arange(part.start, part.stop) for part in _ASSIGNED)
    return np.unique(np.concatenate([*ranges, planes, planes + 0xFFFE]))


def members(atom: str) -> Ints:
    """The code points at which it starts and stops matching, in turn."""
    if one := re.fullmatch(r"\\x\{(\w+)\}", atom):
        return int(one[1], 16) + np.arange(2)
    if _NAMES_UNASSIGNED.search(_UP_TO_THE_LAST.sub("", atom)):
        raise NoFastEngine("its pattern names a character past U+3FFFF")
    return (
        np.array([0, CODE_POINTS]) if atom == ANY else saved_arrays(lambda: [_ask(atom)], atom)[0]
    )


def tokenizer_with(**step: dict[str, Any]) -> Tokenizer:
    """A tokenizer that has only this `normalizer` or `pre_tokenizer`."""
    model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    return Tokenizer.from_buffer(msgspec.json.encode({"model": model, **step}))


def _ask(atom: str) -> Ints:
    saved.announce()
    runs = {
        "type": "Split",
        "pattern": {"Regex": f"{atom}+"},
        "behavior": "Removed",
        "invert": True,
    }
    step, member = _IN_RUST.get(atom, (runs, ""))
    split = tokenizer_with(pre_tokenizer=step).pre_tokenizer.pre_tokenize_str
    pieces = split(sampled_codes().astype("<u4").tobytes().decode("utf-32-le"))
    spans = [span for piece, span in pieces if len(split(member + piece[0])) == 1]
    return np.append(sampled_codes(), CODE_POINTS)[np.array(spans, np.int64).ravel()]
