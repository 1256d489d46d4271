"""Steps that cut a text into words."""

from itertools import product
from typing import Any

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text, Word
from dprep.preprocess.tokenizer.kernels.classes import CharClasses, ClassTable, tokenizer_with
from dprep.preprocess.tokenizer.kernels.spans import (
    CutArrays,
    Flags,
    Spans,
    as_text,
    char_at,
    matches_at,
)

_DROPPED, _ISOLATED, _WITH_LETTERS, _WITH_ITS_KIND = range(1, 5)


class RunSplitter:
    """A pre-tokenizer that drops a character, isolates it, or keeps it in a run of its class."""

    def __init__(self, step: dict[str, Any]) -> None:
        self._split = tokenizer_with(pre_tokenizer=step).pre_tokenizer.pre_tokenize_str
        self._classes = CharClasses(self._classify)

    def __call__(self, spans: Spans) -> Spans:
        return spans.cut(_cut_runs, self._classes.table_for(spans.text))

    def _classify(self, char: str) -> int:
        widths = tuple(len(word) for word, _ in self._split(f"a{char}{char}"))
        known = {(1,): _DROPPED, (1, 1, 1): _ISOLATED, (3,): _WITH_LETTERS, (1, 2): _WITH_ITS_KIND}
        return known[widths]


@kernel
def _cut_runs(arrays: CutArrays, classes: ClassTable) -> None:
    text, starts, ends, new_starts, new_ends, firsts = arrays
    count = 0
    for span in range(len(starts)):
        firsts[span] = count
        at, end = starts[span], ends[span]
        start, last = at, _DROPPED
        while at < end:
            code, after = char_at(text, at)
            this = classes[Word(code)]
            # Always write the word, and count it only if it ends here: a branch would mispredict.
            cuts = (this != last) | (this == _ISOLATED)
            new_starts[Word(count)], new_ends[Word(count)] = start, at
            count += cuts & (last != _DROPPED)
            start = at if cuts else start
            at, last = after, this
        new_starts[count], new_ends[count] = start, end
        count += last != _DROPPED
    firsts[len(starts)] = count


_EDGE, _LETTER, _NUMBER, _SYMBOL, _APOSTROPHE, _SPACE, _OTHER_SPACE = range(7)
_CLASS_BITS = 3
_CONTINUES, _STARTS_WORD, _MAY_BE_CONTRACTION = range(3)
_S, _T, _M, _D, _R, _V, _L, _E = b"stmdrvle"


def _role(before: int, this: int, after: int) -> int:
    """Whether GPT-2's pattern starts a word at a character, given its neighbours."""
    spaces, symbols = (_SPACE, _OTHER_SPACE), (_SYMBOL, _APOSTROPHE)
    if this == _EDGE or before == _EDGE:
        opens = this != _EDGE
    elif this in spaces:  # a run of spaces gives up its last to what follows
        opens = before not in spaces or after not in (*spaces, _EDGE)
    else:
        opens = before != _SPACE and before not in (symbols if this in symbols else (this,))
    return _CONTINUES if not opens else _MAY_BE_CONTRACTION if this == _APOSTROPHE else _STARTS_WORD


_ROLES = np.array(
    [_role(*window) for window in product(range(1 << _CLASS_BITS), repeat=3)], np.uint8
)


class Gpt2Splitter:
    r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""

    def __init__(self) -> None:
        self._split = ByteLevel(add_prefix_space=False).pre_tokenize_str
        self._classes = CharClasses(self._classify)

    def __call__(self, spans: Spans) -> Spans:
        return spans.cut(_cut_like_gpt2, self._classes.table_for(spans.text))

    def _classify(self, char: str) -> int:
        if char in " '":
            return _SPACE if char == " " else _APOSTROPHE
        for kind, example in (_LETTER, "a"), (_SYMBOL, "."), (_NUMBER, "1"):
            if len(self._split(example + char)) == 1:
                return kind
        return _OTHER_SPACE


@kernel
def _cut_like_gpt2(arrays: CutArrays, classes: ClassTable) -> None:
    text, starts, ends, new_starts, new_ends, firsts = arrays
    count = 0
    for span in range(len(starts)):
        first = firsts[span] = count
        at = ahead = starts[span]
        end = ends[span]
        window = Word(_EDGE)
        while at < end:
            kind, beyond = Word(_EDGE), end
            if ahead < end:
                code, beyond = char_at(text, ahead)
                kind = Word(classes[Word(code)])
            window = (window << Word(_CLASS_BITS) | kind) & Word(len(_ROLES) - 1)
            role = _ROLES[window]
            new_starts[Word(count)] = at
            count += role != _CONTINUES
            at, ahead = ahead, beyond
            if role == _MAY_BE_CONTRACTION and _contraction(text, at, end):
                at = ahead = at + _contraction(text, at, end)
                window = Word(_EDGE)
        new_starts[count] = end
        for word in range(Word(first), Word(count)):
            new_ends[word] = new_starts[word + Word(1)]
    firsts[len(starts)] = count


@helper
def _contraction(text: Text, at: int, end: int) -> int:
    """How many letters the apostrophe before this place takes."""
    one = text[at] if at < end else 0
    two = text[at + 1] if at + 1 < end else 0
    if one in (_S, _T, _M, _D):
        return 1
    return 2 if (one in (_R, _V) and two == _E) or one == two == _L else 0


def cut_before(spans: Spans, mark: str) -> Spans:
    return spans.cut(_cut_before, as_text(mark))


@kernel
def _cut_before(arrays: CutArrays, mark: Text) -> None:
    text, starts, ends, new_starts, new_ends, firsts = arrays
    count, lead = 0, mark[0]
    for span in range(len(starts)):
        firsts[span] = count
        start, end = starts[span], ends[span]
        for at in range(start + 1, end):
            if text[Word(at)] == lead and matches_at(text, at, end, mark):
                new_starts[count], new_ends[count] = start, at
                start = at
                count += 1
        new_starts[count], new_ends[count] = start, end
        count += start < end
    firsts[len(starts)] = count


_PAIR_SLOTS, _PAIR_STRIDE = 1 << 18, 521


class UnmergeableSplitter:
    """Cuts between any two characters but the given pairs, and a few whose hashes collide."""

    def __init__(self, pairs: list[tuple[str, str]]) -> None:
        self._mergeable = np.zeros(_PAIR_SLOTS, np.bool_)
        self._mergeable[[(ord(a) * _PAIR_STRIDE + ord(b)) % _PAIR_SLOTS for a, b in pairs]] = True

    def __call__(self, spans: Spans) -> Spans:
        return spans.cut(_cut_unmergeable, self._mergeable)


@kernel
def _cut_unmergeable(arrays: CutArrays, mergeable: Flags) -> None:
    text, starts, ends, new_starts, new_ends, firsts = arrays
    count = 0
    for span in range(len(starts)):
        firsts[span] = count
        start = at = starts[span]
        end, last = ends[span], 0
        while at < end:
            code, after = char_at(text, at)
            cuts = (at > start) & ~mergeable[Word(last * _PAIR_STRIDE + code) % Word(_PAIR_SLOTS)]
            new_starts[Word(count)], new_ends[Word(count)] = start, at
            count += cuts
            start = at if cuts else start
            at, last = after, code
        new_starts[count], new_ends[count] = start, end
        count += start < end
    firsts[len(starts)] = count
